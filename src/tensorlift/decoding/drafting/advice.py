"""Whether to tell a user about draft="self"."""

from tensorlift.backends.cpu.memory import HostMemory
from tensorlift.runtime.engine import Engine

# Small models lose more to 4 bits, and are quick anyway.
_LEAST_STEP_BYTES = 1 << 30
_COPY_BYTES_PER_WEIGHT = 0.58
_ACCEPTANCE, _DRAFTS = 0.85, 4
_WORTHWHILE = 1.3


def self_draft_advice(engine: Engine, prefill_rate: float, decode_rate: float) -> str | None:
    """From the tokens per second that were measured without it."""
    matmuls = [call for call in engine.image.calls if "matmul" in call.kernel]
    step = sum(call.cost.bytes for call in matmuls)
    if step < _LEAST_STEP_BYTES or not prefill_rate or not isinstance(engine.memory, HostMemory):
        return None
    draft = _COPY_BYTES_PER_WEIGHT * sum(call.cost.operations for call in matmuls) / 2 / step
    # Each further row wakes other experts, though some are shared.
    experts = sum(call.cost.bytes for call in matmuls if call.kernel.startswith("expert_")) / step
    verification = max(1.1 + 0.7 * experts * _DRAFTS, (1 + _DRAFTS) * decode_rate / prefill_rate)
    tokens = sum(_ACCEPTANCE**n for n in range(1 + _DRAFTS))
    if (gain := tokens / (_DRAFTS * draft + verification)) < _WORTHWHILE:
        return None
    return (
        f"With --draft self, the same replies should come about {gain:.1f} times as fast. "
        f"It takes {draft:.0%} more memory and disk."
    )
