"""nonlin.torch.optimize: lets a model's own code run, and takes over calls that it makes."""
