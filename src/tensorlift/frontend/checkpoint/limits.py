"""Refuses the numbers in a config.json that no model can have, by the names of their fields.

transformers checks only types. It builds what it is given, be that empty, endless or NaN.
"""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from transformers import CONFIG_MAPPING

from tensorlift.errors import TensorliftError

MOST_LAYERS, MOST_EXPERTS, MOST_WIDTH, MOST_POSITIONS = 1024, 1 << 16, 1 << 24, 1 << 31


class Range(NamedTuple):
    names: str
    most: float = math.inf
    takes_zero: bool = False  # which often turns a feature off

    def __str__(self) -> str:
        least = "0 or more" if self.takes_zero else "positive"
        return f"{least} and finite" if self.most == math.inf else f"{least} and at most {self.most:,}"


# The first that matches a whole name counts.
_RANGES = (
    Range("num_hidden_layers|n_layers?|num_layers|num_blocks|decoder_layers", MOST_LAYERS),
    Range(r"(num|n)_\w+_layers|encoder_layers|depth|first_k_dense_replace", MOST_LAYERS, takes_zero=True),
    Range(r"(\w+_)?(num|n)_(\w+_)?experts(_per_tok)?|moe_(top_?)?k|top_k_experts", MOST_EXPERTS, takes_zero=True),
    Range(
        "vocab_size|hidden_size|n_embd|d_model|ffn_(dim|hidden_size)|n_inner|head_dim|"
        r"(num|n)_(attention_|key_value_|kv_)?heads?|linear_\w+_(dim|heads)|conv_(kernel|L_cache)",
        MOST_WIDTH,
    ),
    Range(r"\w*intermediate_size|\w+_(hidden_size|head_dim|heads|lora_rank)|rotary_dim", MOST_WIDTH, takes_zero=True),
    Range("(original_)?max_position_embeddings|n_positions|max_seq_len|attention_chunk_size", MOST_POSITIONS),
    Range(r"(\w+_)?eps(ilon)?", takes_zero=True),
    Range(r"(\w+_)?rope_theta|rotary_emb_base|rope_local_base_freq|factor|query_pre_attn_scalar|logits_scaling"),
    Range("(attn|final)_logit_softcapping"),
    Range("partial_rotary_factor|rotary_pct", 1, takes_zero=True),
)
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def check_numbers(path: Path, fields: dict[str, object]) -> None:
    for field, value, wanted in _faults(fields):
        raise TensorliftError(f"{path} sets {field} to {value}, but it must be {wanted}.")


def _faults(section: dict[str, Any], prefix: str = "", is_text: bool = True) -> Iterator[tuple[str, object, str]]:
    """A tower that text never passes through only has to be quick to build."""
    is_own = is_text and not isinstance(section.get("text_config"), dict)  # A wrapper may have unused leftovers.
    for name, given in section.items():
        allowed = next((x for x in _RANGES if re.fullmatch(x.names, name)), None)
        for value in map(_decoded, given if isinstance(given, list) else [given]):
            if isinstance(value, dict) and name != "id2label":
                in_text = is_text and not re.search("vision|visual|image|video|audio|speech", name)
                yield from _faults(value, f"{prefix}{name}.", in_text)
            elif type(value) in (int, float) and allowed:
                # In a list, a layer of another kind has a zero.
                is_off = value == 0 and (allowed.takes_zero or isinstance(given, list))
                if value > allowed.most or (is_own and not is_off and not 0 < value < math.inf):
                    yield prefix + name, value, str(allowed)
            elif is_own and isinstance(value, float) and math.isnan(value):
                yield prefix + name, value, "a number"
    if is_own:
        yield from ((prefix + name, section[name], wanted) for name, wanted in _conflicts(section))


def _conflicts(section: dict[str, Any]) -> Iterator[tuple[str, str]]:
    numbers = {name: x for name, x in section.items() if type(x) is int}
    experts = max(numbers.get(name, 0) for name in _EXPERT_COUNTS)
    if experts > 1 and not 1 <= numbers.get("num_experts_per_tok", 1) <= experts:
        yield "num_experts_per_tok", f"from 1 to the {experts} experts"
    if experts <= 1 and numbers.get("intermediate_size") == 0:
        yield "intermediate_size", "positive in a model without experts"
    if numbers.get("num_attention_heads", 0) % numbers.get("num_key_value_heads", 1):
        yield "num_key_value_heads", f"a divisor of the {numbers['num_attention_heads']} attention heads"
    slides = "sliding_attention" in (section.get("layer_types") or ["sliding_attention"])
    if (model_type := section.get("model_type")) in CONFIG_MAPPING:
        slides &= hasattr(CONFIG_MAPPING[model_type], "sliding_window")
    if slides and section.get("use_sliding_window", True) and numbers.get("sliding_window", 1) < 1:
        yield "sliding_window", "positive or null"


def _decoded(value: Any) -> Any:
    """transformers writes a NaN as {"__float__": "NaN"}."""
    return float(value["__float__"]) if isinstance(value, dict) and value.keys() == {"__float__"} else value
