"""`tensorlift embed`."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, BinaryIO, TextIO

import typer
from numpy.lib.format import write_array_header_1_0

from tensorlift.cli import options
from tensorlift.cli.output import ProgressBar, load_encoder_showing_progress, print_json
from tensorlift.cli.prompts import MAX_PROMPT_BYTES, STDIN
from tensorlift.errors import BadInputError, BadValueError, TruncationWarning, reporting


@options.grouped(without=options.NOT_FOR_ENCODERS)
def embed(
    model: options.ModelName,
    file: Annotated[str, typer.Argument(metavar="FILE", help="UTF-8, with one text on each line. '-' is stdin.")],
    out: Annotated[Path, typer.Option(help="A new .npy file, which gets a float32 row for each line.")],
    prompt_name: Annotated[str | None, typer.Option(help="One of the model's prompts, such as query.")] = None,
    prompt: Annotated[str | None, typer.Option(help="Text to put before each line, such as 'passage: '.")] = None,
    json: options.Json = False,
    *,
    loading: options.Loading,
) -> None:
    """Embed each line of a file."""
    name, blank = "stdin" if file == STDIN else file, 0

    def counted(text: str) -> str:
        nonlocal blank
        blank += not text.strip()
        return text

    with _opened(file) as source, _appearing(out) as target:
        total = _checked_count(source, name)
        encoder = load_encoder_showing_progress(model, loading)
        parts = encoder.stream("embed", map(counted, _lines(source, name)), prompt_name=prompt_name, prompt=prompt)
        rows = tokens = cut = 0
        _write_header(target, rows, encoder.size)
        with ProgressBar(is_long=True) as progress, _by_line(name):
            progress("Embedding", rows, total)
            for part in parts:
                with reporting(f"Cannot write {out}", OSError):
                    target.write(part.values.data)
                rows, tokens, cut = rows + len(part.lengths), tokens + int(part.lengths.sum()), cut + part.cut
                progress("Embedding", rows, total)
        _write_header(target, rows, encoder.size)
    if blank:
        print(f"warning: {blank:,} of {rows:,} lines had no text. Each has a row all the same.", file=sys.stderr)
    if cut:
        print(f"warning: {TruncationWarning(cut, rows, encoder.context)}", file=sys.stderr)
    if json:
        return print_json({"out": out, "texts": rows, "size": encoder.size, "tokens": tokens, "cut": cut})
    print(f"Saved {rows:,} embeddings of size {encoder.size} in {out}")


def _opened(file: str) -> TextIO:
    """Bytes that are not UTF-8 are let through, so that the error can name their line."""
    if file == STDIN and sys.stdin is None:
        raise BadValueError("stdin is closed")
    with reporting(f"Cannot read {file}", OSError):
        given = sys.stdin.fileno() if file == STDIN else file
        return open(given, encoding="utf-8-sig", errors="surrogateescape", closefd=file != STDIN)


def _checked_count(source: TextIO, name: str) -> int | None:
    """A bad line is found before an hour is spent on those above it, unless the input can be read only once."""
    if not source.seekable():
        return None
    start, count = source.tell(), sum(1 for _ in _lines(source, name))
    source.seek(start)
    return count


def _lines(source: TextIO, name: str) -> Iterator[str]:
    """A blank one is an empty text, so that rows and lines have the same numbers."""
    for number, line in enumerate(iter(partial(source.readline, MAX_PROMPT_BYTES + 1), ""), 1):
        if len(text := line.removesuffix("\n")) > MAX_PROMPT_BYTES:
            raise BadValueError(f"line {number} of {name} has more than {MAX_PROMPT_BYTES:,} characters")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadValueError(f"line {number} of {name} is not UTF-8. Save the file as UTF-8") from None
        if "\0" in text:
            raise BadValueError(f"line {number} of {name} is not UTF-8 text: it holds a zero byte, as UTF-16 does")
        # Files that were joined have a byte-order mark on later lines too.
        yield text.removeprefix("\ufeff")


@contextmanager
def _by_line(name: str) -> Iterator[None]:
    try:
        yield
    except BadInputError as error:
        raise BadValueError(f"line {error.place + 1} of {name} {error.problem}") from error


@contextmanager
def _appearing(path: Path) -> Iterator[BinaryIO]:
    """A file that appears whole or not at all, and never in another's place."""

    def check_free() -> None:
        if os.path.lexists(path):
            raise BadValueError(f"{path} exists, and embed never overwrites a file. Remove it, or choose another --out")

    check_free()
    unfinished = path.with_name(f".tensorlift-{os.urandom(8).hex()}.partial")
    with reporting(f"Cannot write {path}", OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = unfinished.open("xb")
    # Left to its default, this signal would end the process with the file still there.
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        check_free()
        unfinished.rename(path)
    finally:
        unfinished.unlink(missing_ok=True)
        signal.signal(signal.SIGTERM, handler)


def _write_header(file: BinaryIO, rows: int, size: int) -> None:
    """NumPy pads it so that it has the same length for any number of rows."""
    file.seek(0)
    write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (rows, size)})
