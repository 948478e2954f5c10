"""The idioms. Nodes are tried from the outputs inwards, and rules in this order."""

from tensorlift.frontend.rules import attention, conv, experts, linear, norms, rope, softmax, swiglu

RULES = (
    *attention.RULES,
    *conv.RULES,
    *experts.RULES,
    *linear.RULES,
    *norms.RULES,
    *softmax.RULES,
    *rope.RULES,
    *swiglu.RULES,
)
