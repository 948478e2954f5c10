"""Triton kernels for the same plans and ops as the CPU backend has."""
