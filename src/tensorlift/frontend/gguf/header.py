"""A GGUF file's metadata and its table of tensors. Every count and size is checked before it is used."""

import math
import os
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from tensorlift.checkpoint.files import GGUF_MAGIC, gguf_parts
from tensorlift.errors import TensorliftError, reporting
from tensorlift.frontend.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
MOST_ENTRIES = 1 << 16  # keys, and tensors
MOST_ITEMS = 1 << 22  # of an array, such as the merges
MOST_HEADER_BYTES = 1 << 27
MOST_AXES = 4

_VERSIONS = (2, 3)
_NUMBERS = dict(
    UINT8="B", INT8="b", UINT16="H", INT16="h", UINT32="I", INT32="i", UINT64="Q", INT64="q",
    FLOAT32="f", FLOAT64="d", BOOL="?",
)  # fmt: skip
_STRUCT_CODES = {GGUFValueType[name].value: code for name, code in _NUMBERS.items()}
_TYPE_NAMES = {x.value: x.name for x in GGMLQuantizationType}


class GgufTensor(NamedTuple):
    path: Path
    name: str
    shape: tuple[int, ...]  # as PyTorch orders it
    type: str  # such as F16 or Q4_K
    offset: int

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> int:
        columns, size = GGML_QUANT_SIZES[GGMLQuantizationType[self.type]]
        return self.shape[-1] // columns * size

    def part(self, name: str, rows: range) -> "GgufTensor":
        offset = self.offset + rows.start * self.row_bytes
        return self._replace(name=name, shape=(len(rows), self.shape[-1]), offset=offset)

    def read(self, rows: range) -> np.ndarray:
        """Bytes [rows, row_bytes]. The pages of a mapped file would stay, and count as resident memory."""
        with reporting(f"Cannot read {self.name} in {self.path}", OSError, ValueError):
            start = self.offset + rows.start * self.row_bytes
            data = np.fromfile(self.path, np.uint8, count=len(rows) * self.row_bytes, offset=start)
            return data.reshape(len(rows), self.row_bytes)


class Header(NamedTuple):
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]

    @property
    def architecture(self) -> str:
        return self.metadata["general.architecture"]


def read_header(path: Path) -> Header:
    """Of a whole model: a split one has its metadata in its first part, and its tensors in them all."""
    first, *others = parts = [_read_part(path.with_name(name)) for name in gguf_parts(path.name)]
    if not isinstance(first.metadata.get("general.architecture"), str):
        raise TensorliftError(f"{path} has no general.architecture.")
    if (kind := first.metadata.get("general.type", "model")) != "model":
        raise TensorliftError(f"{path} is of the type {kind!r:.50}, and is not a model.")
    for number, part in enumerate(parts):
        place = part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1
        if place != (number, len(parts)):
            raise TensorliftError(
                f"{part.path} has split.no {place[0]!r:.20} and split.count {place[1]!r:.20}, which its name does not "
                "match. The parts of a model must keep their names, as in model-00001-of-00003.gguf."
            )
    tensors = dict(first.tensors)
    for part in others:
        if repeated := sorted(tensors.keys() & part.tensors.keys()):
            raise TensorliftError(f"{part.path} has the tensor {repeated[0]}, which an earlier part has too.")
        tensors |= part.tensors
    return first._replace(tensors=tensors)


def _read_part(path: Path) -> Header:
    with reporting(f"Cannot read {path}", OSError), path.open("rb") as file:
        return _Parser(path, file).header()


class _Parser:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self._size, self._position = os.fstat(file.fileno()).st_size, 0

    def header(self) -> Header:
        self._check_version()
        tensor_count, key_count = self._count("tensors", MOST_ENTRIES), self._count("keys", MOST_ENTRIES)
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            if (key := self._string()) in metadata:
                raise self._damaged(f"it has the key {key:.100} twice")
            metadata[key] = self._value(key, self._number("I"))
        listed = [self._tensor() for _ in range(tensor_count)]
        return Header(self._path, metadata, self._placed(listed, metadata))

    def _check_version(self) -> None:
        if not GGUF_MAGIC.startswith(self._file.read(len(GGUF_MAGIC))):
            raise TensorliftError(f"{self._path} is not a GGUF file: it does not begin with the letters GGUF.")
        self._position = len(GGUF_MAGIC)
        version = self._bytes(4)
        if int.from_bytes(version, "big") in _VERSIONS:
            raise TensorliftError(f"{self._path} is big-endian. Convert it with gguf-convert-endian.")
        if (number := int.from_bytes(version, "little")) not in _VERSIONS:
            raise TensorliftError(f"{self._path} is of GGUF version {number}, and tensorlift reads versions 2 and 3.")

    def _value(self, key: str, kind: int) -> Any:
        if kind in _STRUCT_CODES:
            return self._number(_STRUCT_CODES[kind])
        if kind == GGUFValueType.STRING:
            return self._string()
        if kind == GGUFValueType.ARRAY:
            kind, count = self._number("I"), self._count(f"items in {key:.100}", MOST_ITEMS)
            if kind in _STRUCT_CODES:
                return list(self._numbers(f"{count}{_STRUCT_CODES[kind]}"))
            if kind == GGUFValueType.STRING:
                return [self._string() for _ in range(count)]
        raise self._damaged(f"its key {key:.100} has values of the type {kind}")

    def _tensor(self) -> GgufTensor:
        name, axes = self._string(), self._number("I")
        if not 1 <= axes <= MOST_AXES:
            raise self._damaged(f"its tensor {name:.100} has {axes:,} axes, and 1 to {MOST_AXES} are allowed")
        shape = self._numbers(f"{axes}Q")[::-1]
        number, offset = self._numbers("IQ")
        kind = _TYPE_NAMES.get(number, f"number {number}")
        if kind not in BLOCK_TYPES and kind not in FLOAT_TYPES:
            raise TensorliftError(
                f"{self._path} stores {name:.100} in the type {kind}, which tensorlift cannot read. "
                f"It reads {', '.join([*FLOAT_TYPES, *BLOCK_TYPES])}."
            )
        if 0 in shape or (kind in BLOCK_TYPES and shape[-1] % BLOCK_TYPES[kind].format.group):
            raise self._damaged(f"its tensor {name:.100} has the shape {list(shape)}, which {kind} cannot have")
        return GgufTensor(self._path, name, shape, kind, offset)

    def _placed(self, listed: list[GgufTensor], metadata: dict[str, Any]) -> dict[str, GgufTensor]:
        """With offsets from the start of the file, and not from that of its data."""
        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise self._damaged(f"its general.alignment is {alignment!r:.50}, which is no power of two")
        start = end = self._position + -self._position % alignment
        tensors: dict[str, GgufTensor] = {}
        for tensor in sorted(listed, key=lambda x: x.offset):
            if tensor.name in tensors:
                raise self._damaged(f"it has the tensor {tensor.name:.100} twice")
            if start + tensor.offset < end or tensor.offset % alignment:
                raise self._damaged(f"its tensor {tensor.name:.100} overlaps another, or is not aligned")
            end = start + tensor.offset + tensor.rows * tensor.row_bytes
            if end > self._size:
                raise self._damaged(f"it has {self._size:,} bytes, and its tensor {tensor.name:.100} ends at {end:,}")
            tensors[tensor.name] = tensor._replace(offset=start + tensor.offset)
        return tensors

    def _count(self, what: str, most: int) -> int:
        if (count := self._number("Q")) > most:
            raise self._damaged(f"it claims {count:,} {what}, and the limit is {most:,}")
        return count

    def _string(self) -> str:
        try:
            return self._bytes(int.from_bytes(self._bytes(8), "little")).decode()
        except UnicodeDecodeError:
            raise self._damaged(f"the text before byte {self._position:,} is not UTF-8") from None

    def _number(self, code: str) -> Any:
        return self._numbers(code)[0]

    def _numbers(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self._bytes(struct.calcsize(f"<{codes}")))

    def _bytes(self, count: int) -> bytes:
        self._position += count
        if self._position > self._size:
            raise self._damaged(f"it has {self._size:,} bytes, and its header goes on to byte {self._position:,}")
        if self._position > MOST_HEADER_BYTES:
            raise self._damaged(f"its header is longer than the limit of {MOST_HEADER_BYTES:,} bytes")
        return self._file.read(count)

    def _damaged(self, cause: str) -> TensorliftError:
        return TensorliftError(f"{self._path} is truncated or damaged: {cause}. Download or copy it again.")
