"""How a block-diffusion model decodes, under the names that its config.json and generation_config.json use."""

from typing import Annotated, Literal

import msgspec

BLOCKS_FILE = "blocks.json"

_TokenId = Annotated[int, msgspec.Meta(ge=0)]
_Positive = Annotated[float, msgspec.Meta(gt=0)]


class Denoising(msgspec.Struct, frozen=True):
    algorithm: str = "low_confidence"
    threshold: float = 0.95


class BlockSettings(msgspec.Struct, frozen=True):
    block_size: Literal[1, 2, 4, 8, 16, 32] = 32
    mask_token_id: _TokenId = 151669
    denoising_config: Denoising = Denoising()
    pad_token_id: int | None = None
    repetition_penalty: _Positive = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    dllm_length_penalty: float = 0.0
    dllm_length_penalty_start: float = 8192
    dllm_length_penalty_window: _Positive = 8192
    dllm_think_end_bias: float = 0.0
    dllm_think_end_start: float = 4096
    dllm_think_end_window: _Positive = 4096
    dllm_think_end_token_id: _TokenId | None = None
