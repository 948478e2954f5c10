"""Compiled models and kernels on disk, each in a directory that appears whole or not at all.

A slot is one model or kernel with one set of options. It has one lock, and keeps only the entry with its latest key:

    tensorlift-SLOT-KEY/                 an entry
    tensorlift-SLOT-RANDOM.partial/      an entry being built or removed, or what a killed process left of one
    tensorlift-SLOT.lock                 held while building

Nothing with any other name is ever touched, so the cache can share a folder with other files.
"""

import hashlib
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path

import msgspec
import platformdirs

from tensorlift.backends.digest import source_digest
from tensorlift.checkpoint.source import Source, fingerprint
from tensorlift.errors import TensorliftError

KERNELS = "tensorlift.ops"

_OWN_NAME = re.compile(r"(?P<slot>tensorlift-[0-9a-f]{16})(-[0-9a-f]{32}(\.partial)?|\.lock)")
_MANIFEST = ".manifest.json"
_GENERATORS = ("torch", "transformers", "tokenizers", "llvmlite")
# Damaged machine code would crash the process, and is cheap to check. Hashing the weights would undo a fast start.
_CHECKSUM_BELOW = 8 << 20
# Windows's ERROR_ACCESS_DENIED, ERROR_SHARING_VIOLATION and ERROR_DIR_NOT_EMPTY.
_IN_USE = (5, 32, 145)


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


class _Manifest(msgspec.Struct):
    name: str
    options: dict[str, str]
    created: datetime
    files: dict[str, _File]


def location() -> Path:
    """The cache's folder, which need not exist yet."""
    return Path(os.environ.get("TENSORLIFT_CACHE") or platformdirs.user_cache_dir("tensorlift")).expanduser().absolute()


def entry(source: Source, options: Mapping[str, str], build: Callable[[Path], None]) -> Path:
    """The complete entry for a checkpoint. On a miss, `build` fills an empty directory, which is then renamed."""

    def build_unchanged(directory: Path) -> None:
        build(directory)
        if fingerprint(source.folder, source.adapter) != source.fingerprint:
            raise TensorliftError(f"{source.name} changed while it was being compiled. Load it again.")

    return _entry(source.name, source.fingerprint, options, build_unchanged)


def kernel(options: Mapping[str, str], build: Callable[[Path], object]) -> Path:
    """The same for one kernel of `tensorlift.ops`, which its options identify."""
    return _entry(KERNELS, "", options, build)


def _entry(name: str, contents: str, options: Mapping[str, str], build: Callable[[Path], object]) -> Path:
    root = location()
    slot = "tensorlift-" + _digest(name, sorted(options.items()))[:16]
    path = root / f"{slot}-{_digest(contents, _generator_digest())[:32]}"
    if _is_intact(path):
        return path
    try:
        root.mkdir(parents=True, exist_ok=True)
        _remove_leftovers(root)
        # A kernel takes a moment, and ranks wait for each other at every one.
        with _locked(root, slot, "" if name == KERNELS else f"Waiting for another process that is compiling {name}\n"):
            if not _is_intact(path):
                # Removed first, since a full disk may need their room.
                _remove(path)
                for superseded in _own_paths(root, f"{slot}-*"):
                    with suppress(OSError):  # On Windows, one that is in use stays until the next build.
                        _remove(superseded)
                _fill(_partial_beside(path), path, name, options, build)
    except OSError as error:
        raise TensorliftError(
            f"Cannot store {name} in the cache at {root}: {error}{_in_use_hint(error)}. "
            "Make room there, or set TENSORLIFT_CACHE to a writable folder."
        ) from error
    return path


def entries() -> list[CacheEntry]:
    """Every cached model, by name and then by age."""
    found = []
    for path in _own_paths(location()):
        if not path.suffix and (manifest := _read_manifest(path)):
            size = sum(file.size for file in manifest.files.values())
            found.append(CacheEntry(manifest.name, manifest.options, size, path, manifest.created))
    return sorted(found, key=lambda cached: (cached.name, cached.created))


def clear(name: str | None = None) -> list[CacheEntry]:
    """Remove the entries of one hub id or folder, or all entries, and return them. Builds in progress carry on."""
    root = location()
    names = None if name is None else (name, os.path.realpath(os.path.expanduser(name)))
    removed = [cached for cached in entries() if names is None or cached.name in names]
    try:
        for cached in removed:
            _remove(cached.path)
        _remove_leftovers(root)
    except OSError as error:
        raise TensorliftError(f"Cannot clear the cache at {root}: {error}{_in_use_hint(error)}") from error
    return removed


def _fill(partial: Path, path: Path, name: str, options: Mapping[str, str], build: Callable[[Path], object]) -> None:
    try:
        partial.mkdir()
        build(partial)
        files = {file.relative_to(partial).as_posix(): _describe(file) for file in partial.rglob("*") if file.is_file()}
        manifest = _Manifest(name, dict(options), datetime.now(UTC), files)
        (partial / _MANIFEST).write_bytes(msgspec.json.encode(manifest))
        # After a power cut, an unflushed file can have the right size and the wrong bytes.
        for written in files:
            with open(partial / written, "r+b") as file:
                os.fsync(file.fileno())
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _describe(file: Path) -> _File:
    size = file.stat().st_size
    return _File(size, hashlib.sha256(file.read_bytes()).hexdigest() if size < _CHECKSUM_BELOW else None)


def _read_manifest(path: Path) -> _Manifest | None:
    try:
        return msgspec.json.decode((path / _MANIFEST).read_bytes(), type=_Manifest)
    except (OSError, ValueError):
        return None


def _is_intact(path: Path) -> bool:
    manifest = _read_manifest(path)
    try:
        return manifest is not None and all(_describe(path / name) == file for name, file in manifest.files.items())
    except OSError:
        return False


@contextmanager
def _locked(root: Path, slot: str, waiting_message: str | None) -> Iterator[None]:
    """Hold a slot's lock. If it is taken, wait with the message, or without one raise TimeoutError."""
    from filelock import FileLock  # A hit takes no lock, so it need not pay for this import.

    lock = FileLock(root / f"{slot}.lock")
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


def _remove_leftovers(root: Path) -> None:
    """Remove what killed processes left. The system frees a dead process's lock, so a held one marks a live build."""
    for path in _own_paths(root):
        if path.suffix or _read_manifest(path) is None:
            slot = _OWN_NAME.sub(r"\g<slot>", path.name)
            # Best effort: in a shared cache, the remains may belong to another user.
            with suppress(OSError), _locked(root, slot, waiting_message=None):
                if path.is_dir() and (path.suffix or _read_manifest(path) is None):
                    _remove(path)


def _own_paths(root: Path, pattern: str = "*") -> list[Path]:
    return [path for path in root.glob(pattern) if _OWN_NAME.fullmatch(path.name) and not path.is_symlink()]


def _remove(path: Path) -> None:
    """Windows can neither delete a mapped file nor rename its folder. So renaming first leaves such an entry whole."""
    with suppress(FileNotFoundError):  # Another process may be clearing it too.
        shutil.rmtree(path if path.suffix else path.rename(_partial_beside(path)))


def _partial_beside(path: Path) -> Path:
    slot = path.name.rpartition("-")[0]
    return path.with_name(f"{slot}-{os.urandom(16).hex()}.partial")


def _in_use_hint(error: OSError) -> str:
    in_use = getattr(error, "winerror", None) in _IN_USE
    return ". Windows cannot remove a model that a process has loaded" if in_use else ""


@cache
def _generator_digest() -> str:
    """Identifies the code that writes entries: this package, its system, and the libraries whose output it stores."""
    return _digest(source_digest(), sys.platform, [version(library) for library in _GENERATORS])


def _digest(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()
