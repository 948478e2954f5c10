"""Capturing CUDA graphs."""

import gc
import threading
from collections.abc import Callable

import torch

_capturing = threading.Lock()


def graph_of(launch: Callable[[], None]) -> Callable[[], None]:
    """A replay of these launches, which must allocate nothing.

    torch.cuda.graph would wait for the whole device and empty PyTorch's cache, at every new size of pass.
    """
    graph = torch.cuda.CUDAGraph()
    with _capturing, torch.cuda.stream(torch.cuda.Stream()):
        # Collecting an old model would destroy its graphs, which spoils a capture.
        collects = gc.isenabled()
        gc.disable()
        try:
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                launch()
            finally:
                graph.capture_end()
        finally:
            if collects:
                gc.enable()
    return graph.replay
