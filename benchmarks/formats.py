"""One matmul in each published format, on random codes, as a share of this machine's limits.

    python -m benchmarks.formats [FORMAT ...]

A few rows meet a matrix that is far larger than the caches, and are held against the rate of reading memory. A prompt's
rows are held against the rate of multiplying. Each limit is read again beside each timed run.
"""

import argparse
import time
from functools import partial
from statistics import median

import numpy as np

from benchmarks.tables import header, row
from tensorlift.backends.cpu import ceilings, system
from tensorlift.backends.cpu.kernels.matmul import MatmulKernel
from tensorlift.backends.cpu.kernels.products import tile_for
from tensorlift.backends.cpu.kernels.runs import Runs
from tensorlift.backends.cpu.kernels.staging import StageKernel
from tensorlift.backends.cpu.standalone import Standalone
from tensorlift.backends.cpu.targets import Target, select_target
from tensorlift.backends.protocol import Meter
from tensorlift.weights.coded_panels import CodedPanels, pack_coded
from tests.formats import FORMATS, random_coded

USUAL = ["q4_k", "q6_k", "q8_0", "q4_0", "iq4_xs", "mxfp4", "nvfp4", "awq", "fp8_block"]
DEPTH = 2048
FEW_ROWS, STREAMED_BYTES = (1, 2, 4, 8), 256 << 20
PROMPT_ROWS, PROMPT_OUTPUTS = 512, 8192


class Matmul:
    """Its matrix is one random panel, many times over."""

    def __init__(self, target: Target, threads: int, panels: CodedPanels, count: int) -> None:
        self.outputs, self._tile = count * panels.width, tile_for(target, panels)
        self._stage = Standalone(target, threads, StageKernel(panels, Runs(DEPTH, (0,), DEPTH)).emit)
        self._multiply = Standalone(target, threads, MatmulKernel(panels, self.outputs).emit)
        (panel,) = pack_coded([random_coded(panels.format, 1, panels.width, DEPTH)], panels)
        self.weights = system.zeroed_memory(count * panels.bytes).view(np.uint8)
        self.weights.reshape(count, -1)[:] = panel.reshape(-1)

    def meter(self, rows: int, amount: int) -> Meter:
        """The amount over the time of the product. The rows are staged beforehand."""
        x = np.random.default_rng(0).standard_normal((rows, DEPTH), np.float32)
        staged, y = system.zeroed_memory(self._tile.staged_bytes(rows)), system.zeroed_memory(4 * rows * self.outputs)
        self._stage(tokens=rows, staged=staged, x=x, vectors={}, factors=None)
        multiply = partial(self._multiply, tokens=rows, y=y, weights=self.weights, staged=staged, operands={})

        def measure() -> float:
            multiply()  # Wakes the team, which in a model never parks between matmuls.
            started = time.perf_counter()
            multiply()
            rate = amount / (time.perf_counter() - started)
            time.sleep(0.01)  # Lets this team park before another needs the cores.
            return rate

        return measure


def shares(meters: list[Meter], limit: Meter, repeats: int) -> list[str]:
    """Each meter's median, in percent of the limit."""
    rounds = []
    for _ in range(repeats):
        rate = limit()
        rounds.append([100 * meter() / rate for meter in meters])
    return [f"{median(runs):.0f}" for runs in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("formats", nargs="*", default=USUAL, help=f"of {', '.join(USUAL)}")
    parser.add_argument("--threads", type=int, default=system.default_threads())
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.formats) - set(USUAL):
        parser.error(f"no such format: {', '.join(sorted(unknown))}")
    target, threads = select_target(), options.threads
    bandwidth = ceilings.bandwidth(threads)
    print(f"<!-- {target}, {threads} threads: {bandwidth() / 1e9:.1f} GB/s -->")
    print(header(["% of the limit", *(f"Rows: {rows}" for rows in (*FEW_ROWS, PROMPT_ROWS))]))
    for name in options.formats:
        panels = CodedPanels.smallest(FORMATS[name], target.panels("float32", DEPTH).width, DEPTH)
        streamed = Matmul(target, threads, panels, STREAMED_BYTES // panels.bytes)
        few = [streamed.meter(rows, streamed.weights.nbytes) for rows in FEW_ROWS]
        prompt = Matmul(target, threads, panels, panels.count(PROMPT_OUTPUTS))
        many = [prompt.meter(PROMPT_ROWS, 2 * PROMPT_ROWS * PROMPT_OUTPUTS * DEPTH)]
        arithmetic = ceilings.arithmetic(threads, tile_for(target, panels).product_type)
        figures = shares(few, bandwidth, options.repeats) + shares(many, arithmetic, options.repeats)
        print(row([name, *figures]), flush=True)


if __name__ == "__main__":
    main()
