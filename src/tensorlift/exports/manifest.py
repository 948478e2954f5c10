"""An export's tensorlift.json. These classes are the format, so they stand apart from the ones that they mirror."""

from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from tensorlift.errors import TensorliftError

# An export takes the first format that can hold it, so that earlier releases read all that they can run.
LANGUAGE_MODEL_FORMAT, ENCODER_FORMAT = 1, 2
FORMAT = ENCODER_FORMAT

_Id = Annotated[int, Meta(ge=0)]
_Width = Annotated[int, Meta(ge=0, le=1 << 24)]
_Sampling = Literal[
    "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"
]
_Kind = TypeVar("_Kind")


class _Stored(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A field that this release does not know may change what the model computes."""


class StoredFormat(_Stored, frozen=True):
    """As `checkpoint.coded.Format`."""

    name: Annotated[str, Meta(max_length=64)]
    bits: Annotated[int, Meta(ge=1, le=8)]
    group: Annotated[int, Meta(ge=1, le=1 << 24)]
    scale_type: Literal["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e8m0fnu"]
    dtype: Literal["float32", "float16", "bfloat16"]
    codebook: tuple[Annotated[float, Meta(ge=-1e30, le=1e30)], ...]
    zero: _Width
    block: _Width
    multiplier_bits: Annotated[int, Meta(ge=0, le=8)]
    has_zeros: bool
    has_offsets: bool
    has_row_scales: bool
    has_order: bool
    is_rotated: bool


class StoredText(_Stored, frozen=True):
    """As `checkpoint.text.TextSettings`."""

    has_tokenizer: bool
    stop_ids: tuple[_Id, ...]
    stop_strings: tuple[Annotated[str, Meta(min_length=1)], ...]
    suppress_tokens: tuple[_Id, ...]
    sampling: dict[_Sampling, int | float]
    chat_template: str | None
    tool_template: str | None
    response_template: dict[str, Any] | None
    special_tokens: dict[str, str]
    split_special_tokens: bool
    control_tokens: tuple[str, ...] | None


class StoredDenoising(_Stored, frozen=True):
    algorithm: str
    threshold: float


class StoredBlocks(_Stored, frozen=True):
    """As `checkpoint.blocks.BlockSettings`."""

    block_size: int
    mask_token_id: int
    denoising_config: StoredDenoising
    pad_token_id: int | None
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    dllm_length_penalty: float
    dllm_length_penalty_start: float
    dllm_length_penalty_window: float
    dllm_think_end_bias: float
    dllm_think_end_start: float
    dllm_think_end_window: float
    dllm_think_end_token_id: int | None


class StoredEncoder(_Stored, frozen=True):
    """As `checkpoint.encoder.EncoderSettings`."""

    task: Literal["embed", "classify", "tag"]
    labels: tuple[str, ...]
    activation: Literal["identity", "sigmoid", "tanh"]
    prompts: dict[str, str]
    default_prompt_name: str | None
    pools_prompt: bool
    special_ids: tuple[_Id, ...]
    cuts_start: bool
    template_args: dict[str, Any]


class Manifest(_Stored, frozen=True, omit_defaults=True):
    """It names no file: shards are numbered, and the other names are fixed."""

    format: int
    written_by: str  # the version of tensorlift
    weights: Literal["auto", "int8", "int4"]  # how tensorlift quantised them, if it did
    long_rope: bool
    shards: Annotated[int, Meta(ge=0, le=99_999)]
    formats: tuple[StoredFormat, ...]
    coded: dict[str, _Id]  # each quantised matrix's place in `formats`
    same_tables: dict[str, str]  # tables that are stored under the name of an equal one
    text: StoredText
    blocks: StoredBlocks | None
    # What every load warns of.
    context_note: str | None
    checkpoint_note: str | None
    encoder: StoredEncoder | None = None


class _Versioned(msgspec.Struct):
    format: int
    written_by: object = None


def decode_manifest(contents: bytes, name: str) -> Manifest:
    version = msgspec.json.decode(contents, type=_Versioned)
    if version.format > FORMAT:
        raise TensorliftError(
            f"{name} is an export of format {version.format}, written by tensorlift {version.written_by!r:.40}. "
            f"This tensorlift reads formats up to {FORMAT}, so upgrade it."
        )
    if version.format < 1:
        raise ValueError(f"there is no format {version.format}")
    manifest = msgspec.json.decode(contents, type=Manifest)
    if manifest.encoder and manifest.format < ENCODER_FORMAT:
        raise ValueError(f"format {manifest.format} holds no encoder")
    return manifest


def mirrored(value: Any, kind: type[_Kind]) -> _Kind:
    """The same fields in another class. One that a stored class lacks is an error, so none is dropped unnoticed."""
    return msgspec.convert(msgspec.to_builtins(value, order="deterministic"), kind)
