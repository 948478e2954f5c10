"""The device's limits, as far as PyTorch's own kernels reach them."""

import time
from collections.abc import Callable

import torch

from tensorlift.backends.gpu.device import free_bytes, room_for, synchronise

_READ_BYTES, _SIDE, _REPEATS = 1 << 30, 4096, 5


def bandwidth(device: torch.device) -> Callable[[], float]:
    """A meter of the bytes read per second."""
    with room_for("measuring its bandwidth"):
        x = torch.ones(min(_READ_BYTES, free_bytes(device) // 4) // 4, device=device)
    return _meter(device, x.sum, x.nbytes)


def arithmetic(device: torch.device, dtype: str) -> Callable[[], float]:
    """A meter of the operations per second in a large matmul."""
    side = _SIDE if device.type == "cuda" else _SIDE // 16
    with room_for("measuring its arithmetic"):
        a, b, y = torch.randn(3, side, side, device=device).to(getattr(torch, dtype))
    return _meter(device, lambda: torch.mm(a, b.T, out=y), 2 * side**3)


def _meter(device: torch.device, run: Callable[[], object], amount: int) -> Callable[[], float]:
    def read() -> float:
        run()
        synchronise(device)
        started = time.perf_counter()
        for _ in range(_REPEATS):
            run()
        synchronise(device)
        return amount * _REPEATS / (time.perf_counter() - started)

    return read
