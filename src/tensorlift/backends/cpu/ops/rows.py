"""Any formulas over arrays [rows, cols]: both passes of SwiGLU, the norms and softmax."""

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.formulas import RowEmitter
from tensorlift.backends.cpu.ops.arrays import Array
from tensorlift.backends.cpu.values import Float
from tensorlift.plan.formula import Outputs

# Unless a fold needs all of a long row, threads share it in pieces of this many elements.
_PIECE = 4096


def row_op(k: Kernel, outputs: Outputs, **operands: Array | Float | None) -> None:
    """The operands are the outputs and their inputs. An input [cols] or a number is the same for every row.

    Of an output that is summed over the rows, each thread adds to its own row.
    """
    arrays = {name: x for name, x in operands.items() if isinstance(x, Array)}
    numbers = {name: x for name, x in operands.items() if isinstance(x, Float)}
    written = [name for name in outputs.formulas if name in arrays]
    formula = outputs.joined(written)
    rows, cols = next(arrays[x].shape for x in formula.inputs if x in arrays and len(arrays[x].shape) == 2)
    pieces = 1 if formula.has_folds else cols.ceil_div(_PIECE)
    for item in k.share(rows * pieces):
        row, left = item // pieces, item % pieces * _PIECE
        width = cols if formula.has_folds else (cols - left).min(_PIECE)
        starts = {
            name: (x.base if len(x.shape) == 1 else x.at(k.thread if name in outputs.summed else row)) + left
            for name, x in arrays.items()
        }
        spare = next((starts[x] for x in written if starts[x].dtype == "float32" and x not in outputs.summed), None)
        values = RowEmitter(k, formula, starts | numbers, width, spare)
        for lanes in k.vectors(width):
            for name, value in zip(written, values.outputs(lanes), strict=True):
                starts[name][lanes] = starts[name][lanes] + value if name in outputs.summed else value
