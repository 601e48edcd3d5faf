"""AT-08, MXFP8 to BF16, on the vector unit of a chip with no FP8 type. Arithmetic takes the INT8 codes apart.

Every FP16 step here is exact, and the vector unit takes FP16 at twice the rate of FP32.
"""

import math

import pypto
from pypto import DT_FP16, CastMode, Tensor

from swiglu_kit.atoms.rows_pypto import fp32

BLOCK = 32  # values that share a scale
_OVERFLOW = 65536  # FP16 ends just below this


def _whole(value: Tensor, mode: CastMode) -> Tensor:
    return pypto.cast(pypto.cast(value, pypto.DT_INT8, mode), DT_FP16)


def _nan_at(value: Tensor, top: float) -> Tensor:
    """NaN where the value is `top`, which alone overflows to infinity here, and 0 for the smaller codes."""
    return value * (_OVERFLOW / top) * 0.0


def block_exponents(scales: Tensor) -> Tensor:
    """log2 of 2^-6, E4M3's smallest normal number, times each E8M0 scale: in FP16, and NaN for byte 255."""
    signed = pypto.cast(scales, DT_FP16)
    byte = signed - _whole(signed * 2.0**-7, CastMode.CAST_FLOOR) * 256.0
    return byte - _nan_at(byte, 255) - (127.0 + 6.0)


def decode(codes: Tensor, exponents: Tensor) -> Tensor:
    """Scaled E4M3 values in BF16, exact within its normal range. The blocks' exponents broadcast against the codes."""
    signed = pypto.cast(codes, DT_FP16) * 2.0**-7
    negative = _whole(signed, CastMode.CAST_FLOOR)  # -1 or 0
    size = (signed - negative) * 16.0  # the exponent field, plus the mantissa field in eighths
    # The field less one, but 0 for field 0. What is left of `size` then has its leading one, unless it is subnormal.
    doublings = _whole(size - 15 / 16, CastMode.CAST_TRUNC)
    mantissa = (size - doublings - _nan_at(size, 15.875)) * (negative * 2.0 + 1.0)
    # One power for both exponents: a scale of 2^-127 is never formed, so it cannot be flushed to zero.
    power = pypto.exp(fp32(doublings + exponents) * math.log(2))
    # The true value has four significant bits, so rounding to BF16 removes exp's error.
    return pypto.cast(fp32(mantissa) * power, pypto.DT_BF16)
