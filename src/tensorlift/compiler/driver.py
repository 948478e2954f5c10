"""From a checkpoint to its image in the cache, by the least work that proves the image right."""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

from tensorlift.backends.collector import collector_paused
from tensorlift.backends.digest import digest
from tensorlift.checkpoint.files import EXPORT
from tensorlift.checkpoint.source import Source, config_hash, content_hashes, defines_parameters
from tensorlift.compiler import cache
from tensorlift.compiler.settings import Settings

# Hashing fewer bytes than this hardly delays a refusal, so they are not worth opening the checkpoint twice.
QUICK_TO_HASH = 1 << 30


def vet_download(folder: Path, settings: Settings) -> None:
    _build_steps(settings, (folder / EXPORT).is_file()).vet_download(folder, settings)


def compiled(source: Source, settings: Settings) -> Path:
    """The folder of the image. The model's own entry leads there from the files' metadata, and else their contents."""
    options = {"weights": settings.weights, "target": settings.backend.name}
    options |= {"kind": "encoder"} if settings.is_encoder else {}
    options |= {"context": str(settings.context)} if settings.context else {}
    options |= {"kv": settings.kv} if settings.kv != "auto" else {}
    options |= {} if settings.with_head else {"head": "none"}
    options |= {"code": "trusted"} if settings.trusts_code else {}
    options |= {"rope": "long"} if settings.long_rope else {}
    options |= {"calibrated": settings.calibrator.label} if settings.calibrator else {}
    method = settings.calibrator and settings.calibrator.key  # Its code is in no stage's own digest.
    choices = options.copy(), method
    options |= {"adapter": str(source.adapter)} if source.adapter else {}
    options |= {"revision": source.revision} if source.revision and source.revision != "main" else {}
    manifest = cache.Manifest(source.name, options | {"machine": cache.MACHINE})
    entry = cache.entry_path(manifest, "image", (source.fingerprint, method))
    if found := cache.intact(entry):
        return entry.parent.joinpath(*found.uses)

    hashes = _hashes(source, settings)
    manifest.hashes = {digest(source.fingerprint[name]): contents for name, contents in hashes.items()}
    manifest.hashes["config"] = config_hash(source)
    image = cache.stage_path("image", (hashes, choices))

    def build(directory: Path) -> None:
        key = {name: contents for name, contents in hashes.items() if defines_parameters(name)}
        _build_steps(settings, source.is_export).build_checkpoint(source, directory, settings, builder.stage, key)

    try:
        with cache.building(source.name, source.check_unchanged) as builder:
            builder.on_exit.callback(cache.remove_unused, cache.SHARED_STAGES)
            builder.entry(entry, manifest, lambda _: builder.stage("image", (hashes, choices), build))
    except cache.CannotStoreError:
        if not cache.intact(image):  # A read-only cache serves a copy too. It only cannot remember the comparison.
            raise
    return image


def _hashes(source: Source, settings: Settings) -> dict[str, str]:
    """Of each file, read only if no entry has recorded it with the same metadata."""
    known = {stamp: contents for x in cache.manifests().values() for stamp, contents in x.hashes.items()}
    hashes = {name: known.get(digest(stamp), "") for name, stamp in source.fingerprint.items()}
    unknown = {name: stamp for name, stamp in source.fingerprint.items() if not hashes[name]}
    is_slow = sum(stamp.size for stamp in unknown.values()) > QUICK_TO_HASH
    if is_slow and config_hash(source) not in known.values():
        # This is no copy, so it may be refused, and that should not wait for the hashes.
        _build_steps(settings, source.is_export).vet_checkpoint(source, settings)
    if unknown:
        settings.progress("Hashing the checkpoint", 0, None)
    return hashes | content_hashes(unknown)


def _build_steps(settings: Settings, is_export: bool) -> ModuleType:
    """Imported only on a miss, since a checkpoint's import torch."""
    if is_export:
        return import_module("tensorlift.compiler.from_export")
    if "tensorlift.compiler.build" not in sys.modules:
        settings.progress("Importing PyTorch", 0, None)
    with collector_paused():
        return import_module(f"tensorlift.compiler.{'build_encoder' if settings.is_encoder else 'build'}")
