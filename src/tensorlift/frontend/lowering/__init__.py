"""From traced PyTorch ops to the canonical graph."""

from tensorlift.frontend.lowering import layout, mixers, own_ops, pointwise, products, reductions, routing, scans
from tensorlift.frontend.lowering.driver import Lowered, Marks, lower
