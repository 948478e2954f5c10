"""Writes an export's files, in a folder that appears whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

from tensorlift.checkpoint.coded import Coded, Format
from tensorlift.checkpoint.source import utf8_path
from tensorlift.errors import BadTypeError, BadValueError, reporting
from tensorlift.exports.reading import shard_name
from tensorlift.exports.tensors import as_tensors

REQUIREMENTS = "requirements.txt"
# A shard is in memory whole while it is written.
SHARD_BYTES = 512 << 20
# The package's own requirements, less those that only read checkpoints.
PACKAGES = """\
# What tensorlift needs to run this folder. Install tensorlift itself with pip install --no-deps.
filelock>=4.7
huggingface_hub>=2.8,<3
jinja2>=3.1.6,<4
llguidance>=1.9,<2
llvmlite>=0.50,<0.51
ml_dtypes>=0.5,<1
msgspec>=0.19,<1
numpy>=2.2,<3
platformdirs>=4,<5
prompt_toolkit>=3.0.50,<4
psutil>=7
rich>=14
safetensors>=0.8,<1
tokenizers>=0.23,<1
typer>=0.20,<1

# Only for tensorlift serve:
fastapi>=0.168,<1
prometheus-client>=0.27,<1
uvicorn>=0.58,<1
"""


class Shards:
    """Takes one static value at a time."""

    def __init__(self, folder: Path) -> None:
        self.count = 0
        self.formats: dict[Format, int] = {}
        self.coded: dict[str, int] = {}
        self._folder, self._pending, self._bytes = folder, dict[str, np.ndarray](), 0

    def add(self, name: str, value: np.ndarray | Coded) -> None:
        if isinstance(value, Coded):
            self.coded[name] = self.formats.setdefault(value.format, len(self.formats))
        tensors = dict(as_tensors(name, value))
        self._pending |= tensors
        self._bytes += sum(x.nbytes for x in tensors.values())
        if self._bytes >= SHARD_BYTES:
            self.flush()

    def flush(self) -> None:
        if self._pending:
            self.count += 1
            save_file(self._pending, self._folder / shard_name(self.count))
            self._pending, self._bytes = {}, 0


def free_folder(folder: object) -> Path:
    """Raises unless an export may take this place."""
    if not isinstance(folder, str | os.PathLike):
        raise BadTypeError(f"the folder for an export must be a path, not {type(folder).__name__}")
    path = utf8_path(folder)
    with reporting(f"Cannot write an export to {path}", OSError):
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise BadValueError(f"{path} exists, and is not an empty folder. An export never overwrites files")
    return path


@contextmanager
def appearing(path: Path, last: str) -> Iterator[Path]:
    """A folder to fill. An empty one that exists is kept, as it may be a mount, and gets the file `last` at the end."""
    is_kept = path.is_dir()
    partial = (path if is_kept else path.parent) / f".tensorlift-{os.urandom(8).hex()}.partial"
    with reporting(f"Cannot write an export to {path}", OSError, SafetensorError):
        try:
            partial.mkdir(parents=True)
            yield partial
            written = sorted(partial.iterdir(), key=lambda x: x.name == last)
            for file in written:
                _settle(file, like=partial)
            if not is_kept:
                partial.rename(path)  # Fails if files have appeared there.
            elif list(path.iterdir()) != [partial]:
                raise FileExistsError("other files have appeared in it")
            for file in written if is_kept else ():
                file.rename(path / file.name)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _settle(file: Path, like: Path) -> None:
    """safetensors makes files that only their owner may read, whatever the umask."""
    with suppress(OSError):  # Some file systems have no modes.
        file.chmod(like.stat().st_mode & 0o666)
    with file.open("r+b") as opened:
        os.fsync(opened.fileno())
