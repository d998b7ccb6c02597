"""The cross-entropies, and the one that is fused with a linear layer."""
