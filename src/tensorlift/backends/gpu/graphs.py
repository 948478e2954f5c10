"""Capturing CUDA graphs."""

import threading
from collections.abc import Callable

import torch

from tensorlift.backends.collector import collector_paused

_capturing = threading.Lock()


def graph_of(launch: Callable[[], None]) -> Callable[[], None]:
    """A replay of these launches, which must allocate nothing.

    torch.cuda.graph would wait for the whole device and empty PyTorch's cache, at every new size of pass.
    """
    graph = torch.cuda.CUDAGraph()
    # Collecting an old model would destroy its graphs, which spoils a capture.
    with _capturing, collector_paused(), torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            launch()
        finally:
            graph.capture_end()
    return graph.replay
