"""The rows of a data file, each with its place. Nothing is given a type by guessing: "007" stays text."""

import csv
import glob
import io
import json
import os
import re
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import datasets

from tensorlift.errors import BadValueError
from tensorlift.training.folder import RUN
from tensorlift.training.settings import FIELDS

RUNNING_TEXT = ".txt"  # The one row of such a file is all its text.
_MOST_NAMED = 8
_JSON_ROW = re.compile(r'[\s\[]*\{\s*"\w+"\s*:')

PlacedRows = Iterator[tuple[str, Any]]


def data_files(path: Path, note: Callable[[str], None]) -> list[Path]:
    """A folder's are in the order of their names, without those that are hidden or in a run's output folder."""
    if not path.is_dir():
        return [path]
    files: list[Path] = []
    for folder, folders, names in os.walk(path, onerror=_unreadable):
        folders[:] = [x for x in folders if not x.startswith(".") and not Path(folder, x, RUN).exists()]
        links = [x for x in folders if Path(folder, x).is_symlink()]  # not followed, and so reported
        files += [Path(folder, name) for name in names + links if not name.startswith(".")]
    files.sort(key=Path.as_posix)
    read = [x for x in files if x.suffix.lower() in SUFFIXES]
    if not read:
        raise BadValueError(f"{path} holds no file that ends in one of {', '.join(SUFFIXES)}")
    note(f"Reading {_named(read, path)}")
    if others := [x for x in files if x.suffix.lower() not in SUFFIXES]:
        note(f"Passing over {_named(others, path)}: data ends in one of {', '.join(SUFFIXES)}")
    return read


def _unreadable(error: OSError) -> None:
    raise BadValueError(f"cannot read {error.filename}: {error.strerror}") from error


def _named(files: list[Path], folder: Path) -> str:
    more = f" and {len(files) - _MOST_NAMED} more" if len(files) > _MOST_NAMED else ""
    return ", ".join(x.relative_to(folder).as_posix() for x in files[:_MOST_NAMED]) + more


def read_rows(path: Path, columns: Collection[str]) -> PlacedRows:
    """Pairs such as ("line 3", the row). A table's header must name one of `columns`, which are in lower case."""
    if not path.is_file():
        raise BadValueError(f"{path} is neither a file nor a folder")
    if (suffix := path.suffix.lower()) not in SUFFIXES:
        raise BadValueError(f"{path} must end in one of {', '.join(SUFFIXES)}")
    if not path.stat().st_size:
        return iter(())
    return _csv(path, columns) if suffix in _TABLES else _READERS[suffix](path)


def _contents(path: Path, newline: str | None = None) -> str:
    try:
        with path.open(encoding="utf-8-sig", newline=newline) as file:
            return file.read()
    except UnicodeError as error:
        raise BadValueError(f"{path} is not UTF-8 text. Save it as UTF-8") from error


def _text(path: Path) -> PlacedRows:
    text = _contents(path)
    if "\0" in text:
        raise BadValueError(f"{path} holds a NUL character, as UTF-16 and binary files do. Save it as UTF-8 text")
    if _JSON_ROW.match(text):
        raise BadValueError(f"{path} holds rows of JSON, which would be learnt as they are spelt. Rename it to .json")
    if text.strip():
        yield "line 1", text.rstrip()  # Editors differ on how a file ends.


def _decoded(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        place = f"{path}, line {first_line + error.lineno - 1}"
        raise BadValueError(f"{place}: not JSON: {error.msg} at column {error.colno}") from error
    except (RecursionError, ValueError) as error:
        raise BadValueError(
            f"{path}, line {first_line}: nested too deeply, or with a number that is too long"
        ) from error


def _json(path: Path) -> PlacedRows:
    """A list of rows, or JSON Lines. People give either name to either kind."""
    text = _contents(path).removesuffix("\n")
    first = text.lstrip().partition("\n")[0].rstrip()
    if first.startswith("["):
        return _json_list(text, path)
    if first and not first.endswith("}"):
        return iter([("line 1", _decoded(text, path, 1))])
    # Decoded one by one, since Arrow's reader would name no line and would turn text into dates.
    return ((f"line {n}", _decoded(line, path, n)) for n, line in enumerate(text.split("\n"), 1) if line.strip())


def _json_list(text: str, path: Path) -> PlacedRows:
    position, line, decoder = text.index("[") + 1, 1, json.JSONDecoder()
    counted = 0
    for row in _decoded(text, path, 1):
        while text[position] in ", \t\r\n":
            position += 1
        line, counted = line + text.count("\n", counted, position), position
        yield f"line {line}", row
        position = decoder.raw_decode(text, position)[1]


def _csv(path: Path, columns: Collection[str]) -> PlacedRows:
    lines = io.StringIO(_contents(path, newline=""), newline="").readlines()
    header = next(iter(lines), "").rstrip("\r\n")
    csv.field_size_limit(max(csv.field_size_limit(), path.stat().st_size))
    for separator in "\t,;" if path.suffix.lower() == ".tsv" else ",;\t":
        names = [name.strip().lower() for name in next(csv.reader([header], delimiter=separator), [])]
        if set(names) & set(columns):
            break
    else:
        raise BadValueError(
            f"{path}, line 1: the header must name the columns messages, prompt and completion, or text, and is "
            f"{header!r:.80}. Name others as in --columns prompt=question,completion=answer"
        )
    if repeated := [name for name in names if name in (*columns, *FIELDS) and names.count(name) > 1]:
        raise BadValueError(f"{path}, line 1: there are two columns named {repeated[0]}")
    # Spaces are part of a text, unless the header shows that they pad the separators.
    records = csv.reader(lines, delimiter=separator, skipinitialspace=f"{separator} " in header, strict=True)
    line = 1
    try:
        for cells in records:
            if len(cells) > len(names):
                raise BadValueError(f"{path}, line {line}: the row has {len(cells)} cells, and the header {len(names)}")
            if line > 1 and any(map(str.strip, cells)):
                row = {name: x.replace("\r\n", "\n") for name, x in zip(names, cells, strict=False) if x}
                yield f"line {line}", row
            line = records.line_num + 1
    except csv.Error as error:
        raise BadValueError(
            f"{path}, line {line}: a cell that starts with a quote must end with one, and double those inside it"
        ) from error


def _parquet(path: Path) -> PlacedRows:
    datasets.disable_progress_bars()
    datasets.logging.set_verbosity(datasets.logging.CRITICAL)
    pattern = glob.escape(str(path.absolute()))
    with tempfile.TemporaryDirectory(prefix="tensorlift-") as cache:
        try:
            rows = datasets.Dataset.from_parquet(pattern, cache_dir=cache, keep_in_memory=True).to_list()
        except Exception as error:  # The library passes on those of Arrow.
            raise BadValueError(f"cannot read {path}: {' '.join(str(error.__cause__ or error).split())}") from error
    return ((f"row {n}", _without_nulls(row)) for n, row in enumerate(rows, 1))


def _without_nulls(value: object) -> object:
    """Parquet gives each object the keys of all the others, such as another tool's arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(x) for key, x in value.items() if x is not None or key == "content"}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


_READERS = {".jsonl": _json, ".ndjson": _json, ".json": _json, ".parquet": _parquet, RUNNING_TEXT: _text}
_TABLES = (".csv", ".tsv")
SUFFIXES = (*_READERS, *_TABLES)
