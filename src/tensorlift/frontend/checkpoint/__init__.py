"""Checkpoints as published, presented as a PyTorch module whose weights are read one at a time."""

from tensorlift.frontend.checkpoint.reader import Checkpoint
from tensorlift.frontend.checkpoint.reference import load_reference

__all__ = ["Checkpoint", "load_reference"]
