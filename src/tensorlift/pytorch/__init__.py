"""tensorlift inside a PyTorch program: differentiable ops, a torch.compile backend and `optimize`."""
