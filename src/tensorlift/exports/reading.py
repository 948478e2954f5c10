"""Opens an export, which may be a stranger's. All of it is checked before any of it is compiled."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

import msgspec
import numpy as np
import tokenizers
from safetensors import SafetensorError, safe_open

from tensorlift.checkpoint.blocks import BlockSettings
from tensorlift.checkpoint.coded import Coded, Format
from tensorlift.checkpoint.encoder import EncoderSettings, Mark
from tensorlift.checkpoint.files import EXPORT, EXPORT_PROGRAM
from tensorlift.checkpoint.text import TOKENIZER_FILE, TextSettings
from tensorlift.errors import CONTROLS, BadValueError, TensorliftError, reporting
from tensorlift.exports.limits import check_limits
from tensorlift.exports.manifest import Manifest, decode_manifest, mirrored
from tensorlift.exports.tensors import FLOAT_TYPES, Expected, coded_fields, read_coded, read_floats
from tensorlift.plan.statics import widened
from tensorlift.specs import Program, Symbol, Tensor, shape_at, size_at, token_axes
from tensorlift.specs.indices import Indices
from tensorlift.specs.shapes import need
from tensorlift.specs.validation import check_indices, check_program

MOST_JSON_BYTES = 256 << 20
_MOST_MESSAGE = 500
_TRIAL_TOKENS = 1024


def shard_name(number: int) -> str:
    return f"weights-{number:05}.safetensors"


def read_manifest(folder: Path, name: str) -> Manifest:
    with _blaming(name, EXPORT):
        return decode_manifest(_contents(folder / EXPORT), name)


class Export:
    """A quantised matrix's values are checked as it is read, and all else as the export is opened."""

    def __init__(self, folder: Path, name: str) -> None:
        self.name, self._folder = name, folder
        self.manifest = manifest = read_manifest(folder, name)
        with _blaming(name, EXPORT_PROGRAM):
            self.program = program = Program.from_json(_contents(folder / EXPORT_PROGRAM))
            check_program(program)
            _check_printable(*program.locations, *map(str, program.refusals), *{x.dtype for x in program.tensors})
        self._width = size_at(program.shape(program.outputs[0])[-1], 1)
        self._vocabulary = (Indices(program).id_limit or 0) if program.is_encoder else self._width
        self.statics = [x for x in program.tensors if x.role in ("parameter", "constant")]
        with _blaming(name, EXPORT):
            self._formats = self._checked_formats()
            self.text, self.blocks = self._checked_settings()
            self.encoder = self._checked_encoder()
            _check_printable(manifest.context_note or "", manifest.checkpoint_note or "")
        self._shards = self._checked_shards()
        with _blaming(name, EXPORT_PROGRAM):
            check_limits(program)
            check_indices(program, lambda symbol: widened(self.read(symbol)))

    def format_of(self, symbol: Symbol) -> Format | None:
        return self._formats.get(symbol)

    def stored_name(self, symbol: Symbol) -> str:
        return self.manifest.same_tables.get(symbol.name, symbol.name)

    def floats(self, symbol: Symbol) -> np.ndarray:
        """Of a value that is not quantised, in its stored type."""
        return read_floats(self.stored_name(symbol), self._tensor)

    def read(self, symbol: Symbol) -> np.ndarray | Coded:
        if (form := self.format_of(symbol)) is None:
            return self.floats(symbol)
        matrix = read_coded(symbol.name, form, shape_at(self.program.shape(symbol), 0), self._tensor)
        try:
            matrix.check(symbol.name)
        except TensorliftError as error:
            raise _refusal(self.name, self._shards[f"{symbol}/codes"], error) from error
        return matrix

    def tokenizer(self) -> str:
        """As JSON, without the padding and truncation that no caller asks for."""
        with _blaming(self.name, TOKENIZER_FILE), _catching_panics():
            backend = tokenizers.Tokenizer.from_buffer(_contents(self._folder / TOKENIZER_FILE))
            # Writing a vocabulary takes memory for each id up to its last.
            ids = backend.get_vocab().values()
            need(max(ids, default=0) < self._vocabulary + len(ids), "its ids go far beyond the model's vocabulary")
            backend.no_padding()
            backend.no_truncation()
            # The library checks some settings only by using them.
            if self.encoder:
                backend.encode("", "")
            backend.decode([*backend.encode("").ids, *sorted(ids)[:_TRIAL_TOKENS]])
            return backend.to_str()

    def _tensor(self, name: str) -> np.ndarray:
        """A shard is mapped for one tensor at a time, so that what has been read leaves this process's memory."""
        with _blaming(self.name, shard := self._shards[name]), safe_open(self._folder / shard, "numpy") as file:
            return file.get_tensor(name)

    def _checked_formats(self) -> dict[Symbol, Format]:
        formats = [Format(**msgspec.structs.asdict(x)) for x in self.manifest.formats]
        _check_printable(*(x.name for x in formats))
        matrices = {x.symbol.name for x in self.statics if len(x.shape) > 1 and not token_axes(x.shape)}
        parameters = {x.symbol.name for x in self.statics if x.role == "parameter"}
        for name, number in self.manifest.coded.items():
            need(name in matrices and name in parameters, f"{name} is quantised, but is no matrix of parameters")
            need(number < len(formats), f"{name} has the format {number}, but there are {len(formats)}")
        tables = {x.symbol.name for x in self.statics if token_axes(x.shape)}
        for name, other in self.manifest.same_tables.items():
            is_stored = other in tables and other not in self.manifest.same_tables
            need(name in tables and is_stored, f"{name} is not a table, or {other} is not a stored one")
        return {Symbol(name): formats[number] for name, number in self.manifest.coded.items()}

    def _checked_settings(self) -> tuple[TextSettings, BlockSettings | None]:
        text = mirrored(self.manifest.text, TextSettings)
        blocks = mirrored(self.manifest.blocks, BlockSettings) if self.manifest.blocks else None
        tokens, last = [*text.stop_ids, *text.suppress_tokens], self._vocabulary - 1
        if blocks and blocks.dllm_think_end_token_id is not None:
            tokens.append(blocks.dllm_think_end_token_id)
        for token in tokens:
            need(token <= last, f"the token id {token} is outside the vocabulary, 0 to {last}")
        return text, blocks

    def _checked_encoder(self) -> EncoderSettings | None:
        program, stored = self.program, self.manifest.encoder
        need(program.is_encoder == bool(stored), f"it and {EXPORT_PROGRAM} disagree on whether this is an encoder")
        if stored is None:
            return None
        need(self.text.has_tokenizer and not self.blocks, "an encoder has a tokenizer, and no blocks")
        for mark in program.inputs[1:]:
            need(mark.name in get_args(Mark), f"no tokenizer gives the input {mark}")
        is_pooled = not token_axes(program.shape(program.outputs[0]))
        need(is_pooled == (stored.task != "tag"), f"the output's rows do not suit the task {stored.task}")
        labels = 0 if stored.task == "embed" else self._width
        need(len(stored.labels) == labels, f"it has {len(stored.labels)} labels, and must have {labels}")
        need(stored.default_prompt_name in (None, *stored.prompts), "it has no prompt for its default_prompt_name")
        return mirrored(stored, EncoderSettings)

    def _expected(self, tensor: Tensor) -> dict[str, Expected]:
        shape, name = shape_at(tensor.shape, 1), self.stored_name(tensor.symbol)
        if form := self.format_of(tensor.symbol):
            return {f"{name}/{field}": expected for field, expected in coded_fields(form, shape).items()}
        if token_axes(tensor.shape):
            return {name: Expected(("F32", "F16"), (self.program.context or 0, math.prod(shape)))}
        return {name: Expected(tuple(FLOAT_TYPES.values()), shape)}

    def _checked_shards(self) -> dict[str, str]:
        """The file of each tensor. Only their headers are read."""
        found: dict[str, tuple[str, str, tuple[int, ...]]] = {}
        for shard in map(shard_name, range(1, self.manifest.shards + 1)):
            with _blaming(self.name, shard), safe_open(_existing(self._folder / shard), "numpy") as file:
                for name in file.keys():  # noqa: SIM118
                    need(name not in found, f"it repeats the tensor {name}")
                    found[name] = shard, (part := file.get_slice(name)).get_dtype(), tuple(part.get_shape())
        for tensor in self.statics:
            for name, expected in self._expected(tensor).items():
                with _blaming(self.name, EXPORT_PROGRAM):
                    need(name in found, f"it needs the tensor {name}, which no shard has")
                shard, dtype, shape = found[name]
                with _blaming(self.name, shard):
                    need(expected.fits(dtype, shape), f"{name} is {dtype} {list(shape)}, but must be {expected}")
        return {name: shard for name, (shard, _, _) in found.items()}


def _existing(path: Path) -> Path:
    need(path.is_file(), "it is missing")
    return path


def _contents(path: Path) -> bytes:
    need(_existing(path).stat().st_size <= MOST_JSON_BYTES, f"it is larger than {MOST_JSON_BYTES >> 20} MiB")
    return path.read_bytes()


def _check_printable(*texts: str) -> None:
    for text in texts:
        need(not CONTROLS.search(text), f"{text[:80]!r} holds a control character")


@contextmanager
def _catching_panics() -> Iterator[None]:
    """The tokenizers library raises plain Exceptions, and Rust's panics, whose class cannot be imported."""
    try:
        yield
    except BaseException as error:
        if type(error) is not Exception and type(error).__name__ != "PanicException":
            raise
        raise BadValueError(str(error)) from error


@contextmanager
def _blaming(export: str, file: str) -> Iterator[None]:
    try:
        with reporting("it is truncated or damaged", SafetensorError, kind=BadValueError):
            yield
    except (ValueError, OSError, RecursionError) as error:
        raise _refusal(export, file, error) from error


def _refusal(export: str, file: str, cause: Exception) -> TensorliftError:
    """The cause may quote the file, and so is made safe to print."""
    problem = CONTROLS.sub("?", str(cause)[:_MOST_MESSAGE])
    return TensorliftError(f"The export {export} cannot be opened. In {file}: {problem}")
