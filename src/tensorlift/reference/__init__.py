"""Each spec's meaning in float64 NumPy: the oracle for rules and kernels."""

from tensorlift.reference.interpret import apply, evaluate
