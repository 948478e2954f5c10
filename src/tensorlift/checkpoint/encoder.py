"""What a cache entry holds about an encoder beside its Program, written by the frontend and read at every start."""

from collections.abc import Callable
from typing import Any, Literal

import msgspec
import numpy as np

ENCODER_FILE = "encoder.json"
ENCODER_ADVICE = "It is an encoder: use tensorlift.load_encoder, or the commands embed and serve."

# One row for each text, which is an embedding or logits; or logits for each token.
Task = Literal["embed", "classify", "tag"]
Activation = Literal["identity", "sigmoid", "tanh"]
# The second text of a pair; the tokens that pooling reads, which a prompt's may not be; and the first of those.
Mark = Literal["token_types", "pooled", "first_pooled"]

ACTIVATIONS: dict[Activation, Callable[[np.ndarray], np.ndarray]] = {
    "identity": lambda x: x,
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "tanh": np.tanh,
}


class EncoderSettings(msgspec.Struct, frozen=True, kw_only=True):
    task: Task
    labels: tuple[str, ...] = ()
    activation: Activation = "identity"  # from a pair's logit to its score
    prompts: dict[str, str] = {}
    default_prompt_name: str | None = None
    pools_prompt: bool = True
    special_ids: tuple[int, ...] = ()  # One that ends a prompt would follow the text, and so is no part of the prompt.
    cuts_start: bool = False  # of a text that is too long, and not its end
    template_args: dict[str, Any] = {}  # for the chat template, if the text's settings have one
