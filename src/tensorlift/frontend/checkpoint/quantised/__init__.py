"""Checkpoints that were published quantised.

`schemes` reads the config, and `matrices` finds which tensors make a matrix in which scheme. `layout` and `libraries`
unpack it, and `rows` takes it through transformers' conversions.
"""
