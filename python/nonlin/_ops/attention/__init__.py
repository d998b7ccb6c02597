"""Attention: a softmax between two matrix products."""
