"""A revision of a hub id on disk. This runs on every start, so it imports the hub's client only to download."""

import os
import re
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import msgspec

from tensorlift.checkpoint.files import (
    CONFIG,
    MODULES,
    gguf_models,
    gguf_parts,
    joined,
    read_modules,
    small_files,
    weight_files,
)
from tensorlift.errors import TensorliftError

# With a snapshot in hand, a silent hub may delay the start only this long. Without one, waiting is all there is.
_CHECK_SECONDS = 2.0
_LISTING_SECONDS = 20.0
_COMMIT = re.compile("[0-9a-f]{40}")

# Sees a snapshot that has no weights yet, and raises if they are not worth downloading.
Vet = Callable[[Path], object]


class _HubFile(msgspec.Struct):
    rfilename: str


class _Revision(msgspec.Struct):
    sha: str
    siblings: list[_HubFile]


def hub_snapshot(repo: str, revision: str, vet: Vet | None, with_code: bool = False, gguf: str | None = None) -> Path:
    """With the checkpoint's files, or else with all the parts of the GGUF file that is named."""
    from huggingface_hub import constants

    storage = _storage(repo)
    ref = storage / "refs" / revision
    commit = ref.read_text().strip() if ref.is_file() and os.access(ref, os.R_OK) else revision
    snapshot = path if (path := storage / "snapshots" / commit).is_dir() else None
    if snapshot and gguf and _absent(snapshot, gguf_parts(gguf)):
        snapshot = None
    if constants.is_offline_mode():
        if snapshot is None:
            named = f"{repo}:{gguf}" if gguf else repo
            named += "" if revision == "main" else f" at the revision {revision}"
            raise TensorliftError(f"{named} is neither a folder nor a downloaded model, and HF_HUB_OFFLINE is set.")
        return snapshot
    if snapshot is not None and not _may_be_outdated(repo, revision, snapshot, constants.ENDPOINT, with_code, gguf):
        return snapshot
    return _download(repo, revision, snapshot, vet, with_code, gguf)


def _storage(repo: str) -> Path:
    """The hub cache's documented layout, read directly: the client's own lookup costs 0.2 s of imports."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, "--".join(["models", *repo.split("/")]))


def _may_be_outdated(
    repo: str, revision: str, snapshot: Path, endpoint: str, with_code: bool, gguf: str | None
) -> bool:
    """Ask the hub once, anonymously. Silence means no; an answer that needs the hub's client to follow up means yes."""
    import ssl
    import threading
    import urllib.error
    import urllib.request
    from http.client import HTTPException
    from urllib.parse import quote

    outdated = threading.Event()

    def ask() -> None:
        url = f"{endpoint}/api/models/{repo}/revision/{quote(revision, safe='')}?expand=sha&expand=siblings"
        try:
            with urllib.request.urlopen(url, timeout=_CHECK_SECONDS) as response:
                current = msgspec.json.decode(response.read(), type=_Revision)
            if current.sha != snapshot.name or (not gguf and _lacks_files(repo, snapshot, current, with_code)):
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


def _lacks_files(repo: str, snapshot: Path, revision: _Revision, with_code: bool) -> bool:
    """Another program may have fetched only part of this revision, such as the weights without the tokenizer."""
    listed = [file.rfilename for file in revision.siblings]
    try:
        modules = read_modules(snapshot)
        small = small_files(repo, listed, with_code, modules) + ([MODULES] if MODULES in listed else [])
        return bool(_absent(snapshot, small) or _absent(snapshot, weight_files(snapshot, listed, modules)))
    except TensorliftError:
        return True


def _absent(folder: Path, names: Iterable[str]) -> list[str]:
    return [name for name in names if not (folder / name).exists()]


def _download(
    repo: str, revision: str, previous: Path | None, vet: Vet | None, with_code: bool, gguf: str | None
) -> Path:
    """Fetch the revision's commit. `previous` is served only if the hub does not say what that is."""
    from huggingface_hub import HfApi, errors

    hub = HfApi()
    try:
        info = hub.model_info(repo, revision=revision, timeout=_LISTING_SECONDS)
    except Exception as error:  # The client passes on the errors of its HTTP library, which share no base with its own.
        if previous is not None:
            return previous
        if isinstance(error, errors.RevisionNotFoundError):
            raise TensorliftError(f"{repo} has no branch, tag or commit named {revision}.") from error
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            raise TensorliftError(
                f"Unknown model {repo}: it is neither a folder nor on the hub. If it is private, run `hf auth login`."
            ) from error
        raise TensorliftError(f"{repo} is not a folder, and asking the hub for it failed: {_cause(error)}") from error

    listed = [file.rfilename for file in info.siblings or ()]
    fetch = partial(hub.hf_hub_download, repo, revision=info.sha)
    try:
        if gguf:
            snapshot, weights = _storage(repo) / "snapshots" / str(info.sha), _listed_parts(repo, gguf, listed)
        else:
            modules = read_modules(Path(fetch(MODULES)).parent) if MODULES in listed else []
            small = small_files(repo, listed, with_code, modules)
            snapshot = Path(fetch(next((x for x in (CONFIG, MODULES) if x in small), small[0]))).parent
            for name in _absent(snapshot, small):
                fetch(name)
            if _absent(snapshot, weights := weight_files(snapshot, listed, modules)) and vet:
                vet(snapshot)
        for name in _absent(snapshot, weights):
            print(f"Downloading {repo}: {name}", file=sys.stderr)
            fetch(name)
        if snapshot != previous and not _COMMIT.fullmatch(revision):
            # Last, so that an interrupted update leaves offline use intact. The branch may have moved on by now.
            (ref := snapshot.parents[1] / "refs" / revision).parent.mkdir(parents=True, exist_ok=True)
            ref.write_text(snapshot.name)
    except TensorliftError:
        raise
    except errors.GatedRepoError as error:
        raise TensorliftError(f"{repo} is gated. Accept its terms on the hub, then run `hf auth login`.") from error
    except Exception as error:
        raise TensorliftError(f"Downloading {repo} failed: {_cause(error)}") from error
    return snapshot


def _listed_parts(repo: str, gguf: str, listed: list[str]) -> list[str]:
    if lacking := [name for name in gguf_parts(gguf) if name not in listed]:
        raise TensorliftError(f"{repo} has no file {lacking[0]}. It has {joined(gguf_models(listed)) or 'no GGUF'}.")
    return gguf_parts(gguf)


def _cause(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__
