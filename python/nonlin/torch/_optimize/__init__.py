"""nonlin.torch.optimize: finds what a model computes, checks it, and replaces it."""
