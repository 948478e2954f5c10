"""From a model's name to a folder of checkpoint files, and a fingerprint that changes when they do.

This runs on every start, so it reads no weights and imports the hub's client only when it has to download.
"""

import hashlib
import os
import re
import sys
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from tensorlift.errors import TensorliftError
from tensorlift.specs.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS

_CONFIG = "config.json"
_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_TEMPLATES = "additional_chat_templates"
_CONFIG_OR_TOKENIZER = re.compile(
    rf"""(generation_)?config\.json
    | (tokenizer[^/]*|special_tokens_map|added_tokens|tekken|emoji)\.json
    | [^/]*vocab[^/]*\.(json|txt) | merges\.txt | [^/]+\.(model(\.v\d+)?|spm|tiktoken)
    | chat_template\.(jinja|json) | {_TEMPLATES}/[^/]+\.jinja""",
    re.VERBOSE,
)
_PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)

# With a snapshot in hand, a silent hub may delay the start only this long. Without one, waiting is all there is.
_CHECK_SECONDS = 2.0
_LISTING_SECONDS = 20.0


@dataclass(frozen=True)
class Source:
    """A checkpoint on disk. `name` is its hub id or its absolute folder."""

    name: str
    folder: Path
    fingerprint: str
    adapter: Path | None = None


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class _HubFile(msgspec.Struct):
    rfilename: str


class _Revision(msgspec.Struct):
    sha: str
    siblings: list[_HubFile]


def locate(model: str | os.PathLike[str], adapter: str | os.PathLike[str] | None = None) -> Source:
    """Find a folder, or else a hub id, downloading whatever its current revision lacks on disk."""
    adapter = None if adapter is None else _adapter_folder(adapter)
    given = os.fspath(model)
    path = os.path.expanduser(given)
    if os.path.isdir(path):
        folder = Path(path).resolve()
        return Source(str(folder), folder, fingerprint(folder, adapter), adapter)
    if os.path.exists(path):
        raise TensorliftError(f"{given} is a file. Pass the folder that holds {_CONFIG} and the safetensors weights.")
    if not isinstance(model, str) or not _HUB_ID.fullmatch(model):
        raise TensorliftError(f"The folder {given!r} does not exist.")
    folder = _hub_snapshot(model)
    return Source(model, folder, fingerprint(folder, adapter), adapter)


def _adapter_folder(adapter: object) -> Path:
    if not isinstance(adapter, str | os.PathLike) or not os.path.isdir(os.path.expanduser(adapter)):
        raise TensorliftError(f"The adapter {str(adapter)!r:.200} is not a folder.")
    folder = Path(adapter).expanduser().resolve()
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        if not (folder / name).is_file():
            raise TensorliftError(f"{folder} has no {name}. An adapter must be PEFT's, in safetensors and not pickled.")
    return folder


def fingerprint(folder: Path, adapter: Path | None = None) -> str:
    """A digest of the identity of every file that defines the model. Raises if one of them is missing."""
    try:
        present = [*os.listdir(folder), *(f"{_TEMPLATES}/{path.name}" for path in folder.glob(f"{_TEMPLATES}/*"))]
        names = _small_files(str(folder), present) + _weight_files(folder, present)
        stats = [(name, (folder / name).stat()) for name in names]
        stats += [(name, (adapter / name).stat()) for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS) if adapter]
    except FileNotFoundError as error:
        raise TensorliftError(f"{error.filename} is missing. Download or copy the checkpoint again.") from error
    except OSError as error:
        raise TensorliftError(f"Cannot read the checkpoint in {folder}: {error}") from error
    # Copying tools restore a file's mtime, but nothing can restore its ctime.
    identity = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino) for name, stat in stats]
    return hashlib.sha256(repr(identity).encode()).hexdigest()


def _small_files(model: str, present: Collection[str]) -> list[str]:
    """The config, tokenizer, template and index among a checkpoint's files. Raises unless it is one we can read."""
    if _CONFIG not in present:
        raise TensorliftError(f"{model} has no {_CONFIG}, so it is not a transformers checkpoint.")
    names = sorted(filter(_CONFIG_OR_TOKENIZER.fullmatch, present))
    if _WEIGHTS in present:
        return names
    if _INDEX in present:
        return [*names, _INDEX]
    if any(re.fullmatch(r"model.*-of-\d+\.safetensors", name) for name in present):
        raise TensorliftError(f"{model} has shards, but their index {_INDEX} is missing.")
    if pickles := sorted(name for name in present if name.endswith(_PICKLE_SUFFIXES) and "training_args" not in name):
        raise TensorliftError(
            f"{model} has only pickled weights ({pickles[0]}), which can run code when loaded. "
            "Convert them to safetensors."
        )
    raise TensorliftError(f"{model} has no weights: {_WEIGHTS} is missing.")


def _weight_files(folder: Path, present: Collection[str]) -> list[str]:
    # As in transformers, a single file wins over an index beside it.
    if _WEIGHTS in present:
        return [_WEIGHTS]
    try:
        shards = sorted(set(msgspec.json.decode((folder / _INDEX).read_bytes(), type=_Index).weight_map.values()))
    except ValueError as error:
        raise TensorliftError(f"{folder / _INDEX} is truncated or damaged: {error}") from error
    for shard in shards:
        if not shard.endswith(".safetensors") or Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise TensorliftError(f"{folder / _INDEX} names {shard}, which is not a safetensors file in its folder.")
    return shards


def _hub_snapshot(repo: str) -> Path:
    from huggingface_hub import constants

    # The hub cache's documented layout, read directly: the client's own lookup costs 0.2 s of imports.
    storage = Path(constants.HF_HUB_CACHE, "--".join(["models", *repo.split("/")]))
    main = storage / "refs" / "main"
    snapshot = storage / "snapshots" / main.read_text().strip() if os.access(main, os.R_OK) else None
    if snapshot is not None and not snapshot.is_dir():
        snapshot = None
    if constants.is_offline_mode():
        if snapshot is None:
            raise TensorliftError(f"{repo} is neither a folder nor a downloaded model, and HF_HUB_OFFLINE is set.")
        return snapshot
    if snapshot is not None and not _may_be_outdated(repo, snapshot, constants.ENDPOINT):
        return snapshot
    return _download(repo, snapshot)


def _may_be_outdated(repo: str, snapshot: Path, endpoint: str) -> bool:
    """Ask the hub once, anonymously. Silence means no; an answer that needs the hub's client to follow up means yes."""
    import ssl
    import threading
    import urllib.error
    import urllib.request
    from http.client import HTTPException

    outdated = threading.Event()

    def ask() -> None:
        url = f"{endpoint}/api/models/{repo}/revision/main?expand=sha&expand=siblings"
        try:
            with urllib.request.urlopen(url, timeout=_CHECK_SECONDS) as response:
                revision = msgspec.json.decode(response.read(), type=_Revision)
            if revision.sha != snapshot.name or _lacks_files(repo, snapshot, revision):
                outdated.set()
        except urllib.error.HTTPError as error:
            if error.code in (401, 403, 404):  # A private model: the client has the user's token.
                outdated.set()
        except urllib.error.URLError as error:
            if isinstance(error.reason, ssl.SSLError):  # The client trusts the system's certificates too.
                outdated.set()
        except (OSError, HTTPException, ValueError):
            pass

    # A socket's timeout starts again for each of the hub's addresses, and does not cover the DNS lookup.
    request = threading.Thread(target=ask, daemon=True)
    request.start()
    request.join(_CHECK_SECONDS)
    return outdated.is_set()


def _lacks_files(repo: str, snapshot: Path, revision: _Revision) -> bool:
    """Another program may have fetched only part of this revision, such as the weights without the tokenizer."""
    listed = [file.rfilename for file in revision.siblings]
    try:
        return bool(_absent(snapshot, _small_files(repo, listed)) or _absent(snapshot, _weight_files(snapshot, listed)))
    except TensorliftError:
        return True


def _absent(folder: Path, names: Iterable[str]) -> list[str]:
    return [name for name in names if not (folder / name).exists()]


def _download(repo: str, previous: Path | None) -> Path:
    """Fetch the current revision. `previous` is served only if the hub does not say what that is."""
    from huggingface_hub import HfApi, errors

    hub = HfApi()
    try:
        info = hub.model_info(repo, revision="main", timeout=_LISTING_SECONDS)
    except Exception as error:  # The client passes on the errors of its HTTP library, which share no base with its own.
        if previous is not None:
            return previous
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            raise TensorliftError(
                f"Unknown model {repo}: it is neither a folder nor on the hub. If it is private, run `hf auth login`."
            ) from error
        raise TensorliftError(f"{repo} is not a folder, and asking the hub for it failed: {_cause(error)}") from error

    listed = [file.rfilename for file in info.siblings or ()]
    small_files = _small_files(repo, listed)
    try:
        snapshot = Path(hub.hf_hub_download(repo, _CONFIG, revision=info.sha)).parent
        for name in _absent(snapshot, small_files):
            hub.hf_hub_download(repo, name, revision=info.sha)
        for name in _absent(snapshot, _weight_files(snapshot, listed)):
            print(f"Downloading {repo}: {name}", file=sys.stderr)
            hub.hf_hub_download(repo, name, revision=info.sha)
        if snapshot != previous:
            # Last, so that an interrupted update leaves offline use intact. The hub's main may have moved on by now.
            (refs := snapshot.parents[1] / "refs").mkdir(exist_ok=True)
            (refs / "main").write_text(snapshot.name)
    except TensorliftError:
        raise
    except errors.GatedRepoError as error:
        raise TensorliftError(f"{repo} is gated. Accept its terms on the hub, then run `hf auth login`.") from error
    except Exception as error:
        raise TensorliftError(f"Downloading {repo} failed: {_cause(error)}") from error
    return snapshot


def _cause(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__
