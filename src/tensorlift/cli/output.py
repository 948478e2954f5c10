"""Progress, tables and JSON. rich is imported only when something is drawn, which a warm start rarely needs."""

import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import msgspec

from tensorlift.loading import load
from tensorlift.model import Model


class ProgressBar(AbstractContextManager["ProgressBar"]):
    """A `Progress` on stderr: a bar in a terminal, and otherwise a line per stage."""

    def __init__(self) -> None:
        self._stage: str | None = None
        self._bar: Any = None

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __call__(self, stage: str, done: int, total: int | None) -> None:
        if done == total:
            return self.close()
        if stage != self._stage:
            self.close()
            self._stage = stage
            self._open(stage, total)
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=done)

    def _open(self, stage: str, total: int | None) -> None:
        if not sys.stderr.isatty():
            return print(f"{stage}...", file=sys.stderr)
        from rich import console, progress

        columns = progress.TextColumn("{task.description}"), progress.BarColumn(), progress.TimeElapsedColumn()
        terminal = console.Console(file=sys.stderr)
        self._bar = progress.Progress(*columns, console=terminal, transient=True, redirect_stdout=False)
        self._bar.add_task(stage, total=total)
        self._bar.start()

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
        self._stage = self._bar = None


def load_showing_progress(
    name: str,
    weights: str,
    device: str,
    threads: int | None,
    context: int | None = None,
    adapter: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    long_rope: bool = False,
) -> Model:
    with ProgressBar() as progress:
        return load(
            name,
            weights,
            device,
            threads,
            context=context,
            progress=progress,
            adapter=adapter,
            revision=revision,
            trust_remote_code=trust_remote_code,
            long_rope=long_rope,
        )


def print_json(value: object) -> None:
    print(msgspec.json.encode(value, enc_hook=str).decode())


def print_table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    from rich import console, table, text

    grid = table.Table(*(table.Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*(text.Text(str(cell)) for cell in row))  # Text is not read as markup.
    console.Console(width=None if sys.stdout.isatty() else 1000).print(grid)
