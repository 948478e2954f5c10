"""Completes a model's refusals: each gets a line of the user's, and a change that works.

Each piece of advice has a section of docs/own-model.md, whose example a test applies.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from msgspec.structs import replace

from tensorlift.frontend.locations import IN_TORCH, forward_line
from tensorlift.specs import Refusal, RefusedError

PAGE = "docs/own-model.md"
# What the modules around a traced model put before the names of its buffers.
_WRAPPERS = "function.model."


class Advice(NamedTuple):
    section: str
    reasons: str  # a pattern
    change: str
    suits_encoders: bool = True


# The first whose pattern occurs in a reason counts.
ADVICE = (
    Advice(
        "training-mode",
        r"is random|`batch_norm`|num_batches_tracked|running_(mean|var)",
        "Call eval() on the module, and use dropout, noise and batch statistics only if self.training.",
    ),
    Advice(
        "more-arguments",
        r"TypeError: .*forward\(\) missing",
        "Give every argument after the token ids a default, and compute positions and masks inside.",
    ),
    Advice(
        "devices",
        r"cannot be traced: .*(?i:cuda|\bmps\b)",
        "Take the device from a tensor, as in device=ids.device. A model is traced on the CPU.",
    ),
    Advice("several-results", r"the result is of type", 'Return the logits alone, or in a dict under "logits".'),
    Advice(
        "one-result-for-all-tokens",
        r"a model maps token ids|`(select|index)` is not supported: it mixes tokens",
        "Keep every token up to the logits. The head runs only on the rows that are asked for.",
        suits_encoders=False,
    ),
    Advice(
        "state-in-a-buffer",
        r"the code (changes|reads) \S+ (in place|and (replaces|changes) it)",
        "Leave buffers as they are: drop counters and caches, since tensorlift keeps each sequence's state.",
    ),
    Advice(
        "leaving-pytorch",
        r"cannot be traced: .*(numpy|data pointer)|a value read out of a tensor",
        "Keep the value in a tensor, without .item(), .tolist() or NumPy.",
    ),
    Advice(
        "picking-rows-by-their-values",
        r"size of its \w+ depends on the values|indexes by a mask|written under a mask",
        "Compute every row, and choose between the results with torch.where.",
    ),
    Advice(
        "a-branch-on-values",
        r"depend on the values in a tensor",
        "Compute both sides and choose for each token with torch.where. Keep numbers in tensors, and drop asserts.",
    ),
    Advice(
        "a-branch-on-the-length",
        r"branches on the number of tokens|gives a single token other logits|for which lengths",
        "Keep only the side that is right for every length.",
    ),
    Advice(
        "a-fixed-length",
        r"works for one number of tokens only|cannot be traced: .*(broadcast|must match the size|is invalid for input)",
        "Take the length from a shape such as ids.shape[1], without len() or int(), and cut tables to it.",
    ),
    Advice(
        "attention-that-looks-ahead",
        r"lets tokens see later ones",
        "Pass is_causal=True, or hide the later keys with a mask. An encoder loads with load_encoder.",
        suits_encoders=False,
    ),
    Advice(
        "other-masks",
        r"its mask is none of|its mask differs|its bias goes neither|no scale, soft cap or fixed mask",
        "Use a causal, windowed or chunked mask, and a bias that goes by the distance or by the key. "
        "An encoder loads with load_encoder.",
        suits_encoders=False,
    ),
    Advice(
        "convolutions",
        r"rows of padding before|not padded in front|not cut to the length of its input|not a convolution of each",
        "Pad by taps − 1 on the left only, and convolve each channel on its own. Mix channels with a linear layer.",
    ),
    Advice(
        "the-total-length",
        r"depends on the total number of tokens|it depends on the number of tokens",
        "Use the token's own position, or a constant such as the context.",
    ),
    Advice(
        "reductions-over-the-tokens",
        r"reduces over the tokens|mixes tokens|moves values between tokens|interleaves the tokens",
        "Let each token read only itself and earlier ones: reduce over its channels, or keep a running sum.",
        suits_encoders=False,
    ),
    Advice(
        "computed-indices",
        r"indices cannot be checked",
        "Index the table with the token ids themselves, and do the arithmetic on the table.",
    ),
    Advice(
        "products-of-activations",
        r"neither a linear layer nor part of attention",
        "Across tokens, write softmax attention, a running sum or a loop over the tokens.",
    ),
    Advice(
        "other-ops",
        r"no idiom or generic kernel covers it",
        "Write it with the ops that have generic kernels, or add an idiom for it.",
    ),
)


@contextmanager
def advising(model: torch.nn.Module, is_encoder: bool = False) -> Iterator[None]:
    try:
        yield
    except RefusedError as error:
        raise type(error)(_completed(refusal, model, is_encoder) for refusal in error.refusals) from error.__cause__


def _completed(refusal: Refusal, model: torch.nn.Module, is_encoder: bool) -> Refusal:
    refusal = replace(refusal, reason=refusal.reason.replace(_WRAPPERS, ""))
    if refusal.location in ("", IN_TORCH):
        refusal = replace(refusal, location=forward_line(model))
    if refusal.advice or refusal.nearest == "ScanSpec":  # It has a change of its own, which knows more of the case.
        return refusal
    suitable = (x for x in ADVICE if x.suits_encoders or not is_encoder)
    advice = next((x for x in suitable if re.search(x.reasons, refusal.reason)), None)
    return replace(refusal, advice=f"{advice.change} ({PAGE}#{advice.section})") if advice else refusal
