"""The kernels of `tensorlift.ops`. Each is launched by a call with the name and keywords of its CPU kernel."""

from tensorlift.backends.gpu.ops.conv import causal_conv, causal_conv_backward
from tensorlift.backends.gpu.ops.delta import gated_delta
from tensorlift.backends.gpu.ops.delta_backward import gated_delta_backward
from tensorlift.backends.gpu.ops.grouped import grouped_matmul, grouped_outer
from tensorlift.backends.gpu.ops.loss import cross_entropy, cross_entropy_backward
from tensorlift.backends.gpu.ops.routing import combine_rows, combine_rows_backward
from tensorlift.backends.gpu.ops.rows import row_op
