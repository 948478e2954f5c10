"""What a trace leaves on disk: the Program and the values of its constants. Nothing in it depends on a backend."""

import hashlib
import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

import msgspec
import numpy as np

from tensorlift.backends.cpu import system
from tensorlift.backends.files import PROGRAM, TABLES
from tensorlift.compiler.latents import absorbed
from tensorlift.specs import Program, Symbol

_CONSTANTS, _DETAILS = "constants.npz", "details.json"
_ALIGNMENT = 64


class Table(NamedTuple):
    """A constant with a token axis, as [context, width] in the file that kernels read."""

    offset: int
    dtype: Literal["float32", "float16"]
    width: int


class Traced(NamedTuple):
    program: Program
    constants: dict[Symbol, np.ndarray]
    tables: dict[Symbol, Table]
    context_note: str | None


def write_trace(
    directory: Path,
    program: Program,
    constants: Mapping[Symbol, np.ndarray],
    tables: Mapping[Symbol, Iterable[np.ndarray]],
    context_note: str | None,
) -> None:
    """Tables grow with the context, so each comes in blocks of rows. Equal ones may share one iterable."""
    program, added = absorbed(program)
    constants = {**constants, **added}
    (directory / PROGRAM).write_bytes(program.to_json().encode())
    np.savez(directory / _CONSTANTS, allow_pickle=False, **{x.name: values for x, values in constants.items()})
    with (directory / TABLES).open("wb") as file:
        written: dict[object, Table] = {}
        distinct = {id(blocks): blocks for blocks in tables.values()}
        by_identity = {key: _write_table(file, blocks, written) for key, blocks in distinct.items()}
        places = {symbol.name: by_identity[id(blocks)] for symbol, blocks in tables.items()}
        file.write(bytes(_ALIGNMENT))  # An empty file could not be mapped.
    (directory / _DETAILS).write_bytes(msgspec.json.encode((places, context_note)))


def map_trace(directory: Path) -> dict[str, np.ndarray]:
    return {name: system.map_file(directory / name) for name in (PROGRAM, _CONSTANTS, _DETAILS)}


def read_trace(mapped: Mapping[str, np.ndarray]) -> Traced:
    places, note = msgspec.json.decode(mapped[_DETAILS].tobytes(), type=tuple[dict[str, Table], str | None])
    with np.load(io.BytesIO(mapped[_CONSTANTS].tobytes())) as stored:
        constants = {Symbol(name): values for name, values in stored.items()}
    tables = {Symbol(name): table for name, table in places.items()}
    return Traced(Program.from_json(mapped[PROGRAM].tobytes()), constants, tables, note)


def _write_table(file: BinaryIO, blocks: Iterable[np.ndarray], written: dict[object, Table]) -> Table:
    """Layers may each compute the same table, which is kept once."""
    file.write(bytes(-file.tell() % _ALIGNMENT))
    offset, contents = file.tell(), hashlib.sha256()
    for rows in map(np.ascontiguousarray, blocks):
        file.write(rows.data)
        contents.update(rows.data)
    table = Table(offset, "float16" if rows.dtype == np.float16 else "float32", rows.shape[1])
    if (first := written.setdefault((contents.digest(), table.dtype), table)) is not table:
        file.truncate(file.seek(offset))
    return first
