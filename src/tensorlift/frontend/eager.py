"""transformers' own logits, to compare ours with."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from tensorlift.frontend.checkpoint import load_reference
from tensorlift.frontend.checkpoint.encoder import load_encoder_reference
from tensorlift.frontend.checkpoint.quiet import quietly
from tensorlift.frontend.gguf import load_gguf_reference
from tensorlift.frontend.language_model import Logits
from tensorlift.frontend.locations import Args, Kwargs, Op

_PLAIN_GROUP = 32


def eager_logits(
    path: Path,
    dtype: str,
    texts: Sequence[Sequence[int]],
    bits: int | None = None,
    adapter: Path | None = None,
    trusts_code: bool = False,
) -> Iterator[np.ndarray]:
    """[tokens, vocab] for each list of token ids. With `bits`, the matrices are first rounded in the plainest way.

    `path` is a checkpoint's folder or a GGUF file.
    """
    is_exact = dtype == "float64"
    loaded_as = torch.float32 if is_exact else getattr(torch, dtype)
    if path.is_file():
        model = Logits(load_gguf_reference(path, loaded_as))
    else:
        model = Logits(load_reference(path, loaded_as, adapter, trusts_code))
    if is_exact:
        _widen(model.model)
    if bits:
        _round_matrices(model, bits)
    for ids in texts:
        with (
            quietly(f"transformers cannot run the model in {dtype}"),
            torch.inference_mode(),
            _StayingInFloat64() if is_exact else nullcontext(),
        ):
            logits = model(torch.tensor([ids]))[0]
        yield logits.float().numpy()


def eager_rows(
    folder: Path,
    dtype: str,
    texts: Sequence[tuple[np.ndarray, Mapping[str, np.ndarray]]],
    bits: int | None = None,
    trusts_code: bool = False,
) -> np.ndarray:
    """The same for an encoder: the rows of all texts, from the ids and the marks of each."""
    model = load_encoder_reference(folder, getattr(torch, dtype), trusts_code)
    if bits:
        _round_matrices(model, bits)
    with quietly(f"transformers cannot run the model in {dtype}"), torch.inference_mode():
        inputs = ([ids, *(marks[name] for name in model.marks)] for ids, marks in texts)
        results = [model(*torch.tensor(np.array(columns), dtype=torch.int64)[:, None]) for columns in inputs]
    return torch.cat([x.reshape(-1, x.shape[-1]) for x in results]).float().numpy()


def _round_matrices(model: torch.nn.Module, bits: int) -> None:
    tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    for matrix in (x for x in model.parameters() if x.dim() > 1):
        _round(matrix.data.view(-1), 8 if matrix in tables else bits)


def _widen(model: PreTrainedModel) -> None:
    """Buffers stay in float32. RoPE's angles are thus rounded as in every other run, and count as no one's error."""
    with quietly("transformers cannot run the model in float64"):
        model.set_experts_implementation("eager")  # The grouped matmul has no float64.
    for parameter in model.parameters():
        parameter.data = parameter.data.double()


class _StayingInFloat64(TorchFunctionMode):
    """Norms and softmaxes cast to float32 to gain precision, which would here lose it."""

    def __torch_function__(self, func: Op, types: object, args: Args = (), kwargs: Kwargs = None) -> object:
        def wide(argument: object) -> object:
            return torch.float64 if argument is torch.float32 else argument

        subject = next(iter(args), None)
        if not (isinstance(subject, torch.Tensor) and subject.dtype == torch.float64):
            return func(*args, **(kwargs or {}))
        if func is torch.Tensor.float:
            return subject
        return func(*map(wide, args), **{name: wide(x) for name, x in (kwargs or {}).items()})


def _round(values: torch.Tensor, bits: int) -> None:
    """Each group's extreme value becomes its lowest code, as in llama.cpp's Q4_0."""
    zero = 2 ** (bits - 1)
    for groups in values[: len(values) // _PLAIN_GROUP * _PLAIN_GROUP].view(-1, _PLAIN_GROUP).split(1 << 14):
        exact = groups.float()
        scales = exact.gather(1, exact.abs().argmax(1, keepdim=True)) / -zero
        groups.copy_((exact / scales).nan_to_num().round().clamp(-zero, zero - 1) * scales)
