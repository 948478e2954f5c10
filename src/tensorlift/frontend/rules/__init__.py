"""The idioms. Nodes are tried from the outputs inwards, and rules in this order."""

from tensorlift.frontend.rules import attention, conv, experts, linear, norms, rope, softmax, swiglu

RULES = [rule for module in (attention, conv, experts, linear, norms, softmax, rope, swiglu) for rule in module.RULES]
