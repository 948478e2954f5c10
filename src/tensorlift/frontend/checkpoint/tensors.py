"""The tensors in a folder's safetensors files, under the keys that the files use."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from tensorlift.errors import TensorliftError

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report a failure to read or parse a file, naming it."""
    try:
        yield
    except FileNotFoundError as error:
        raise TensorliftError(f"{path} is missing.") from error
    except OSError as error:
        raise TensorliftError(f"Cannot read {path}: {error}") from error
    except (ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
        raise TensorliftError(f"{path} is truncated or damaged ({error}). Download or copy it again.") from error


def read_json(path: Path) -> Any:
    with reading(path):
        return json.loads(path.read_bytes())


class StoredTensor(NamedTuple):
    path: Path
    file: Any
    key: str
    shape: tuple[int, ...]
    dtype: str  # As safetensors spells it, such as BF16 or F8_E4M3.

    @property
    def is_plain_float(self) -> bool:
        return self.dtype in ("F64", "F32", "F16", "BF16")

    def read(self, rows: range | None = None) -> torch.Tensor:
        with reading(self.path):
            return (
                self.file.get_tensor(self.key)
                if rows is None
                else self.file.get_slice(self.key)[rows.start : rows.stop]
            )


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Read every file's header, which also finds a truncated file. The files stay open while their tensors are held."""
    tensors = {}
    for path in weight_files(folder):
        with reading(path):
            # With the default backend, every page ever read would stay mapped and count as resident memory.
            file = safe_open(path, framework="pt", backend="pread")
            for key in file.offset_keys():
                header = file.get_slice(key)
                tensors[key] = StoredTensor(path, file, key, tuple(header.get_shape()), header.get_dtype())
    return tensors


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [folder / WEIGHTS]
    with reading(folder / INDEX):
        return [folder / shard for shard in sorted(set(read_json(folder / INDEX)["weight_map"].values()))]
