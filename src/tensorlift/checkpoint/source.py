"""From a model's name to a folder of checkpoint files, and a fingerprint that changes when they do.

Finding both runs on every start, so it reads no weights.
"""

import hashlib
import json
import os
import re
import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISREG
from typing import NamedTuple

from tensorlift.checkpoint import files
from tensorlift.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, GGUF_SUFFIX, MODELOPT_CONFIG, TEMPLATES
from tensorlift.checkpoint.hub import Vet, hub_snapshot
from tensorlift.errors import BadValueError, TensorliftError, reporting

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
# A file's name becomes part of a path in the hub's cache, so no part of it may be "..".
_GGUF_NAME = rf"(\w[\w.+ -]*/)*\w[\w.+ -]*\{GGUF_SUFFIX}"
# A tag such as llama.cpp's :Q4_K_M names no file, and so gets the list of those that there are.
_HUB_GGUF = re.compile(rf"(?P<repo>\w[\w.-]*/\w[\w.-]*):(?P<file>{_GGUF_NAME}|\w[\w-]*)", re.ASCII)
# A revision becomes part of a path in the hub's cache, so no part of it may be "..".
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")
_GGUF_CONFIG_BYTES = 1 << 16


class Stamp(NamedTuple):
    """A file with the same stamp is unchanged. Copying tools restore an mtime, but nothing can restore a ctime."""

    path: Path
    size: int
    times_and_inode: tuple[int, ...]


@dataclass(frozen=True)
class Source:
    """A checkpoint on disk. `name` is its name on the hub, or its absolute path."""

    name: str
    folder: Path
    fingerprint: dict[str, Stamp]
    adapter: Path | None = None
    revision: str | None = None
    trusts_code: bool = False  # and so has that code in its fingerprint
    gguf: str | None = None  # the file in the folder, or the first of its parts

    @property
    def path(self) -> Path:
        """The GGUF file, or else the folder."""
        return self.folder / self.gguf if self.gguf else self.folder

    @property
    def is_export(self) -> bool:
        return files.EXPORT in self.fingerprint

    def current_fingerprint(self) -> dict[str, Stamp]:
        return fingerprint(self.folder, self.adapter, self.trusts_code, self.gguf)

    def check_unchanged(self) -> None:
        if self.current_fingerprint() != self.fingerprint:
            raise TensorliftError(f"{self.name} changed while it was being compiled. Load it again.")


def locate(
    model: str | os.PathLike[str],
    adapter: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    vet: Vet | None = None,
    trusts_code: bool = False,
) -> Source:
    """Find a folder or a GGUF file, or else a name on the hub, downloading whatever its revision lacks on disk."""
    if revision is not None and not (isinstance(revision, str) and _REVISION.fullmatch(revision)):
        raise BadValueError(f"revision must be a branch, a tag or a commit, not {revision!r:.200}")
    adapter = None if adapter is None else _adapter_folder(adapter)
    given = os.fspath(model)
    path = os.path.expanduser(given)
    if os.path.isdir(path):
        if revision is not None:
            raise BadValueError(f"a revision goes with a hub id, and {given} is a folder")
        folder = utf8_path(path)
        return Source(str(folder), folder, fingerprint(folder, adapter, trusts_code), adapter, None, trusts_code)
    on_hub = _HUB_GGUF.fullmatch(given) if isinstance(model, str) and not os.path.exists(path) else None
    if on_hub or files.is_gguf(path):
        if adapter:
            raise BadValueError(f"an adapter cannot be merged into the GGUF file {given}. Use its original checkpoint")
        return _hub_gguf(on_hub["repo"], on_hub["file"], revision) if on_hub else _local_gguf(Path(path), revision)
    if os.path.exists(path):
        raise TensorliftError(f"{given} is a file. Pass the folder that holds {CONFIG} and the safetensors weights.")
    if given.endswith(GGUF_SUFFIX):
        raise TensorliftError(f"The file {given!r} does not exist. One on the hub is named as org/name:file.gguf.")
    if not isinstance(model, str) or not _HUB_ID.fullmatch(model):
        raise TensorliftError(f"The folder {given!r} does not exist.")
    if trusts_code and revision is None:
        warnings.warn(
            f"trust_remote_code runs whatever code {model} has on the hub, now and after any update. "
            "Pin the commit that you have read with revision= or --revision.",
            stacklevel=3,
        )
    folder = hub_snapshot(model, revision or "main", vet, trusts_code)
    source = Source(model, folder, fingerprint(folder, adapter, trusts_code), adapter, revision, trusts_code)
    if (trained_on := _other_revision(source)) is not None:
        warnings.warn(
            f"{adapter} was trained on revision {trained_on} of {model}, and this is {revision or 'main'}. "
            f"Ask for revision {trained_on} unless their weights are the same.",
            stacklevel=3,
        )
    return source


def _local_gguf(path: Path, revision: str | None) -> Source:
    if revision is not None:
        raise BadValueError(f"a revision goes with a hub id, and {path} is a file")
    # A link keeps its own name, by which the other parts are found.
    folder, first = utf8_path(path.parent), files.gguf_parts(path.name)[0]
    return Source(str(folder / first), folder, fingerprint(folder, gguf=first), gguf=first)


def _hub_gguf(repo: str, name: str, revision: str | None) -> Source:
    first = files.gguf_parts(name)[0]
    folder = hub_snapshot(repo, revision or "main", None, gguf=first)
    return Source(f"{repo}:{first}", folder, fingerprint(folder, gguf=first), revision=revision, gguf=first)


def _other_revision(source: Source) -> str | None:
    """The revision of this model that the adapter names, unless it is the one in hand."""
    try:
        config = json.loads((source.adapter / ADAPTER_CONFIG).read_bytes()) if source.adapter else {}
        model, revision = config["base_model_name_or_path"], config["revision"]
        # A snapshot's folder is named after its commit.
        is_same = revision in (None, source.revision or "main") or source.folder.name.startswith(revision)
    except (OSError, ValueError, KeyError, TypeError):  # The frontend names what is wrong with a config.
        return None
    return None if is_same or model != source.name else str(revision)


def utf8_path(path: str | os.PathLike[str]) -> Path:
    folder = Path(path).expanduser().resolve()
    try:
        str(folder).encode()
    except UnicodeEncodeError:
        name = os.fsencode(folder).decode(errors="backslashreplace")
        raise TensorliftError(f"The path {name} is not UTF-8, which safetensors needs. Rename the folder.") from None
    return folder


def _adapter_folder(adapter: object) -> Path:
    if not isinstance(adapter, str | os.PathLike) or not os.path.isdir(os.path.expanduser(adapter)):
        raise TensorliftError(f"The adapter {str(adapter)!r:.200} is not a folder.")
    folder = utf8_path(adapter)
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        if not (folder / name).is_file():
            raise TensorliftError(f"{folder} has no {name}. An adapter must be PEFT's, in safetensors and not pickled.")
    return folder


def fingerprint(
    folder: Path, adapter: Path | None = None, with_code: bool = False, gguf: str | None = None
) -> dict[str, Stamp]:
    """Every file that defines the model, by a name that a copy keeps. Raises if one of them is missing."""
    try:
        if gguf:
            parts = enumerate(files.gguf_parts(gguf), 1)
            return {f"part-{number}{GGUF_SUFFIX}": _stamp(folder / name) for number, name in parts}
        modules = files.read_modules(folder)
        subfolders = {"", *(x.prefix for x in modules if (folder / x.prefix).is_dir())}
        present = [prefix + name for prefix in subfolders for name in _listing(folder / prefix)]
        own = files.small_files(str(folder), present, with_code, modules) + files.weight_files(folder, present, modules)
        paths = {name.removeprefix(files.trunk_prefix(modules)): folder / name for name in own}
        if adapter:
            names = [ADAPTER_CONFIG, ADAPTER_WEIGHTS, *files.text_files(_listing(adapter))]
            paths |= {f"adapter/{name}": adapter / name for name in names}
        return {name: _stamp(path) for name, path in paths.items()}
    except FileNotFoundError as error:
        raise TensorliftError(f"{error.filename} is missing. Download or copy the checkpoint again.") from error
    except OSError as error:
        raise TensorliftError(f"Cannot read the checkpoint in {folder}: {error}") from error


def defines_parameters(name: str) -> bool:
    """Of a file in a fingerprint. Code says which tensor is which parameter. The other files are about text."""
    configs = CONFIG, MODELOPT_CONFIG, files.MODULES, f"adapter/{ADAPTER_CONFIG}"
    return name.endswith((".safetensors", GGUF_SUFFIX, ".py")) or name in configs


def code_hashes(folder: Path) -> dict[str, str]:
    return content_hashes({name: _stamp(folder / name) for name in files.code_files(_listing(folder))})


def content_hashes(stamps: Mapping[str, Stamp]) -> dict[str, str]:
    """Reads the hub's files too. A blob is named after what was downloaded, and may have been edited since."""
    with ThreadPoolExecutor(4) as pool:
        return dict(zip(stamps, pool.map(content_hash, stamps.values()), strict=True))


def content_hash(stamp: Stamp) -> str:
    with reporting(f"Cannot read {stamp.path}", OSError), stamp.path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def config_hash(source: Source) -> str:
    """Quick to find, and the same for a copy. A GGUF file begins with its config."""
    if not source.gguf:
        return content_hash(source.fingerprint[files.EXPORT if source.is_export else CONFIG])
    with reporting(f"Cannot read {source.path}", OSError), source.path.open("rb") as file:
        return hashlib.sha256(file.read(_GGUF_CONFIG_BYTES)).hexdigest()


def _stamp(path: Path) -> Stamp:
    if not S_ISREG((stat := path.stat()).st_mode):  # A device could be hashed for ever.
        raise TensorliftError(f"{path} is not a regular file.")
    return Stamp(path.resolve(), stat.st_size, (stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino))


def _listing(folder: Path) -> list[str]:
    paths = [*folder.iterdir(), *folder.glob(f"{TEMPLATES}/*")]
    return [path.relative_to(folder).as_posix() for path in paths if not os.path.isdir(path)]
