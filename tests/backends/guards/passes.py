"""Guards for a model's kernels. A pass runs on guarded copies of its state first, and must give the same bits."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from tensorlift.backends.arguments import flattened
from tensorlift.backends.cpu import launches as cpu_launches
from tensorlift.backends.cpu.kernels.products import tile_for
from tensorlift.backends.cpu.launches import CpuLauncher
from tensorlift.backends.cpu.team import NativeCall
from tensorlift.backends.image import FREE_REWIND, PAGE_TOKENS, SHORTLIST_CHUNK
from tensorlift.backends.launcher import Launcher
from tensorlift.backends.segment import SLOTS
from tensorlift.plan.steps import AttentionStep
from tensorlift.weights.store import MATRICES, WeightFile
from tests.backends.guards.fence import SIDES, Fence, address_of, view
from tests.backends.guards.pieces import Pieces
from tests.backends.guards.standalone import guarded_quantiser


class Layout:
    """What a compilation put where. An image keeps only the offsets."""

    def __init__(self):
        self.pieces, self.plan = Pieces(), None
        self.target = None
        self.launches = {}  # by step
        self.buffers = {}  # by an argument's identity: itself, its buffer and its column
        self.state_bytes = {}  # by the identity of an argument
        self.weight_bytes = {}  # by file and offset

    @contextmanager
    def recording(self):
        layout, write, reserve = self, WeightFile.write, Launcher.reserve_recurrent

        class RecordingLauncher(CpuLauncher):
            def launches(self, step):
                layout.launches[step], layout.plan, layout.target = super().launches(step), self.plan, self._target
                return layout.launches[step]

            def address(self, buffer, column=0):
                # Keeping the argument keeps its identity from being used again.
                argument = super().address(buffer, column)
                layout.buffers[id(argument)] = argument, buffer, column
                return argument

            def place(self, step):
                file, offset, dtype, _, outputs, depth, *_ = placed = super().place(step)
                if file == "tables":
                    layout.weight_bytes[file, offset] = outputs * depth * np.dtype(dtype).itemsize
                return placed

        def recording_reserve(launcher, floats):
            argument = reserve(launcher, floats)
            self.state_bytes[id(argument)] = 4 * floats
            return argument

        def recording_write(file, pieces):
            pieces = list(pieces)
            offset = write(file, pieces)
            kind = "matrices" if file._file.name.endswith(MATRICES) else "vectors"
            self.weight_bytes[kind, offset] = sum(piece.nbytes for piece in pieces)
            return offset

        with (
            self.pieces.movable(),
            patch.object(cpu_launches, "CpuLauncher", RecordingLauncher),
            patch.object(WeightFile, "write", recording_write),
            patch.object(Launcher, "reserve_recurrent", recording_reserve),
            guarded_quantiser(),
        ):
            yield

    def guard(self, engine):
        """From now on, the engine's passes run between guards too."""
        executable, image = engine.executable, engine.image
        run = executable.launch

        def guarded_run(entry, values, profile):
            (count,) = view(values["segments"], 1, np.int64).tolist()
            segments = view(values["segments"] + 8, count * len(SLOTS), np.int64).reshape(count, -1)
            # One thread takes the largest blocks.
            teams = {1, executable.team.threads} if values["tokens"] > 1 else {1}
            results = [
                _Pass(self, executable, image, values, segments, Fence(side)).run(entry, threads)
                for side in (SIDES if _is_awkward(segments) else ())
                for threads in teams
            ]
            run(entry, values, profile)
            buffer = self.plan.entries[entry].output
            output = view(values["output"], values[buffer.space] * buffer.width, np.float32).tobytes()
            assert all(result == output for result in results), "the results differ between guards"

        executable.launch = guarded_run


def _is_awkward(segments):
    """Of the hundreds of single tokens in a test, only those at the edge of a ring or page are worth the time."""
    return segments[:, SLOTS["rows"]].sum() > 1 or (segments[0, SLOTS["position"]] + 1) % FREE_REWIND < 2


class _Pass:
    """Every buffer has exactly the rows of this pass, and shares its memory with no other."""

    def __init__(self, layout, executable, image, values, segments, fence):
        self._layout, self._executable, self._image = layout, executable, image
        self._values, self._segments, self._fence = values, segments, fence
        self._addresses = {
            buffer: fence.copy(buffer.port, values[buffer.port], 4 * values["tokens"] * buffer.width)
            for _, buffer, _ in layout.buffers.values()
            if buffer.port in ("ids", "positions", "marks")
        }

    def run(self, entry, threads):
        layout, fence = self._layout, self._fence
        launches = [(step, launch) for step in layout.plan.entries[entry].steps for launch in layout.launches[step]]
        natives = self._executable.table(entry).schedule.calls.tolist()
        calls = zip(self._image.entries[entry].calls, natives, launches, strict=True)
        with layout.pieces.moved_into(fence):
            for call, native, (step, launch) in calls:
                output, rows = step.output.buffer, self._values[call.space]
                self._once(output, fence.place, f"the output of {call.kernel}", 4 * rows * output.width)
                for segments in self._segment_tables(step, launch):
                    slots = [self._slot(step, launch, rows, x, segments) for x in flattened(launch.arguments)]
                    arguments = fence.integers("the arguments", slots)
                    name = f"{type(launch.kernel).__name__} ({call.kernel})"
                    fence.run(name, NativeCall(*native).function, arguments, threads)
        output = layout.plan.entries[entry].output
        return view(self._addresses[output], self._values[output.space] * output.width, np.float32).tobytes()

    def _once(self, key, make, *arguments):
        if key not in self._addresses:
            self._addresses[key] = make(*arguments)
        return self._addresses[key]

    def _segment_tables(self, step, launch):
        """A ring and a matrix lie the same distance apart in every sequence, so their kernels take one at a time."""
        if isinstance(step, AttentionStep) and not self._image.encoding:
            # Layers that share keys and values have one place in the pages.
            first = self._layout.launches[step][0]
            return [self._once((first.kernel.layout.pool, first.arguments["page_offset"]), self._with_pages, first)]
        if "ring_offset" in launch.arguments:
            return self._segments[:, None]
        return [self._segments]

    def _with_pages(self, launch):
        """Tables that lead to this layer's part of the pages that the pass can see, and to nothing else."""
        fence, segments = self._fence, self._segments.copy()
        pool, offset = launch.kernel.layout.pool, launch.arguments["page_offset"].value
        size = launch.kernel.layout.bytes
        for segment in segments:
            position, rows, pools = segment[[SLOTS["position"], SLOTS["rows"], SLOTS["pools"]]].tolist()
            pools = view(pools, len(self._image.pools), np.int64).tolist()
            pages = view(pools[pool], -(-(position + rows) // PAGE_TOKENS), np.int64).tolist()
            first = max(0, position + 1 - (self._image.pools[pool].reach or position + 1)) // PAGE_TOKENS
            seen = [fence.copy("a page of keys and values", page + offset, size) - offset for page in pages[first:]]
            table = fence.integers("a page table", [0] * first + seen)
            segment[SLOTS["pools"]] = fence.integers("the pools", [table * (n == pool) for n in range(len(pools))])
        return segments

    def _workspace(self, launch, rows):
        """By the launch that writes it."""
        kernel = launch.kernel
        if "partials" in launch.arguments:
            return self._fence.place("attention's partial results", kernel.splitting.bytes)
        tile = tile_for(self._layout.target, kernel.panels)
        return self._fence.place("the staged rows", tile.staged_bytes(rows * len(kernel.source)))

    def _slot(self, step, launch, rows, argument, segments):
        layout, fence, values = self._layout, self._fence, self._values
        if id(argument) in layout.buffers:
            _, buffer, column = layout.buffers[id(argument)]
            return self._addresses[buffer] + 4 * column
        if size := layout.state_bytes.get(id(argument)):
            state = int(segments[0, SLOTS["recurrent"]])
            source = state + 4 * argument.value
            return (self._once(source, fence.copy, "a ring or a layer's matrices", source, size) - state) // 4
        match argument.kind:
            case "integer":
                return argument.value
            case "matrices" | "tables" | "vectors" as kind:
                source = address_of(self._executable.stored[kind]) + argument.value
                return self._once(source, fence.copy, "a weight", source, layout.weight_bytes[kind, argument.value])
            case "arena":
                return self._once((step, "workspace"), self._workspace, launch, rows)
            case "wanted_rows":
                return fence.copy("the wanted rows", values["wanted_rows"], 8 * values["wanted"])
            case "lengths":
                return fence.copy("the texts' lengths", values["lengths"], 8 * len(segments))
            case "shortlist":
                return fence.copy("the shortlist", values["shortlist"], -(-self._image.vocabulary // SHORTLIST_CHUNK))
            case "segments":
                return fence.array("the segments", np.append(len(segments), segments))
        assert not argument.is_pointer, f"{argument} has no guard"
        return values[argument.kind]
