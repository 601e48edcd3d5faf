"""Per-token INT8 quantisation and dequantisation in PyPTO."""

import pypto
from pypto import Tensor

from swiglu_kit.atoms.rows_pypto import fp32

# A smaller scale has so few digits that q could pass 127. No 16-bit row has one, but for a row of zeros.
_LEAST_SCALE = 2.0**-141


def quantize(value: Tensor) -> tuple[Tensor, Tensor]:
    """AT-05: FP32 [M, N] as INT8 q = round-half-even(value / scale) and FP32 scale = amax / 127, [M, 1]."""
    amax = pypto.amax(pypto.abs(value), -1, True)
    scale = amax / (amax * 0.0 + 127.0)  # by a tensor: dividing by a scalar may multiply by its rounded reciprocal
    steps = value / pypto.maximum(scale, _LEAST_SCALE)  # a zero row gives 0, not 0/0
    # There is no cast from FP32 to INT8, so the way leads through FP16, after rounding.
    rounded = pypto.cast(pypto.cast(steps, pypto.DT_INT32, pypto.CastMode.CAST_RINT), pypto.DT_FP16)
    return pypto.cast(rounded, pypto.DT_INT8), scale


def dequantize(product: Tensor, row_scale: Tensor, column_scale: Tensor) -> Tensor:
    """AT-06: an INT32 product [M, N] times its operands' scales, [M, 1] and [1, N], in FP32."""
    return fp32(product) * row_scale * fp32(column_scale)
