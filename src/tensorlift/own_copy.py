"""Compiles the 4-bit copy with which a model drafts for itself."""

import threading
from dataclasses import dataclass, field
from pathlib import Path

from tensorlift.backends.cpu import system
from tensorlift.checkpoint.source import Source, locate
from tensorlift.checkpoint.text import TextSettings
from tensorlift.compiler import cache, driver
from tensorlift.compiler.held import Held
from tensorlift.compiler.settings import Settings, silent
from tensorlift.errors import BadValueError
from tensorlift.forks import freed_in_children
from tensorlift.runtime.engine import Engine


def check_can_copy(weights: str, device: str) -> None:
    if device != "cpu":
        raise BadValueError(f"draft='self' works only on the CPU, and not with device={device!r}")
    if weights == "int4":
        raise BadValueError("draft='self' drafts in 4 bits, which gains nothing if the weights are int4 already")


@dataclass
class Copier:
    """It compiles the copy at its first use, and again after `update_weights`."""

    settings: Settings  # of the copy
    source: Source | None  # if the cache can hold what is made of it
    held: Held | None
    is_default: bool = False  # for replies that name no draft
    _copy: tuple[int, Engine] | None = None
    _lock: threading.Lock = field(default_factory=lambda: freed_in_children(threading.Lock()))

    def copy_of(self, engine: Engine) -> Engine:
        with self._lock:
            # No copy can be made of updated int8 weights. The old one is still safe, since it only drafts.
            can_follow = self.held is not None and self.held.weights == "auto"
            if self._copy is None or (can_follow and self._copy[0] != engine.weights_version):
                self._copy, version = None, engine.weights_version
                copy = self._compiled(self.source if version == 0 else None, engine)
                # The caller that watched the first one being made has returned, and no reply should wait for minutes.
                self._copy, self.settings = (version, copy), self.settings._replace(progress=silent, calibrator=None)
            return self._copy[1]

    def _compiled(self, source: Source | None, engine: Engine) -> Engine:
        held, backend = self.held, self.settings.backend
        check_can_copy(held.weights if held else "auto", "cpu" if held else "cuda")
        assert held, "only the CPU holds weights"
        published = [x.format.name for x in held.places if x.format and not x.format.is_rotated]
        if published or (held.weights != "auto" and (source is None or source.is_export)):
            raise BadValueError(
                f"draft='self' needs weights in floating point to make its copy of, and these are "
                f"{published[0] if published else held.weights}"
            )
        if source:
            return Engine(driver.compiled(source, self.settings._replace(with_head=False)), backend, verifier=engine)
        with system.temporary_folder() as folder:
            return Engine(self._from_held(held, folder), backend, verifier=engine)

    def _from_held(self, held: Held, folder: Path) -> Path:
        """A module may have changed or gone since it was loaded, so the weights that run are exported."""
        from tensorlift.compiler.from_export import build_checkpoint
        from tensorlift.compiler.saving import save

        save(held, folder / "export", TextSettings(frozenset(), has_tokenizer=False), None, None, silent)
        (image := folder / "image").mkdir()
        build_checkpoint(locate(folder / "export"), image, self.settings, cache.uncached(image), key=None)
        return image
