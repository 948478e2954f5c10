"""Progress, tables and JSON. rich is imported only when something is drawn, which a warm start rarely needs."""

import math
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager
from datetime import timedelta
from time import monotonic
from typing import Any

import msgspec

from tensorlift.cli.options import NOT_FOR_ENCODERS, Loading
from tensorlift.encoding.encoder import Encoder
from tensorlift.errors import BadValueError
from tensorlift.loading import is_encoder, load, load_encoder
from tensorlift.model import Model

_SECONDS_BETWEEN_LINES = 10


class ProgressBar(AbstractContextManager["ProgressBar"]):
    """A `Progress` on stderr: a bar in a terminal, and otherwise a line per stage."""

    def __init__(self, is_long: bool = False) -> None:
        """A job that `is_long` also shows its count. Any stage with a total shows the time left."""
        self._is_long = is_long
        self._stage: str | None = None
        self._bar: Any = None

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __call__(self, stage: str, done: int, total: int | None) -> None:
        if done == total:
            return self.close()
        if stage != self._stage:
            self.close()
            self._stage, self._first = stage, done
            self._opened_at = self._printed_at = monotonic()
            self._open(stage, done, total)
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=done)
        elif total and done > self._first and (now := monotonic()) - self._printed_at > _SECONDS_BETWEEN_LINES:
            self._printed_at = now
            left = timedelta(seconds=round((now - self._opened_at) * (total - done) / (done - self._first)))
            count = f"{done} of {total}" if self._is_long else f"{done / total:.0%}"
            print(f"{stage}: {count}, about {left} left", file=sys.stderr)

    def _open(self, stage: str, done: int, total: int | None) -> None:
        if not sys.stderr.isatty():
            return print(f"{stage}...", file=sys.stderr)
        from rich import console, progress

        columns = [progress.TextColumn("{task.description}"), progress.BarColumn(), progress.TimeElapsedColumn()]
        if self._is_long:
            columns.append(progress.MofNCompleteColumn())
        if total:
            columns.append(progress.TimeRemainingColumn())
        terminal = console.Console(file=sys.stderr)
        self._bar = progress.Progress(
            *columns, console=terminal, transient=True, redirect_stdout=False, speed_estimate_period=math.inf
        )
        self._bar.add_task(stage, completed=done, total=total)
        self._bar.start()

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        self._stage = self._bar = None


def load_showing_progress(name: str, *loading: Any, draft: str | None = None) -> Model:
    with ProgressBar() as progress:
        return load(name, progress=progress, draft=draft, **Loading(*loading)._asdict())


def load_encoder_showing_progress(name: str, loading: Loading) -> Encoder:
    flags = loading._asdict()
    for flag in NOT_FOR_ENCODERS:
        if flags.pop(flag) != Loading._field_defaults[flag]:
            raise BadValueError(f"--{flag.replace('_', '-')} is for language models, and {name} is an encoder")
    with ProgressBar() as progress:
        return load_encoder(name, progress=progress, **flags)


def load_either(name: str, loading: Loading) -> Model | Encoder:
    """Whichever its files say that it is."""
    if is_encoder(name, revision=loading.revision):
        return load_encoder_showing_progress(name, loading)
    return load_showing_progress(name, *loading)


def load_with_draft(name: str, loading: Loading, draft: str | None) -> tuple[Model, Model | str | None]:
    """The model, and the `draft` option for the flag `--draft`."""
    if draft is None or draft == "self":
        return load_showing_progress(name, *loading, draft=draft), draft
    own = Loading(loading.weights, loading.device, loading.threads, trust_remote_code=loading.trust_remote_code)
    own = own._replace(kv=loading.kv)
    return load_showing_progress(name, *loading), load_showing_progress(draft, *own)


def print_json(value: object) -> None:
    print(msgspec.json.encode(value, enc_hook=str).decode())


def print_table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    from rich import console, table, text

    grid = table.Table(*(table.Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*(text.Text(str(cell)) for cell in row))  # Text is not read as markup.
    console.Console(width=None if sys.stdout.isatty() else 1000).print(grid)
