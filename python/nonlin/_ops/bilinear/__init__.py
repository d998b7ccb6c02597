"""The bilinear tensor layer."""
