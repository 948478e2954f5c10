"""transformers' own logits, to compare ours with."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from tensorlift.frontend.checkpoint import load_reference
from tensorlift.frontend.language_model import Logits

_PLAIN_GROUP = 32


def eager_logits(
    folder: Path, dtype: str, texts: Sequence[Sequence[int]], bits: int | None = None, adapter: Path | None = None
) -> Iterator[np.ndarray]:
    """[tokens, vocab] for each list of token ids. With `bits`, the matrices are first rounded in the plainest way."""
    model = Logits(load_reference(folder, getattr(torch, dtype), adapter))
    if bits:
        tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
        for matrix in (x for x in model.parameters() if x.dim() > 1):
            _round(matrix.data.view(-1), 8 if matrix in tables else bits)
    for ids in texts:
        with torch.inference_mode():
            logits = model(torch.tensor([ids]))[0].float().numpy()
        yield logits


def _round(values: torch.Tensor, bits: int) -> None:
    """Each group's extreme value becomes its lowest code, as in llama.cpp's Q4_0."""
    zero = 2 ** (bits - 1)
    for groups in values[: len(values) // _PLAIN_GROUP * _PLAIN_GROUP].view(-1, _PLAIN_GROUP).split(1 << 14):
        exact = groups.float()
        scales = exact.gather(1, exact.abs().argmax(1, keepdim=True)) / -zero
        groups.copy_((exact / scales).nan_to_num().round().clamp(-zero, zero - 1) * scales)
