"""Traces a loop over experts as if each expert ran on every token, with its results masked.

The rows that an expert gets depend on the values in a tensor, so PyTorch cannot trace them. Here stand-ins take their
place. Whatever these assume of the code is recorded as a claim, which `frontend/experts/proofs.py` must prove.
"""
