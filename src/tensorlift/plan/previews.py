"""What a block-diffusion model's steps gain, so that a pass can preview a block. `specs/preview.py` has the maths."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tensorlift.plan.statics import Statics
from tensorlift.plan.steps import ConvStep, DeltaStep, MixerStep, RowStep, Step
from tensorlift.plan.views import View
from tensorlift.specs import Preview, Program


@dataclass(eq=False)
class CoresetStep(MixerStep):
    """Copies a router's logits, and in a preview masks those of the experts that the block leaves out."""

    x: View
    count: int
    top_p: float


def with_previews(steps: list[Step], program: Program, preview: Preview, statics: Statics) -> Iterator[Step]:
    """Before fusion, when a step computes one spec at the most."""
    layers = {symbol: layer for layer in preview.layers for symbol in (layer.conv, layer.y)}
    coresets = {coreset.y: coreset for coreset in preview.coresets}
    for step in steps:
        for y in (program.specs[position].output for position in step.specs):
            match step:
                case ConvStep() if y in layers:
                    channels = step.weights.shape[1]
                    right = statics.floats(layers[y].weights.conv_right).reshape(channels, -1).T
                    step.weights = View.shared(np.vstack([step.weights.shared_values.reshape(-1, channels), right]))
                    step.right_taps = len(right)
                case DeltaStep() if y in layers:
                    for name in "logit_scale", "history_bias", "history_c":
                        step.preview_weights[name] = View.shared(statics.floats(getattr(layers[y].weights, name)))
                    step.decay_history = layers[y].decay_history
                case RowStep() if y in coresets and step.formula.has_folds:
                    logits = step.operands["x"]
                    step.operands["x"] = kept = View.fresh(*logits.shape)
                    yield CoresetStep(logits, coresets[y].k, coresets[y].top_p, output=kept, specs=list(step.specs))
        yield step
