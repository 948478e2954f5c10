"""Compiled models and kernels on disk, each in a directory that appears whole or not at all.

A slot is one model or kernel with one set of options. It has one lock, and keeps only the entry with its latest key:

    tensorlift-SLOT-KEY/                 an entry
    tensorlift-SLOT-RANDOM.partial/      an entry being built or removed, or what a killed process left of one
    tensorlift-SLOT.lock                 held while building

A model's entry only names its image, which names a Program, packed weights and machine code. Those four are stages:
entries that models share, each in a slot of its own, which stay for as long as another entry uses them.
Nothing with any other name is ever touched, so the cache can share a folder with other files.
"""

import hashlib
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import msgspec
import platformdirs
from llvmlite import binding as llvm

from tensorlift.backends.digest import digest, source_digest
from tensorlift.errors import TensorliftError

KERNELS = "tensorlift.ops"
MACHINE = llvm.get_process_triple().partition("-")[0]
# Locks are taken in this order, and a stage uses only later ones.
SHARED_STAGES = ("image", "program", "weights", "code")
# What makes each stage: our modules, with all that they import, and the libraries whose output it stores.
MAKERS = {
    "image": (("compiler",), ("torch", "transformers", "tokenizers", "gguf", "llvmlite")),
    "program": (
        (
            "frontend.language_model",
            "frontend.encoder",
            "frontend.checkpoint.encoder",
            "frontend.parameters",
            "compiler.traced",
        ),
        ("torch", "transformers"),
    ),
    "weights": (
        (
            "frontend.checkpoint",
            "frontend.gguf",
            "frontend.parameters",
            "weights",
            "backends.cpu.quantiser",
            "backends.gpu.layout",
        ),
        ("torch", "transformers", "gguf", "llvmlite"),
    ),
    "code": (("backends.cpu.jit", "backends.files"), ("llvmlite",)),
    "kernel": (("backends.cpu.ops", "pytorch.ops"), ("llvmlite",)),
}

# Writes an entry's files to an empty directory.
Fill = Callable[[Path], object]
# Gives the directory of a stage with a key, filled first if need be.
Stages = Callable[[str, object, Fill], Path]

_OWN_NAME = re.compile(r"(?P<slot>tensorlift-[0-9a-f]{16})(-[0-9a-f]{32}(\.partial)?|\.lock)")
_MANIFEST = ".manifest.json"
# Damaged machine code would crash the process, and is cheap to check. Hashing the weights would undo a fast start.
_CHECKSUM_BELOW = 8 << 20
# Windows's ERROR_ACCESS_DENIED, ERROR_SHARING_VIOLATION and ERROR_DIR_NOT_EMPTY.
_IN_USE = (5, 32, 145)


class CannotStoreError(TensorliftError):
    """The cache is full or read-only."""


@dataclass(frozen=True)
class CacheEntry:
    """A compiled model. `name` is its hub id or absolute folder, and `size` is in bytes."""

    name: str
    options: dict[str, str]
    size: int
    path: Path
    created: datetime


class _File(msgspec.Struct):
    size: int
    checksum: str | None


class Manifest(msgspec.Struct):
    name: str  # of a model, or of a stage
    options: dict[str, str] = {}
    created: datetime = msgspec.field(default_factory=partial(datetime.now, UTC))
    files: dict[str, _File] = {}
    is_stage: bool = False
    uses: list[str] = []  # the directories of stages
    hashes: dict[str, str] = {}  # of the contents of a model's files, by a digest of their metadata


def location() -> Path:
    """The cache's folder, which need not exist yet."""
    return Path(os.environ.get("TENSORLIFT_CACHE") or platformdirs.user_cache_dir("tensorlift")).expanduser().absolute()


def entry_path(manifest: Manifest, stage: str, key: object) -> Path:
    slot = digest(manifest.name, sorted(manifest.options.items()))
    return location() / f"tensorlift-{slot[:16]}-{digest(key, _maker_digest(stage))[:32]}"


def stage_path(stage: str, key: object) -> Path:
    name = digest(stage, key, _maker_digest(stage))
    return location() / f"tensorlift-{name[:16]}-{name[16:48]}"


def kernel(options: Mapping[str, str], build: Fill) -> Path:
    """The entry for one kernel of `tensorlift.ops`, which its options identify."""
    manifest = Manifest(KERNELS, dict(options))
    if not intact(path := entry_path(manifest, "kernel", None)):
        with building(KERNELS) as builder:
            builder.entry(path, manifest, build)
    return path


def uncached(directory: Path) -> Stages:
    """Stages that all go to one directory, whatever their keys."""

    def fill_in_place(stage: str, key: object, fill: Fill) -> Path:
        fill(directory)
        return directory

    return fill_in_place


@dataclass
class Builder:
    """It keeps the lock of each entry that it has met, so that no stage is removed before its user is in place."""

    name: str
    check: Callable[[], object]  # raises if what was just built must not be kept
    on_exit: ExitStack
    used: list[str] = field(default_factory=list)

    def stage(self, stage: str, key: object, fill: Fill) -> Path:
        return self.entry(stage_path(stage, key), Manifest(stage, is_stage=True), fill)

    def entry(self, path: Path, manifest: Manifest, fill: Fill) -> Path:
        """It uses the stages that `fill` asks for."""
        # A kernel takes a moment, and ranks wait for each other at every one.
        waiting = "" if self.name == KERNELS else f"Waiting for another process that is compiling {self.name}\n"
        self.on_exit.enter_context(_locked(path, waiting))
        earlier, self.used = self.used, []
        if not intact(path):
            # Removed first, since a full disk may need their room.
            _remove(path)
            for superseded in _own_paths(f"{_slot(path)}-*"):
                with suppress(OSError):  # On Windows, one that is in use stays until the next build.
                    _remove(superseded)
            remove_unused([manifest.name] if manifest.is_stage else [])
            self._fill(_partial_beside(path), path, manifest, fill)
        self.used = [*earlier, path.name]
        return path

    def _fill(self, partial: Path, path: Path, manifest: Manifest, fill: Fill) -> None:
        try:
            partial.mkdir()
            fill(partial)
            self.check()
            files = {x.relative_to(partial).as_posix(): _describe(x) for x in partial.rglob("*") if x.is_file()}
            manifest = msgspec.structs.replace(manifest, created=datetime.now(UTC), files=files, uses=self.used)
            (partial / _MANIFEST).write_bytes(msgspec.json.encode(manifest))
            # After a power cut, an unflushed file can have the right size and the wrong bytes.
            for written in files:
                with open(partial / written, "r+b") as file:
                    os.fsync(file.fileno())
            partial.rename(path)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def building(name: str, check: Callable[[], object] = lambda: None) -> Iterator[Builder]:
    try:
        location().mkdir(parents=True, exist_ok=True)
        _remove_leftovers()
        with ExitStack() as on_exit:
            yield Builder(name, check, on_exit)
    except OSError as error:
        raise CannotStoreError(
            f"Cannot store {name} in the cache at {location()}: {error}{_in_use_hint(error)}. "
            "Make room there, or set TENSORLIFT_CACHE to a writable folder."
        ) from error


def manifests() -> dict[Path, Manifest]:
    return {path: manifest for path in _own_paths() if not path.suffix and (manifest := _read_manifest(path))}


def entries() -> list[CacheEntry]:
    """Every cached model, by name and then by age. A shared stage counts towards the first that uses it."""
    uncounted = manifests()

    def size(path: Path) -> int:
        if (manifest := uncounted.pop(path, None)) is None:
            return 0
        return sum(x.size for x in manifest.files.values()) + sum(size(path.parent / x) for x in manifest.uses)

    listed = sorted(uncounted.items(), key=lambda item: (item[1].name, item[1].created))
    return [CacheEntry(x.name, x.options, size(path), path, x.created) for path, x in listed if not x.is_stage]


def clear(name: str | None = None) -> list[CacheEntry]:
    """Remove the entries of one hub id or folder, or all entries, and return them. Builds in progress carry on."""
    names = None if name is None else (name, os.path.realpath(os.path.expanduser(name)))
    removed = [cached for cached in entries() if names is None or cached.name in names]
    try:
        for cached in removed:
            _remove(cached.path)
        _remove_leftovers()
        remove_unused(SHARED_STAGES, ignored=TimeoutError)
    except OSError as error:
        raise TensorliftError(f"Cannot clear the cache at {location()}: {error}{_in_use_hint(error)}") from error
    return removed


def remove_unused(stages: Iterable[str], ignored: type[OSError] = OSError) -> None:
    def unused(stage: str) -> set[Path]:
        found = manifests()
        used = {path.parent / name for path, x in found.items() for name in x.uses}
        return {path for path, x in found.items() if x.is_stage and x.name == stage} - used

    for stage in stages:
        for path in unused(stage):
            with suppress(ignored), _locked(path, waiting_message=None):
                if path in unused(stage):  # A build may have ended since the first look.
                    _remove(path)


def _describe(file: Path) -> _File:
    size = file.stat().st_size
    return _File(size, hashlib.sha256(file.read_bytes()).hexdigest() if size < _CHECKSUM_BELOW else None)


def _read_manifest(path: Path) -> Manifest | None:
    try:
        return msgspec.json.decode((path / _MANIFEST).read_bytes(), type=Manifest)
    except (OSError, ValueError):
        return None


def intact(path: Path) -> Manifest | None:
    """An entry's manifest, if it and the stages that it uses are whole."""
    manifest = _read_manifest(path)
    with suppress(OSError):
        if manifest and all(_describe(path / name) == file for name, file in manifest.files.items()):
            return manifest if all(intact(path.parent / name) for name in manifest.uses) else None
    return None


@contextmanager
def _locked(path: Path, waiting_message: str | None) -> Iterator[None]:
    """Hold the lock of an entry's slot. If it is taken, wait with the message, or without one raise TimeoutError."""
    from filelock import FileLock  # A hit takes no lock, so it need not pay for this import.

    lock = FileLock(path.with_name(f"{_slot(path)}.lock"))
    try:
        lock.acquire(blocking=False)
    except TimeoutError:
        if waiting_message is None:
            raise
        sys.stderr.write(waiting_message)
        lock.acquire()
    try:
        yield
    finally:
        # Safe while the lock is held: filelock makes a waiter that won an unlinked file try again.
        # Windows refuses, and there filelock unlinks it on release.
        with suppress(OSError):
            os.unlink(lock.lock_file)
        lock.release()


def _remove_leftovers() -> None:
    """Remove what killed processes left. The system frees a dead process's lock, so a held one marks a live build."""
    for path in _own_paths():
        if path.suffix or _read_manifest(path) is None:
            # Best effort: in a shared cache, the remains may belong to another user.
            with suppress(OSError), _locked(path, waiting_message=None):
                if path.is_dir() and (path.suffix or _read_manifest(path) is None):
                    _remove(path)


def _own_paths(pattern: str = "*") -> list[Path]:
    return [path for path in location().glob(pattern) if _OWN_NAME.fullmatch(path.name) and not path.is_symlink()]


def _slot(path: Path) -> str:
    return _OWN_NAME.sub(r"\g<slot>", path.name)


def _remove(path: Path) -> None:
    """Windows can neither delete a mapped file nor rename its folder. So renaming first leaves such an entry whole."""
    with suppress(FileNotFoundError):  # Another process may be clearing it too.
        shutil.rmtree(path if path.suffix else path.rename(_partial_beside(path)))


def _partial_beside(path: Path) -> Path:
    return path.with_name(f"{_slot(path)}-{os.urandom(16).hex()}.partial")


def _in_use_hint(error: OSError) -> str:
    in_use = getattr(error, "winerror", None) in _IN_USE
    return ". Windows cannot remove a model that a process has loaded" if in_use else ""


@cache
def _maker_digest(stage: str) -> str:
    modules, libraries = MAKERS[stage]
    return digest(source_digest(modules), sys.platform, MACHINE, list(map(_version, libraries)))


def _version(library: str) -> str | None:
    """An export is compiled without the libraries that read checkpoints."""
    try:
        return version(library)
    except PackageNotFoundError:
        return None
