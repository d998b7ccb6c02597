"""Elementwise functions of two arrays, such as the gated units."""
