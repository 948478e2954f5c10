"""Checkpoints as published, presented as a PyTorch module whose weights are read one at a time."""

from tensorlift.frontend.checkpoint.reader import Checkpoint, load_reference

__all__ = ["Checkpoint", "load_reference"]
