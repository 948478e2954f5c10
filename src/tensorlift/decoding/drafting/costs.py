"""What passes of each width cost on this machine, in units of one plain decode step."""

from statistics import median_low

# Costs are learnt at these widths only, so that a few passes cover them all. A pass rounds up to the next.
WIDTHS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
_SAMPLES = 4
# Rows beyond the measured widths are guessed to cost this share of those before, so that they get tried.
_OPTIMISM = 0.7
# A step grows dearer with depth and with the machine's load, so it is timed again after this many wider passes.
_PASSES_PER_STEP = 32
# Old samples expire, or a busy moment could rule a width out for good.
_PASSES_PER_EXPIRY = 512


class Step:
    """The seconds that a pass of one token has lately taken."""

    def __init__(self) -> None:
        self._samples: list[float] = []
        self._passes_left = 4

    @property
    def is_due(self) -> bool:
        return self._passes_left <= 0

    def record(self, rows: int, seconds: float) -> None:
        self._passes_left = _PASSES_PER_STEP if rows == 1 else self._passes_left - 1
        if rows == 1:
            self._samples = [*self._samples[-_SAMPLES:], seconds]

    def units(self, seconds: float) -> float | None:
        return seconds / median_low(self._samples) if self._samples else None


class Costs:
    """One kind of pass. A guess votes beside the samples, so that one slow pass rules nothing out.

    Lists are replaced and never changed, so threads may share this.
    """

    def __init__(self, step: Step, first_row: float = 1.0, further_row: float = 0.1) -> None:
        self._step, self._guess = step, (first_row, further_row)
        self._samples: dict[int, list[float]] = {width: [] for width in WIDTHS}
        self._passes = 0
        self.by_width = self._estimated()

    def record(self, rows: int, seconds: float) -> None:
        self._passes += 1
        if self._passes % _PASSES_PER_EXPIRY == 0:
            self._samples = {width: samples[1:] for width, samples in self._samples.items()}
        elif rows in self._samples and (units := self._step.units(seconds)):
            self._samples[rows] = [*self._samples[rows][1 - _SAMPLES :], units]
        else:
            return
        self.by_width = self._estimated()

    def _estimated(self) -> dict[int, float]:
        (first_row, further_row), costs = self._guess, {}
        narrower, cost = 1, first_row
        for width, samples in self._samples.items():
            cost = costs[width] = max(median_low([cost + further_row * (width - narrower), *samples]), first_row)
            if samples:
                further_row = _OPTIMISM * (cost - first_row) / (width - 1)
            narrower = width
        return costs
