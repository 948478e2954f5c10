"""The tensors in a folder's safetensors files, under the keys that the files use."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from tensorlift.checkpoint.files import weight_files
from tensorlift.errors import TensorliftError

_TEXT_SUFFIXES = (".json", ".jinja", ".txt")
FLOAT_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report a failure to read or parse a file, naming it."""
    try:
        yield
    except FileNotFoundError as error:
        raise TensorliftError(f"{path} is missing.") from error
    except OSError as error:
        raise TensorliftError(f"Cannot read {path}: {error}") from error
    except UnicodeDecodeError as error:
        raise TensorliftError(f"{path} is truncated or is not UTF-8 text ({error}).") from error
    except (ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
        raise TensorliftError(f"{path} is truncated or damaged ({error}). Download or copy it again.") from error


def read_text(path: Path) -> str:
    """Without the byte order mark and the line ends that editors on Windows add."""
    with reading(path):
        return path.read_text(encoding=_encoding(path))


def read_json(path: Path) -> Any:
    with reading(path):
        return json.loads(read_text(path))


@contextmanager
def as_plain_utf8(folder: Path, names: Iterable[str]) -> Iterator[Path]:
    """A folder in which transformers can read the named files. It fails on a byte order mark, or keeps it as text."""
    present = [name for name in names if (folder / name).is_file()]
    marked = [name for name in present if name.endswith(_TEXT_SUFFIXES) and _encoding(folder / name) != "utf-8"]
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="tensorlift-", ignore_cleanup_errors=True) as scratch:
        for name in present:
            (copy := Path(scratch, name)).parent.mkdir(parents=True, exist_ok=True)
            if name in marked:
                copy.write_bytes(read_text(folder / name).encode())
                continue
            try:
                copy.symlink_to((folder / name).absolute())
            except OSError:  # Windows keeps links for administrators.
                shutil.copyfile(folder / name, copy)
        yield Path(scratch)


def _encoding(path: Path) -> str:
    with reading(path), path.open("rb") as file:
        return json.detect_encoding(file.read(4))


class StoredTensor(NamedTuple):
    path: Path
    file: safe_open
    key: str
    shape: tuple[int, ...]
    dtype: str  # As safetensors spells it, such as BF16 or F8_E4M3.

    @property
    def is_plain_float(self) -> bool:
        return self.dtype in FLOAT_TYPES

    def read(self, rows: range | None = None) -> torch.Tensor:
        with reading(self.path):
            if rows is None:
                return self.file.get_tensor(self.key)
            return self.file.get_slice(self.key)[rows.start : rows.stop]


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Read every file's header, which also finds a truncated file. The files stay open while their tensors are held."""
    tensors = {}
    for name in weight_files(folder):
        with reading(path := folder / name):
            # With the default backend, every page ever read would stay mapped and count as resident memory.
            file = safe_open(path, framework="pt", backend="pread")
            for key in file.offset_keys():
                header = file.get_slice(key)
                tensors[key] = StoredTensor(path, file, key, tuple(header.get_shape()), header.get_dtype())
    return tensors
