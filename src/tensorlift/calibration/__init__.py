"""Self-calibrated quantisation. A warm start imports only this module, which needs no torch.

texts        the model's plain int4 copy writes the text
sensitivity  a backward pass measures what each stack's errors do to the output
budget       the bits go where they help most
rounding     a forward pass rounds each stack against its inputs
"""

import math
from pathlib import Path
from typing import NamedTuple

from tensorlift.backends.digest import source_digest
from tensorlift.compiler.generate import Unpacked
from tensorlift.errors import BadValueError
from tensorlift.weights.precision import BITS


class SelfCalibration(NamedTuple):
    bits: float | None  # the mean for each weight, if the user has set it

    @property
    def label(self) -> str:
        return "yes" if self.bits is None else f"{self.bits:g} bits"

    @property
    def key(self) -> object:
        return self.bits, source_digest(("calibration",))

    def inputs(self, model: Unpacked) -> object:
        from tensorlift.calibration.stages import inputs

        return inputs(model)

    def pack(self, model: Unpacked, directory: Path) -> None:
        from tensorlift.calibration.stages import calibrate

        calibrate(model, self.bits, directory)


def calibrator_for(weights: str, device: str, calibrate: bool, bits: object) -> SelfCalibration | None:
    """From the arguments of `load`."""
    if not calibrate:
        if bits is not None:
            raise BadValueError("bits is a budget for calibration, so it needs calibrate=True, or --calibrate")
        return None
    if weights not in BITS:
        raise BadValueError(f"calibrate needs weights to be {' or '.join(map(repr, BITS))}, not {weights!r}")
    if device != "cpu":
        raise BadValueError(f"calibrate works only on the CPU, and not with device={device!r}")
    if bits is None:
        return SelfCalibration(None)
    if isinstance(bits, bool) or not isinstance(bits, int | float) or not 0 < bits < math.inf:
        raise BadValueError(f"bits must be a number from about 4.2 to about 8.1, not {bits!r}")
    return SelfCalibration(float(bits))
