"""A Model pickles as the way to load it again, with the hashes of the files that it must then find."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from tensorlift.backends.digest import digest
from tensorlift.checkpoint.source import Source, content_hashes, locate
from tensorlift.compiler import cache
from tensorlift.errors import BadValueError, TensorliftError

FORMAT = 1
_REFUSED = "this model cannot be pickled or deep-copied"
_MOST_NAMED = 4

Hashes = dict[str, str]  # of files' contents, by their names in a fingerprint


class Origin(NamedTuple):
    """Where a model came from."""

    source: Source
    load: Callable[..., Any]  # `load`, with the arguments that do not say which files to read
    takes_adapter: bool = True

    def hashes(self) -> Hashes:
        """Of the files as they were loaded. Raises if they have changed since."""
        source = self.source
        stamps = source.current_fingerprint()
        loaded, now = _recorded(source), _hashes(Source(source.name, source.folder, stamps))
        # A read-only cache has no record, and then only an equal stamp shows that a file is the same.
        loaded |= {name: now[name] for name, stamp in stamps.items() if source.fingerprint.get(name) == stamp}
        _check_same(source.name, dict.fromkeys(source.fingerprint, "") | loaded, now, "loaded")
        return now


def reduced(origin: Origin | None, weights_version: int) -> tuple[Callable[..., Any], tuple[object, ...]]:
    """The start of what `__reduce__` returns. It refuses now what it can, since a pool hangs if its workers fail."""
    if origin is None:
        raise BadValueError(
            f"{_REFUSED}: it has no checkpoint to be loaded from again. "
            "Save the module as one, or send the module and call tensorlift.load in the worker"
        )
    if weights_version:
        raise BadValueError(
            f"{_REFUSED}: after update_weights, its checkpoint has other weights than it holds. "
            "Save the new ones and load them, or call update_weights in the worker"
        )
    source = origin.source
    is_local = source.name == str(source.path)
    where = {
        **({"adapter": str(source.adapter) if source.adapter else None} if origin.takes_adapter else {}),
        "revision": None if is_local else source.folder.name,  # A snapshot is named after its commit.
        "trust_remote_code": source.trusts_code,
    }
    return unpickled, (FORMAT, origin.load, source.name, where, origin.hashes())


def unpickled(version: int, *stored: Any) -> Any:
    """Pickles name this function, so it stays here."""
    if version != FORMAT:
        raise TensorliftError(f"this model was pickled in format {version}, and this tensorlift reads format {FORMAT}")
    load, name, where, hashes = stored
    # The warnings were given when the model was first loaded.
    with warnings.catch_warnings(action="ignore"):
        # Compared first, so that changed code is never run, and changed weights are not compiled in vain.
        found = locate(name, where.get("adapter"), where["revision"], trusts_code=where["trust_remote_code"])
        _check_same(name, hashes, _hashes(found), "pickled")
        model = load(name, **where)
    if model.origin.source.fingerprint != found.fingerprint:
        raise TensorliftError(f"{name} changed while the model was being unpickled")
    return model


def _recorded(source: Source) -> Hashes:
    known = {stamp: contents for entry in cache.manifests().values() for stamp, contents in entry.hashes.items()}
    return {name: known[key] for name, stamp in source.fingerprint.items() if (key := digest(stamp)) in known}


def _hashes(source: Source) -> Hashes:
    """A file is read only if the cache has not recorded it with the same stamp."""
    recorded = _recorded(source)
    return recorded | content_hashes({name: x for name, x in source.fingerprint.items() if name not in recorded})


def _check_same(model: str, before: Hashes, now: Hashes, event: str) -> None:
    if changed := sorted(name for name in before | now if before.get(name) != now.get(name)):
        names = ", ".join(changed[:_MOST_NAMED]) + (", ..." if len(changed) > _MOST_NAMED else "")
        raise TensorliftError(
            f"{model} has changed since the model was {event} ({names}), so it would not load as the same model"
        )
