"""From a loaded model to an export. Weights are read back from what the kernels read, so it needs no checkpoint."""

from collections.abc import Iterator, Mapping
from functools import partial
from importlib.metadata import version
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np
import safetensors.numpy
from msgspec.structs import replace

from tensorlift.backends.protocol import Progress
from tensorlift.checkpoint.blocks import BlockSettings
from tensorlift.checkpoint.coded import Coded, concatenated
from tensorlift.checkpoint.encoder import EncoderSettings
from tensorlift.checkpoint.files import EXPORT, EXPORT_PROGRAM
from tensorlift.checkpoint.text import TOKENIZER_FILE, TextSettings
from tensorlift.compiler.held import Held
from tensorlift.compiler.holdings import Holdings
from tensorlift.compiler.traced import Table, read_trace
from tensorlift.errors import TensorliftError, reporting
from tensorlift.exports.manifest import (
    ENCODER_FORMAT,
    LANGUAGE_MODEL_FORMAT,
    Manifest,
    StoredBlocks,
    StoredEncoder,
    StoredFormat,
    StoredText,
    mirrored,
)
from tensorlift.exports.reading import Export
from tensorlift.exports.writing import PACKAGES, REQUIREMENTS, Shards, appearing, free_folder
from tensorlift.plan.statics import Stored
from tensorlift.plan.steps import Matrix
from tensorlift.specs import Program, Symbol, shape_at, token_axes
from tensorlift.specs.operands import MATRIX_FIELDS, loose_statics, matrix_of, runs_on_tokens
from tensorlift.weights.unpacking import unpacked

# The name in the export of a matrix in a stack, by the stack's number and the matrix's own symbol.
Names = dict[tuple[int, Symbol], Symbol]


def save(
    held: Held,
    folder: object,
    text: TextSettings,
    tokenizer: str | None,
    blocks: BlockSettings | None,
    progress: Progress,
    encoder: EncoderSettings | None = None,
) -> None:
    """`tokenizer` is its JSON."""
    path, traced = free_folder(folder), read_trace(held.trace)
    matrices, loose = held.values()
    holdings = msgspec.msgpack.decode(held.holdings.data, type=Holdings)
    program, names = _folded(traced.program, holdings.readers)
    with reporting("the model's settings cannot be exported", msgspec.ValidationError, TypeError):
        stored_text = mirrored(_within(text, held.image.vocabulary), StoredText)
        stored_encoder = mirrored(encoder, StoredEncoder) if encoder else None
    with appearing(path, last=EXPORT) as directory:
        shards = Shards(directory)
        for number, (stack, place) in enumerate(zip(holdings.stacks, held.places, strict=True)):
            progress("Writing the export", number, len(held.places) + 1)
            for symbol, value in _by_symbol(traced.program, stack, unpacked(matrices, place, len(stack), held.target)):
                shards.add(names[number, symbol].name, value)
        for name, values in sorted(safetensors.numpy.load(loose.tobytes()).items()):
            shards.add(name, values)
        same_tables = _add_tables(shards, program, traced.tables, held.tables)
        shards.flush()
        manifest = Manifest(
            format=ENCODER_FORMAT if encoder else LANGUAGE_MODEL_FORMAT,
            written_by=version("tensorlift"),
            weights=held.weights,  # type: ignore[arg-type]
            long_rope=held.long_rope,
            shards=shards.count,
            formats=tuple(mirrored(form._asdict(), StoredFormat) for form in shards.formats),
            coded=shards.coded,
            same_tables=same_tables,
            text=stored_text,
            blocks=mirrored(blocks, StoredBlocks) if blocks else None,
            context_note=held.image.context_note,
            checkpoint_note=held.image.checkpoint_note,
            encoder=stored_encoder,
        )
        _write_documents(directory, manifest, program, tokenizer)
        with reporting("this model cannot be exported, since the result would be refused", TensorliftError):
            Export(directory, str(path))
    progress("Writing the export", 1, 1)


def _within(text: TextSettings, vocabulary: int) -> TextSettings:
    """A config may name ids that the model can never choose."""
    return replace(text, stop_ids=frozenset(int(x) for x in text.stop_ids if 0 <= x < vocabulary))


def _write_documents(directory: Path, manifest: Manifest, program: Program, tokenizer: str | None) -> None:
    (directory / EXPORT).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
    (directory / EXPORT_PROGRAM).write_bytes(program.to_json().encode())
    (directory / REQUIREMENTS).write_bytes(PACKAGES.encode())
    if tokenizer is not None:
        (directory / TOKENIZER_FILE).write_bytes(tokenizer.encode())


def _folded(program: Program, readers: Mapping[int, int]) -> tuple[Program, Names]:
    """Without the specs that are computed while loading, whose results are stored instead.

    Two stacks may have rounded one matrix differently, so it gets a name for each.
    """
    learned = {x.symbol for x in program.tensors if x.role == "parameter"}
    for spec in program.specs:
        learned.update(spec.outputs if learned.intersection(spec.inputs) else ())
    tensors = {x: replace(program[x], role="parameter" if x in learned else "constant") for x in loose_statics(program)}
    names: Names = {}
    specs, locations = [], []
    for position, (spec, location) in enumerate(zip(program.specs, program.locations, strict=True)):
        if not runs_on_tokens(program, spec):
            continue
        if matrix := matrix_of(spec):
            stack = readers[position]
            name = names.setdefault((stack, matrix), Symbol(f"{matrix}#{stack}") if matrix in tensors else matrix)
            tensors[name] = replace(program[matrix], symbol=name, role="parameter")
            spec = replace(spec, **{MATRIX_FIELDS[type(spec)]: name})
        specs.append(spec)
        locations.append(location)
    used = chain(program.inputs, *(spec.inputs + spec.outputs for spec in specs), program.outputs)
    tensors |= {x: program[x] for x in used if x not in tensors}
    return replace(program, tensors=tuple(tensors.values()), specs=tuple(specs), locations=tuple(locations)), names


def _by_symbol(program: Program, stack: tuple[Matrix, ...], cubes: list[Stored]) -> Iterator[tuple[Symbol, Stored]]:
    """Undoes the fusion of matrices. A row that nothing reads was never packed, and repeats the stack's first."""
    coded = [cube for cube in cubes if isinstance(cube, Coded)]
    floats = [cube for cube in cubes if isinstance(cube, np.ndarray)]
    whole: Stored = concatenated(coded) if coded else np.concatenate(floats, -2)
    places: dict[Symbol, np.ndarray] = {}
    start = 0
    for symbol, chosen in chain.from_iterable(stack):
        count = shape_at(program.shape(symbol), 0)[-2]
        rows = range(count) if chosen is None else chosen
        places.setdefault(symbol, np.zeros(count, int))[list(rows)] = range(start, start + len(rows))
        start += len(rows)
    for symbol, place in places.items():
        taken = partial(_rows_at, place, shape_at(program.shape(symbol), 0))
        yield symbol, whole.rearranged(taken) if isinstance(whole, Coded) else taken(whole)


def _rows_at(places: np.ndarray, shape: tuple[int, ...], cube: np.ndarray) -> np.ndarray:
    """With the leading axes of the shape, since a plain matrix is packed as a cube of one expert."""
    return cube.take(places, -2).reshape(*shape[:-1], -1)


def _add_tables(shards: Shards, program: Program, tables: Mapping[Symbol, Table], stored: np.ndarray) -> dict[str, str]:
    """Gives the name under which each repeated one is stored."""
    firsts: dict[Table, str] = {}
    same = {}
    for symbol in (x.symbol for x in program.tensors if x.role == "constant" and token_axes(x.shape)):
        if (table := tables[symbol]) in firsts:
            same[symbol.name] = firsts[table]
        else:
            firsts[table] = symbol.name
            shards.add(symbol.name, np.ndarray((program.context or 0, table.width), table.dtype, stored, table.offset))
    return same
