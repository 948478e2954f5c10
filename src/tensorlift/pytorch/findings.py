"""What the backend and `optimize` have put on tensorlift's kernels in this process, and what they have left."""

import threading
from collections import Counter
from typing import NamedTuple

from tensorlift.forks import freed_in_children


class Finding(NamedTuple):
    location: str  # file:line
    what: str  # the op, or the reason for a refusal


class Report(NamedTuple):
    """Each entry counts its places in a graph or model, not its calls."""

    replaced: Counter[Finding]
    refused: Counter[Finding]  # code that resembles an idiom
    left: Counter[str]  # the other ops and modules

    def __str__(self) -> str:
        def listed(findings: Counter[Finding]) -> list[str]:
            return [f"  {location}  {what}  ×{count}" for (location, what), count in sorted(findings.items())]

        others = ", ".join(f"{name} ×{count}" for name, count in self.left.most_common())
        ours, theirs = listed(self.replaced), listed(self.refused) + [f"  {others}"] * bool(others)
        nothing = ["  nothing"]
        return "\n".join(["On tensorlift's kernels:", *(ours or nothing), "Left to PyTorch:", *(theirs or nothing)])

    @staticmethod
    def empty() -> "Report":
        return Report(Counter(), Counter(), Counter())


_all, _lock = Report.empty(), freed_in_children(threading.Lock())


def record(found: Report) -> None:
    with _lock:
        _all.replaced.update(found.replaced)
        _all.refused.update(found.refused)
        _all.left.update(found.left)


def report(clear: bool = False) -> Report:
    """Which code `torch.compile` and `optimize` have recognised so far. With `clear`, the next report starts anew."""
    with _lock:
        found = Report(_all.replaced.copy(), _all.refused.copy(), _all.left.copy())
        for total in _all if clear else ():
            total.clear()
        return found
