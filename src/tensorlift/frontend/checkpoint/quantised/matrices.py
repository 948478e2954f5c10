"""Finds the quantised matrices among a checkpoint's tensors."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from transformers import PreTrainedModel

from tensorlift.errors import TensorliftError
from tensorlift.frontend.checkpoint.adapter import is_transposed
from tensorlift.frontend.checkpoint.conversion import Renamer, Stored
from tensorlift.frontend.checkpoint.quantised.layout import Layout, Scheme
from tensorlift.frontend.checkpoint.quantised.libraries import ByInput
from tensorlift.frontend.checkpoint.tensors import StoredTensor

_MODEL_TYPES: dict[str | None, Literal["bfloat16", "float16", "float32"]] = {"BF16": "bfloat16", "F16": "float16"}


def with_matrices(
    model: PreTrainedModel, tensors: Mapping[str, StoredTensor], schemes: Sequence[Scheme]
) -> dict[str, Stored]:
    """The checkpoint under the keys that it would have unquantised: each matrix takes the place of its tensors."""
    modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    for key, stored in tensors.items():
        module, _, name = key.rpartition(".")
        modules[module][name] = stored
    matrices = [
        _fitting(schemes, module, name, own) for module, own in modules.items() for name in _matrix_names(schemes, own)
    ]
    _mark_transposed(model, [matrix for matrix in matrices if isinstance(matrix, ByInput)])
    parts = {stored.key for matrix in matrices for stored in matrix.parts.values()}
    others = {key: stored for key, stored in tensors.items() if key not in parts}
    # The largest tensor left in floats, usually the embedding, shows the type that the model had.
    floats = [stored for stored in others.values() if stored.is_plain_float]
    dtype = max(floats, key=lambda stored: math.prod(stored.shape)).dtype if floats else None
    for matrix in matrices:
        matrix.format = matrix.format._replace(dtype=_MODEL_TYPES.get(dtype, "float32"))
    return {**others, **{matrix.key: matrix for matrix in matrices}}


def _matrix_names(schemes: Sequence[Scheme], tensors: Mapping[str, StoredTensor]) -> list[str]:
    """Either the codes or the scales show a matrix, so that a lost tensor is reported as such."""

    def names() -> Iterator[str]:
        for layout in {scheme.layout for scheme in schemes}:
            if layout.SCALES.format("weight") in tensors:
                yield "weight"
            suffix = layout.CODES.removeprefix("{}")
            for name in (name for name, stored in tensors.items() if not stored.is_plain_float):
                if name == layout.CODES.format("weight"):
                    yield "weight"
                elif layout.HAS_STACKS and name.endswith(suffix) and _is_stack_of_codes(layout, name, tensors):
                    yield name.removesuffix(suffix)

    return sorted(set(names()))


def _is_stack_of_codes(layout: type[Layout], name: str, tensors: Mapping[str, StoredTensor]) -> bool:
    """Fused experts. Where codes have no suffix, only their type tells them from scales and masks."""
    return len(tensors[name].shape) > 2 and (layout.CODES != "{}" or tensors[name].dtype == "F8_E4M3")


def _fitting(schemes: Sequence[Scheme], module: str, name: str, tensors: Mapping[str, StoredTensor]) -> Layout:
    """If no scheme fits, the fault is that of the one that found the most of its tensors."""
    fitting: dict[object, Layout] = {}
    faults: list[tuple[int, TensorliftError]] = []
    for scheme in schemes:
        matrix = scheme.layout(scheme, module, name, tensors)
        try:
            matrix.check()
        except TensorliftError as fault:
            faults.append((len(matrix.parts), fault))
        else:
            fitting.setdefault(matrix.meaning, matrix)
    if not fitting:
        raise max(faults, key=lambda fault: fault[0])[1]
    first, *others = fitting.values()
    if others:
        path = first.parts[first.CODES].path
        raise TensorliftError(f"{path}: the tensors of {first.key} fit both {first.scheme} and {others[0].scheme}.")
    return first


def _mark_transposed(model: PreTrainedModel, matrices: Sequence[ByInput]) -> None:
    """GPTQ and AWQ pack by input and output, whichever way round the module holds its matrix."""
    names = {f"{path}.weight" for path, module in model.named_modules() if is_transposed(module)}
    if matrices:
        renamer = Renamer(model)
        for matrix in matrices:
            matrix.is_transposed = renamer.rename(matrix.key)[0] in names
