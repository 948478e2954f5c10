"""From PyTorch code to a Program: tracing, canonical form and recognition."""
