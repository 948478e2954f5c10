"""The processes of a run, as torchrun starts them. A run without torchrun is one rank."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import NamedTuple, TypeVar

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from tensorlift.backends.cpu import system
from tensorlift.backends.gpu.device import open_device, room_for
from tensorlift.errors import TensorliftError
from tensorlift.pytorch.ops.devices import interpreted

Value = TypeVar("Value")


@contextmanager
def in_contact() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise TensorliftError(f"another rank has stopped, or did not answer in time ({_cause(error)})") from error


def _cause(error: Exception) -> str:
    """PyTorch may add a native stack trace."""
    return str(error).partition("\n")[0]


class Ranks(NamedTuple):
    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")

    def sum(self, x: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            with in_contact():
                dist.all_reduce(x)
        return x

    def broadcast(self, x: Tensor, source: int = 0) -> Tensor:
        """In place."""
        if self.size > 1 and x.numel():
            with in_contact():
                dist.broadcast(x, source)
        return x

    def on_first(self, work: Callable[[], Value], kind: object = object) -> Value:
        """Only rank 0 touches the output folder. The others get its result or its error, as JSON."""
        if self.size == 1:
            return work()
        message = b""
        if self.rank == 0:
            try:
                message = msgspec.json.encode((work(), None))
            except (TensorliftError, OSError) as error:
                message = msgspec.json.encode((None, str(error)))
        length = int(self.broadcast(torch.tensor(len(message))))
        received = bytearray(message.ljust(length))
        self.broadcast(torch.frombuffer(received, dtype=torch.uint8))
        result, failure = msgspec.json.decode(received)
        if failure is not None:
            raise TensorliftError(failure)
        return msgspec.convert(result, kind)


@contextmanager
def joined(timeout: float, threads: int | None = None, device: str = "cpu") -> Iterator[Ranks]:
    """`timeout` is the most seconds that a rank waits for another."""
    # torchrun would leave each rank one thread.
    torch.set_num_threads(threads or max(1, system.usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    with ExitStack() as stack:
        own = stack.enter_context(_own_gpu()) if device == "cuda" else torch.device("cpu")
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            yield Ranks(device=own)
            return
        # Messages about the run itself stay on the CPU.
        backend = "cpu:gloo,cuda:nccl" if own.type == "cuda" else "gloo"
        try:
            dist.init_process_group(backend, timeout=timedelta(seconds=timeout))
        except (RuntimeError, ValueError) as error:
            raise TensorliftError(f"cannot join the ranks that WORLD_SIZE announces: {_cause(error)}") from error
        stack.callback(dist.destroy_process_group)
        yield Ranks(dist.get_rank(), dist.get_world_size(), own)


@contextmanager
def _own_gpu() -> Iterator[torch.device]:
    if (device := open_device()).type == "cpu":
        with interpreted():
            yield device
        return
    ranks, count = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if ranks > count:
        raise TensorliftError(f"each rank needs a GPU of its own, and this machine has {count} for {ranks}")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", device.index)))
    torch.cuda.set_device(device)
    with room_for("this run"):
        yield device
