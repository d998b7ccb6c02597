"""RMS norm, layer norm and local response normalization."""
