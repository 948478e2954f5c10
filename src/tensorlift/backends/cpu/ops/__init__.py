"""Kernels over another framework's tensors, with their gradients. Sizes and strides arrive when a kernel is called.

An output that is None is not wanted, and no code is emitted for it.
"""
