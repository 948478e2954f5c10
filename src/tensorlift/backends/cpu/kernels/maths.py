"""Elementary functions on float32 vectors, accurate to a few units in the last place."""

import math
from collections.abc import Sequence

from tensorlift.backends.cpu.values import I32, Float, Int

# Adding this leaves a float's nearest integer in its lowest bits.
ROUNDER = 1.5 * 2**23
# ln 2 in two parts, the first so short that multiples of it are exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Results below this are flushed to zero, because subnormal numbers are slow on some CPUs.
_EXP_FLOOR = -86.0
# erf(x)/x as a ratio of polynomials in x², fitted for the least relative error up to where erf rounds to 1.
_ERF_END = 3.85
_ERF_RATIO = (
    (1.12837911, 0.187899843, 0.0524799824, 0.00367401936, 0.000285676273, 2.10825783e-06),
    (1.0, 0.499854773, 0.113129839, 0.0147850718, 0.00114552141, 3.87317632e-05),
)


def polynomial(x: Float, coefficients: Sequence[float]) -> Float:
    """Σ coefficients[n]·xⁿ."""
    total = x.fma(coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = total.fma(x, coefficient)
    return total


def _exp_parts(x: Float) -> tuple[Float, Float]:
    """(2ⁿ⁻¹, eʳ − 1) for x = n·ln 2 + r. Halving the power keeps it finite until eˣ itself overflows."""
    x = x.max(_EXP_FLOOR).min(89.0)
    rounded = x.fma(1 / math.log(2), ROUNDER)
    n = rounded - ROUNDER
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    return ((rounded.bits() + 126) << 23).as_float(), r * polynomial(r, [1 / math.factorial(n) for n in range(1, 8)])


def exp(x: Float) -> Float:
    half_power, rest = _exp_parts(x)
    return (x < _EXP_FLOOR).select(0.0, rest.fma(2.0, 2.0) * half_power)


def exp2(x: Float, dtype: str = "float32") -> Float:
    """2ˣ for x ≤ 0, only as accurate as a value of this type needs. It is exactly 0 from −127 down."""
    x = x.max(-127.0)
    rounded = x + (ROUNDER + 127)
    series = [math.log(2) ** n / math.factorial(n) for n in range(7 if dtype == "float32" else 5)]
    return polynomial(x - (rounded - (ROUNDER + 127)), series) * (rounded.bits() << 23).as_float()


def expm1(x: Float) -> Float:
    half_power, rest = _exp_parts(x)
    return half_power.fma(rest, half_power - 0.5) * 2.0


def log(x: Float) -> Float:
    subnormal = x < 2.0**-126
    bits = subnormal.select(x * 2.0**24, x).bits()
    # Split x into 2ⁿ·m with √½ ≤ m < √2, where ln m = 2·artanh((m − 1)/(m + 1)) converges fast.
    biased = (bits + (0x3F800000 - 0x3F3504F3)) >> 23
    m = (bits - ((biased - 127) << 23)).as_float()
    n = (biased - 127).to_float() - subnormal.to_float() * 24.0
    s = (m - 1.0) / (m + 1.0)
    result = n.fma(_LN2_HIGH, n.fma(_LN2_LOW, s * polynomial(s * s, [2 / n for n in (1, 3, 5, 7, 9)])))
    # The square root is NaN below zero, and infinite at infinity.
    return ((x > 0.0) & (x < math.inf)).select(result, x.equals(0.0).select(-math.inf, x.sqrt()))


def log1p(x: Float) -> Float:
    rounded = x + 1.0
    return (rounded.equals(1.0) | x.equals(math.inf)).select(x, log(rounded) * (x / (rounded - 1.0)))


def sigmoid(x: Float) -> Float:
    return 1.0 / (exp(-x) + 1.0)


def tanh(x: Float) -> Float:
    grown = expm1(abs(x).min(10.0) * 2.0)
    return (grown / (grown + 2.0)).with_sign_of(x)


def erf(x: Float) -> Float:
    """GELU takes most of the time that a small encoder spends outside its products, so this needs no exponential."""
    numerator, denominator = (polynomial(x * x, coefficients) for coefficients in _ERF_RATIO)
    return (abs(x) >= _ERF_END).select(x.k.vector(1.0).with_sign_of(x), x * numerator / denominator)


def power(x: Float, exponent: float) -> Float:
    if exponent < 0:
        return 1.0 / power(x, -exponent)
    if exponent == 0:
        return x.k.vector(1.0)
    if exponent == 0.5:
        return x.sqrt()
    if exponent != int(exponent):
        return exp(log(x) * exponent)
    if exponent == 1:
        return x
    even_part = power(x * x, exponent // 2)
    return even_part * x if exponent % 2 else even_part


def maximum(x: Float, y: Float) -> Float:
    """NaN if either is."""
    return y.differs(y).select(y, x.max(y))


def narrowed(x: Float, dtype: str) -> Float | Int:
    """x as memory of this type holds it, rounded to nearest with ties to even."""
    if dtype == "bfloat16":
        return x.k.target.to_bfloat16(x)
    return x.k.target.to_float16(x) if dtype == "float16" else x


def widened(stored: Float | Int, dtype: str) -> Float:
    if isinstance(stored, Float):
        return stored
    return (stored.resized(I32) << 16).as_float() if dtype == "bfloat16" else stored.k.target.from_float16(stored)
