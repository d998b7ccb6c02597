"""A Tensor's own arithmetic, reshapes and copies."""
