"""`tensorlift batch`."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from tensorlift.cli import options
from tensorlift.cli.asking import Asker, Asking
from tensorlift.cli.batch.lines import Line, Lines
from tensorlift.cli.batch.rows import Row, error_row, heading, reply_row, request_of
from tensorlift.cli.output import ProgressBar
from tensorlift.decoding.batch import SLOTS, as_finished, batch_scheduler
from tensorlift.decoding.decoder import Decoder
from tensorlift.decoding.options import Options
from tensorlift.errors import TensorliftError
from tensorlift.model import Model


@options.grouped()
def batch(
    model: options.ModelName,
    file: Annotated[Path, typer.Argument(metavar="IN", help="JSON Lines, each with a prompt or messages.")],
    out: Annotated[Path, typer.Option(help="Gets a row for each line. The same command goes on after a kill.")],
    slots: Annotated[int, typer.Option(min=1, max=256, help="Replies computed at once.")] = SLOTS,
    *,
    asking: Asking,
    loading: options.Loading,
) -> None:
    """Reply to each line of a file, in shared passes."""
    # Imported here, so that the other commands run on a Python that was built without SQLite.
    from tensorlift.cli.batch.results import Results, check_own

    asked = asking.options()
    with closing(Lines(file)) as lines:
        check_own(out)
        asker = Asker.load(model, loading, asking, asked)
        with Results(out, _identity(lines, asker, loading)) as results, ProgressBar(is_long=True) as progress:
            if results.count:
                print(f"{results.count} of {lines.count} lines were done before.", file=sys.stderr)

            def keep(line: Line, row: Row) -> None:
                results.add(line.place, row)
                progress("Replying", results.count, lines.count)

            progress("Replying", results.count, lines.count)
            _answer(asker, (line for line in lines if not results.has(line.place)), slots, keep)
            errors = results.finish()
    print(f"{out} has {lines.count} rows, {errors} of them errors.", file=sys.stderr)


def _answer(asker: Asker, lines: Iterable[Line], slots: int, keep: Callable[[Line, Row], None]) -> None:
    """Keeps each line's row as soon as it is known, and so out of order."""

    def decoders() -> Iterator[tuple[tuple[Line, Row], Decoder]]:
        for line in lines:
            start: Row = {"line": line.number}
            try:
                fields = line.fields()
                start |= heading(fields)
                yield (line, start), request_of(fields, asker).decoder()
            except TensorliftError as error:
                keep(line, start | error_row(error))

    draft = asker.model.drafting_engine(Options(draft=asker.options.get("draft")))
    scheduler = batch_scheduler(asker.model.engine, asker.model.modes.pacers, slots, draft)
    for (line, start), result in as_finished(scheduler, decoders()):
        if isinstance(result, TensorliftError | MemoryError):
            keep(line, start | error_row(result))
        elif isinstance(result, Exception):
            raise result  # It is not this line's fault, so another run may do better.
        else:
            keep(line, start | reply_row(result))


def _identity(lines: Lines, asker: Asker, loading: options.Loading) -> dict[str, object]:
    """All that decides the rows. Files count by their contents, wherever they lie."""
    flags = asker.options | loading._asdict() | {"system": asker.system, "raw": asker.is_raw}
    for name in "threads", "adapter", "revision", "trust_remote_code":
        del flags[name]
    if isinstance(flags.get("draft"), Model):
        flags["draft"] = _files(asker.options["draft"])
    flags["calibrate"] = loading.calibrate or None  # Jobs that began before this flag existed must still resume.
    flags["kv"] = None if loading.kv == "auto" else loading.kv  # Likewise.
    named = {f"--{name.replace('_', '-')}": value for name, value in flags.items() if value is not None}
    return {"the input": lines.digest, "the model": _files(asker.model)} | named


def _files(model: Model) -> list[tuple[str, str]]:
    assert model.origin
    return sorted(model.origin.hashes().items())
