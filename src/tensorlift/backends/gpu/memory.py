"""The device's memory: a model's weights, and its sequences' state."""

import numpy as np
import torch
from torch import Tensor

from tensorlift.backends.gpu import device as devices
from tensorlift.errors import TensorliftError

_UPLOAD_BYTES = 64 << 20


def check_room(device: torch.device, weights: int, working: int) -> None:
    if weights + working > (free := devices.free_bytes(device)):
        raise TensorliftError(
            f"this model is too large for the device: it needs {weights / 1e9:.2f} GB for weights and "
            f"{working / 1e9:.2f} GB to work in, and {free / 1e9:.2f} GB are free. Try weights 'int8' or 'int4'"
        )


def uploaded(weights: np.ndarray, device: torch.device) -> Tensor:
    upload(weights, target := torch.empty(len(weights), dtype=torch.uint8, device=device))
    return target


def upload(weights: np.ndarray, target: Tensor) -> None:
    """In pieces, so that the host never holds a second copy."""
    for start in range(0, len(weights), _UPLOAD_BYTES):
        target[start : start + _UPLOAD_BYTES] = torch.tensor(weights[start : start + _UPLOAD_BYTES])


class DeviceMemory:
    """A `Memory` for state. PyTorch's allocator already reuses what was freed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def block(self, size: int) -> Tensor:
        with devices.room_for("a sequence's state"), torch.inference_mode(False):
            return torch.empty(size, dtype=torch.uint8, device=self._device)

    def pages(self, page_bytes: int) -> list[Tensor]:
        return [self.block(page_bytes)]

    def address(self, block: Tensor) -> int:
        return block.data_ptr()
