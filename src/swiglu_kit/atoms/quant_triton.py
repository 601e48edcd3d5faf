"""AT-05, per-token INT8, in Triton."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from swiglu_kit.atoms.blocks_triton import INTERPRETED

# Added to a small FP32 value, it rounds that to a whole number, ties to even, which the lowest bits then hold.
_ROUNDER: constexpr = constexpr(1.5 * 2**23)


@triton.jit
def magnitude(value: tensor) -> tensor:
    """The largest |value| as FP32 bits. Compared as integers, NaN is the largest: `tl.max` on floats would drop it."""
    return tl.max(value.to(tl.int32, bitcast=True) & 0x7FFFFFFF)


@triton.jit
def token_scale(largest: tensor) -> tensor:
    """amax / 127, from `magnitude`."""
    return tl.div_rn(largest.to(tl.float32, bitcast=True), 127.0)


@triton.jit
def _quotient(value: tensor, scale: tensor) -> tensor:
    """value / scale, correctly rounded: a product with the reciprocal, mended by its exact remainder."""
    if INTERPRETED:  # its fma rounds twice
        return value / scale
    else:
        lift = tl.where(scale < 2.0**-64, 2.0**64, 1.0)  # keeps the reciprocal finite and the remainder normal
        value, scale = value * lift, scale * lift
        reciprocal = tl.div_rn(1.0, scale)
        estimate = value * reciprocal
        return tl.fma(tl.fma(-estimate, scale, value), reciprocal, estimate)


@triton.jit
def to_int8(value: tensor, scale: tensor) -> tensor:
    """round-half-even(value / scale), or 0 where the scale is 0 or not finite."""
    rounded = tl.minimum(tl.maximum(_quotient(value, scale), -127.0), 127.0) + _ROUNDER
    usable = (scale > 0.0) & (scale < float("inf"))
    return (rounded.to(tl.int32, bitcast=True) & tl.where(usable, 0xFF, 0)).to(tl.int8)


@triton.jit
def _load_row(row: tensor, stride: tensor, columns: tensor, mask: tensor) -> tensor:
    return tl.load(row + columns.to(tl.int64) * stride, mask, 0.0).to(tl.float32)


@triton.jit
def quantize_row(
    row: tensor, stride: tensor, present: tensor, q: tensor, scale: tensor, n: tensor, block: constexpr
) -> None:
    """Writes one token's q and scale: zeros unless it is `present`. Columns past the first block are read twice."""
    columns = tl.arange(0, block)
    first = _load_row(row, stride, columns, (columns < n) & present)
    largest = magnitude(first)
    for start in range(block, n, block):
        more = _load_row(row, stride, start + columns, (start + columns < n) & present)
        largest = tl.maximum(largest, magnitude(more))
    own_scale = token_scale(largest)
    tl.store(scale, own_scale)
    tl.store(q + columns, to_int8(first, own_scale), columns < n)
    for start in range(block, n, block):
        more = _load_row(row, stride, start + columns, (start + columns < n) & present)
        tl.store(q + start + columns, to_int8(more, own_scale), start + columns < n)
