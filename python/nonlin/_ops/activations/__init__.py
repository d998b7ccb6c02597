"""The activations: their catalog, the object that each one is, and their ops."""
