"""A hub id's current revision on disk. This runs on every start, so it imports the hub's client only to download."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

import msgspec

from tensorlift.errors import TensorliftError
from tensorlift.runtime.checkpoint_files import CONFIG, small_files, weight_files

# With a snapshot in hand, a silent hub may delay the start only this long. Without one, waiting is all there is.
_CHECK_SECONDS = 2.0
_LISTING_SECONDS = 20.0


class _HubFile(msgspec.Struct):
    rfilename: str


class _Revision(msgspec.Struct):
    sha: str
    siblings: list[_HubFile]


def hub_snapshot(repo: str) -> Path:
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
        return bool(_absent(snapshot, small_files(repo, listed)) or _absent(snapshot, weight_files(snapshot, listed)))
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
    small = small_files(repo, listed)
    try:
        snapshot = Path(hub.hf_hub_download(repo, CONFIG, revision=info.sha)).parent
        for name in _absent(snapshot, small):
            hub.hf_hub_download(repo, name, revision=info.sha)
        for name in _absent(snapshot, weight_files(snapshot, listed)):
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
