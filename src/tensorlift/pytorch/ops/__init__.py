"""Differentiable ops on generated kernels, registered under `torch.ops.tensorlift`."""
