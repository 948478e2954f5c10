"""Kernels for a plan, and the means to run them."""
