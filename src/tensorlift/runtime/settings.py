"""What a user chooses when a model is compiled."""

from typing import NamedTuple

from tensorlift.backends.cpu.targets import Target
from tensorlift.runtime.progress import Progress, silent


class Settings(NamedTuple):
    target: Target
    threads: int = 1
    weights: str = "auto"
    context: int | None = None
    progress: Progress = silent
    device: str = "cpu"

    @property
    def packing(self) -> str:
        """The name of that stage."""
        return "Packing weights" if self.weights == "auto" else "Quantising weights"
