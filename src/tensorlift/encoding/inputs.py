"""What an encoder takes: texts, pairs of texts and lists of token ids, checked and gathered into slices."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from tensorlift.errors import BadInputError, BadTypeError

Input = str | Sequence[str] | Sequence[int] | np.ndarray
Kind = Literal["text", "pair", "ids"]

# A slice fills many passes, and takes the tokenizer some tens of megabytes.
SLICE_INPUTS, SLICE_CHARACTERS = 4096, 1 << 19


class Slice(NamedTuple):
    """Inputs of one kind, of which the first has the place `start` among all."""

    kind: Kind
    start: int
    inputs: list


def slices(inputs: Iterable[Input], name: str, window: int) -> Iterator[Slice]:
    """Only `window` characters of each text count, since no more are tokenised together."""
    check_list(inputs, name)
    current, size = Slice("text", 0, []), 0
    for place, item in enumerate(inputs):
        kind = "text" if isinstance(item, str) else _kind(item, f"{name}[{place}]")
        if kind != current.kind or size >= SLICE_CHARACTERS or len(current.inputs) == SLICE_INPUTS:
            if current.inputs:
                yield current
            current, size = Slice(kind, place, []), 0
        current.inputs.append(item)
        size += min(len(item[0]) + len(item[1]), 2 * window) if kind == "pair" else min(len(item), window)  # type: ignore[arg-type]
    if current.inputs:
        yield current


def check_list(inputs: object, name: str) -> None:
    """A string would give its characters and a table its columns' names, and a set has no order for the results."""
    is_misleading = isinstance(inputs, str | bytes | Mapping | set | frozenset) or hasattr(inputs, "columns")
    if is_misleading or not isinstance(inputs, Iterable):
        raise BadTypeError(f"{name} must be a list, not {type(inputs).__name__}")


def check_encodable(part: Slice, name: str) -> None:
    """The tokenizers library calls a string with a lone surrogate a wrong type."""
    for place, item in enumerate(part.inputs, part.start):
        try:
            "".join(item).encode()
        except UnicodeEncodeError as error:
            problem = f"has a lone surrogate (U+{ord(error.object[error.start]):04X})"
            raise BadInputError(name, place, f"{problem}; it was probably read from bytes that are not UTF-8") from None


def _kind(item: object, name: str) -> Kind:
    if isinstance(item, list | tuple) or (isinstance(item, np.ndarray) and item.ndim == 1):
        if len(item) == 2 and all(isinstance(x, str) for x in item):
            return "pair"
        if all(type(x) is int or isinstance(x, np.integer) for x in item):
            return "ids"
    raise BadTypeError(f"{name} must be a string, a pair of strings or a list of token ids, not {item!r:.60}")
