"""Whether to tell a user about draft="self"."""

from time import perf_counter

from tensorlift.backends.cpu.memory import HostMemory
from tensorlift.runtime.engine import Engine
from tensorlift.runtime.sequence import Sequence
from tensorlift.runtime.speed import random_ids

# Small models lose more to 4 bits, and are quick anyway.
_LEAST_STEP_BYTES = 1 << 30
_COPY_BYTES_PER_WEIGHT = 0.58
_ACCEPTANCE, _DRAFTS = 0.85, 4
# A step that takes the state's memory, one that is timed, and a verification.
_TRIAL_ROWS = 1, 1, 1 + _DRAFTS
_WORTHWHILE = 1.3


def self_draft_advice(engine: Engine) -> str | None:
    """For a model that has run. If it may gain, this takes three passes."""
    matmuls = [call.cost for call in engine.image.calls if "matmul" in call.kernel]
    step = sum(cost.bytes for cost in matmuls)
    if step < _LEAST_STEP_BYTES or engine.image.context < sum(_TRIAL_ROWS) or not isinstance(engine.memory, HostMemory):
        return None
    draft = _COPY_BYTES_PER_WEIGHT * sum(cost.operations for cost in matmuls) / 2 / step
    tokens = sum(_ACCEPTANCE**n for n in range(1 + _DRAFTS))
    if tokens / (_DRAFTS * draft + 1) < _WORTHWHILE:
        return None
    if (gain := tokens / (_DRAFTS * draft + _verification_steps(engine))) < _WORTHWHILE:
        return None
    return (
        f"With --draft self, the same replies should come about {gain:.1f} times as fast. "
        f"It takes {draft:.0%} more memory and disk."
    )


def _verification_steps(engine: Engine) -> float:
    sequence, seconds = Sequence(engine), []
    ids = [x for x in random_ids(engine, 64) if x not in engine.image.padding]
    for rows in _TRIAL_ROWS:
        started = perf_counter()
        sequence.commit(ids[len(sequence) :][:rows], all_logits=True)
        seconds.append(perf_counter() - started)
    return max(seconds[2] / seconds[1], 1.0)
