"""How a block-diffusion model decodes, under the names that its config.json and generation_config.json use."""

from typing import Annotated

import msgspec

BLOCKS_FILE = "blocks.json"

_TokenId = Annotated[int, msgspec.Meta(ge=0)]
_Positive = Annotated[float, msgspec.Meta(gt=0)]
_Finite = Annotated[float, msgspec.Meta(ge=-1e30, le=1e30)]


class Denoising(msgspec.Struct, frozen=True):
    algorithm: str = "low_confidence"
    threshold: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.95


class BlockSettings(msgspec.Struct, frozen=True):
    block_size: int = 32
    mask_token_id: _TokenId = 151669
    denoising_config: Denoising = Denoising()
    pad_token_id: int | None = None
    repetition_penalty: _Positive = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    dllm_length_penalty: _Finite = 0.0
    dllm_length_penalty_start: _Finite = 8192
    dllm_length_penalty_window: _Positive = 8192
    dllm_think_end_bias: _Finite = 0.0
    dllm_think_end_start: _Finite = 4096
    dllm_think_end_window: _Positive = 4096
    dllm_think_end_token_id: _TokenId | None = None

    def __post_init__(self) -> None:
        if self.block_size < 1 or 32 % self.block_size:
            raise ValueError(f"block_size must divide 32, and {self.block_size} does not")
