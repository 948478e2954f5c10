"""GGUF files, presented as a checkpoint is: a module to trace, whose weights are read one at a time."""

from tensorlift.frontend.gguf.reader import GgufCheckpoint, load_gguf_reference

__all__ = ["GgufCheckpoint", "load_gguf_reference"]
