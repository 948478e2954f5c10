"""From traced PyTorch ops to the canonical graph."""

from tensorlift.frontend.lowering import layout, pointwise, reductions
from tensorlift.frontend.lowering.driver import Lowered, lower

__all__ = ["Lowered", "layout", "lower", "pointwise", "reductions"]
