"""From traced PyTorch ops to the canonical graph."""

from tensorlift.frontend.lowering import layout, mixers, own_ops, pointwise, products, reductions, routing
from tensorlift.frontend.lowering.driver import Lowered, lower
