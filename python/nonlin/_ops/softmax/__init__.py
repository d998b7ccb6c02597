"""Softmax, its logarithm, and logsumexp."""
