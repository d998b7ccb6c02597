"""nonlin's own Tensor, with its tape and its gradients."""
