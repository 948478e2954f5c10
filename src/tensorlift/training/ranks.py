"""The processes of a run, as torchrun starts them. A run without torchrun is one rank."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from tensorlift.backends.cpu import system
from tensorlift.errors import TensorliftError

Value = TypeVar("Value")


@contextmanager
def in_contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise TensorliftError(f"another rank has stopped, or did not answer in time ({cause})") from error


class Ranks(NamedTuple):
    rank: int = 0
    size: int = 1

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

    def on_first(self, work: Callable[[], Value], kind: Any = Any) -> Value:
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
def joined(timeout: float, threads: int | None = None) -> Iterator[Ranks]:
    """`timeout` is the most seconds that a rank waits for another."""
    # torchrun would leave each rank one thread.
    torch.set_num_threads(threads or max(1, system.usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Ranks()
        return
    with in_contact():
        dist.init_process_group("gloo", timeout=timedelta(seconds=timeout))
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
