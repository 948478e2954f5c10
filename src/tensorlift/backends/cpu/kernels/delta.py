"""The gated delta rule: a scan, after which a block's preview can read the state."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.preview import BlockMixer, Token
from tensorlift.backends.cpu.kernels.runs import Runs
from tensorlift.backends.cpu.kernels.scan import ScanKernel
from tensorlift.backends.cpu.kernels.spans import Span
from tensorlift.backends.cpu.matrix import Matrix
from tensorlift.backends.cpu.values import Int, Pointer, Variable


@dataclass(frozen=True)
class DeltaKernel:
    """`heads` says where a token's q, k, v and g lie."""

    scan: ScanKernel
    heads: tuple[tuple[str, Runs], ...]
    scale: float
    decay_history: bool

    name = "gated_delta"

    def emit(
        self,
        k: Kernel,
        segments: Pointer,
        ring_offset: Int,
        states_offset: Int,
        y: Pointer,
        sources: Mapping[str, Pointer],
        direct: Mapping[str, Pointer],
        block: Mapping[str, Pointer],
        preview_weights: Mapping[str, Pointer],
    ) -> None:
        """`block` has the bases of `heads`."""
        keys, values, width = dict(self.heads)["k"], dict(self.heads)["v"], self.scan.sweeps.output_floats
        mixer = BlockMixer(k, keys.size, width, self.scale, self.decay_history) if preview_weights else None
        weighed = Variable(k.index(-1))
        for span, item, state in self.scan.items(k, segments, ring_offset, states_offset, y, sources, direct):
            if mixer:
                with k.when(span.previews):
                    head, left = item * width // values.size, item * width % values.size
                    token = partial(self._token, span, block, head, left)
                    with k.when(weighed.value.differs(own := span.number * len(values) + head)):
                        weighed.value = own
                        mixer.weigh(span.rows, token, **{name: x[head] for name, x in preview_weights.items()})
                    stride = len(values) * values.size
                    mixer.mix(span.rows, token, state, Matrix(y + (span.first_row * stride + item * width), stride))

    def _token(self, span: Span, block: Mapping[str, Pointer], head: Int, left: Int, row: Int) -> Token:
        """Several value heads may share a key head."""
        count = len(dict(self.heads)["v"])
        parts = {name: x.at(block[name], span.first_row + row, head // (count // len(x))) for name, x in self.heads}
        return Token(**parts | {"v": parts["v"] + left})
