"""The output folder. A run replaces only files that it wrote itself, and each appears whole or not at all."""

import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

import msgspec
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from tensorlift.errors import BadValueError, TensorliftError, reporting
from tensorlift.training.settings import Schedule, TrainingRecipe

# The formats differ only in how the data became the tokens of `Run.data`.
FORMAT_VERSION = 2
RUN = "tensorlift-run.json"
METRICS = "metrics.jsonl"
_LOCK, _STAGING = ".tensorlift.lock", ".tensorlift-partial"
_CHECKPOINT = re.compile(r"tensorlift-checkpoint-(\d+)")
_IS_WINDOWS = os.name == "nt"


class Run(msgspec.Struct, kw_only=True):
    """What the folder's checkpoints belong to."""

    version: int = FORMAT_VERSION
    recipe: TrainingRecipe
    schedule: Schedule  # the latest
    started: str  # a chat template may print the date, which must not change on resuming
    model: str = ""  # digests
    data: str = ""
    experts: dict[str, list[int]] = {}
    files: list[str] = []  # that this run may replace


class _Versioned(msgspec.Struct):
    version: int


class Folder:
    """For rank 0 alone."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.staging = path / _STAGING
        self._lock = FileLock(path / _LOCK)

    def earlier_run(self, resume: bool) -> Run | None:
        if self.path.exists() and not self.path.is_dir():
            raise BadValueError(f"{self.path} is a file, and --out takes a folder")
        if not (self.path / RUN).exists():
            return None
        if not resume and self.has_checkpoint():
            raise BadValueError(f"{self.path} holds a run already. Give --resume to go on with it, or another --out")
        text = (self.path / RUN).read_bytes()
        with reporting(f"{self.path / RUN} is damaged", msgspec.DecodeError):
            if (found := msgspec.json.decode(text, type=_Versioned).version) not in range(1, FORMAT_VERSION + 1):
                raise TensorliftError(
                    f"{self.path} has format {found}, and this tensorlift reads 1 to {FORMAT_VERSION}"
                )
            run = msgspec.json.decode(text, type=Run)
        if run.files != [METRICS] and not self.has_checkpoint():
            raise BadValueError(f"{self.path} holds a result, but no checkpoint to go on from. Give another --out")
        return run

    def has_checkpoint(self) -> bool:
        return bool(self._checkpoints())

    def check_free(self, run: Run, names: Iterable[str]) -> None:
        if taken := sorted(name for name in names if name not in run.files and os.path.lexists(self.path / name)):
            raise BadValueError(f"{self.path / taken[0]} is in the way. Move it, or give another --out")

    def open(self, run: Run) -> int:
        """Takes the folder, and returns the step of its latest checkpoint."""
        if not (self.path / RUN).exists():
            self.check_free(run, [METRICS, *(x.name for x in self._checkpoints().values())])
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self._lock.acquire(blocking=False)
        except TimeoutError:
            raise BadValueError(f"another run is writing to {self.path}") from None
        self._claim(run, [METRICS])
        step = max(self._checkpoints(), default=0)
        # Steps after the checkpoint will be taken again, and a kill may have cut the last line short.
        lines = (self.path / METRICS).read_bytes().split(b"\n")[:-1] if (self.path / METRICS).exists() else []
        self._write(METRICS, b"".join(x + b"\n" for x in lines if step and _step_of(x) <= step))
        return step

    def close(self) -> None:
        if self._lock.is_locked:
            shutil.rmtree(self.staging, ignore_errors=True)
            if not _IS_WINDOWS:  # There an open file cannot be removed, and releasing the lock removes it.
                (self.path / _LOCK).unlink(missing_ok=True)
            self._lock.release()

    def log(self, record: dict[str, float]) -> None:
        with (self.path / METRICS).open("ab") as file:
            file.write(msgspec.json.encode(record) + b"\n")

    def checkpoint(self, step: int) -> Path:
        return self.path / f"tensorlift-checkpoint-{step}"

    def start_staging(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)
        self.staging.mkdir()

    def keep_checkpoint(self, step: int) -> None:
        """The staged files become the checkpoint. Only then do the older ones go."""
        older = self._checkpoints()
        _flush(*self.staging.iterdir(), self.staging, self.path / METRICS)
        self.staging.rename(self.checkpoint(step))
        _flush(self.path)
        for path in older.values():
            shutil.rmtree(path)

    def keep_results(self, run: Run) -> None:
        staged = sorted(self.staging.iterdir())
        self._claim(run, [x.name for x in staged])
        _flush(*staged)
        for path in staged:
            if path.is_dir():
                shutil.rmtree(self.path / path.name, ignore_errors=True)
            path.replace(self.path / path.name)

    def _claim(self, run: Run, names: list[str]) -> None:
        self.check_free(run, names)
        run.files = sorted({*run.files, *names})
        self._write(RUN, msgspec.json.format(msgspec.json.encode(run)))

    def _write(self, name: str, contents: bytes) -> None:
        self.staging.mkdir(exist_ok=True)
        (self.staging / name).write_bytes(contents)
        _flush(self.staging / name)
        (self.staging / name).replace(self.path / name)

    def _checkpoints(self) -> dict[int, Path]:
        return {int(found[1]): path for path in self.path.glob("*") if (found := _CHECKPOINT.fullmatch(path.name))}


def write_tensors(path: Path, tensors: dict[str, Tensor], **metadata: str) -> None:
    with reporting(f"Cannot write {path}", SafetensorError):
        save_file({name: x.contiguous() for name, x in tensors.items()}, path, {"format": "pt", **metadata})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves a file to its owner alone.


def _step_of(line: bytes) -> float:
    try:
        return int(msgspec.json.decode(line)["step"])
    except (ValueError, KeyError, TypeError):
        return 0


def _flush(*paths: Path) -> None:
    """After a power cut, a renamed file that was never flushed can be empty."""
    for path in paths:
        # Windows cannot open a folder, and flushes only a file that is open for writing.
        if _IS_WINDOWS and path.is_dir():
            continue
        descriptor = os.open(path, os.O_RDWR if _IS_WINDOWS else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
