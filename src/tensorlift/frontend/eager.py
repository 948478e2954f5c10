"""transformers' own logits, to compare ours with."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from tensorlift.frontend.checkpoint import load_reference
from tensorlift.frontend.language_model import Logits


def eager_logits(folder: Path, dtype: str, texts: Sequence[Sequence[int]]) -> Iterator[np.ndarray]:
    """[tokens, vocab] for each list of token ids."""
    model = Logits(load_reference(folder, getattr(torch, dtype)))
    for ids in texts:
        with torch.inference_mode():
            logits = model(torch.tensor([ids]))[0].float().numpy()
        yield logits
