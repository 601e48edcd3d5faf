"""The per-token steps of the W8A8 FFN in Triton, one token to a program. Its matmuls are `atoms.linear_triton`."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from swiglu_kit.atoms.blocks_triton import await_previous
from swiglu_kit.atoms.quant_triton import magnitude, quantize_row, to_int8, token_scale
from swiglu_kit.atoms.swiglu_triton import swiglu


@triton.jit
def quantize(
    x: tensor,
    x_strides: tl.tuple,
    q: tensor,
    q_stride: tensor,
    scale: tensor,
    n: tensor,
    block: constexpr,
    chained: constexpr,
) -> None:
    """scale = amax / 127 and q = round(x / scale), for x [m, n] of any strides."""
    row = tl.program_id(0).to(tl.int64)
    await_previous(chained)
    quantize_row(x + row * x_strides[0], x_strides[1], True, q + row * q_stride, scale + row, n, block)


@triton.jit
def _hidden(
    sums: tensor,
    split_stride: tensor,
    x_scale: tensor,
    w13_scale: tensor,
    columns: tensor,
    n: tensor,
    limit: tensor,
    splits: constexpr,
) -> tensor:
    """Some columns of one token's SwiGLU, from the INT32 partial sums of its product with w13."""
    mask = columns < n
    gate, up = tl.zeros_like(columns), tl.zeros_like(columns)
    for split in tl.static_range(splits):
        gate += tl.load(sums + split * split_stride + columns, mask, 0)
        up += tl.load(sums + split * split_stride + n + columns, mask, 0)
    gate_scale = tl.load(w13_scale + columns, mask, 0.0).to(tl.float32)
    up_scale = tl.load(w13_scale + n + columns, mask, 0.0).to(tl.float32)
    return swiglu(gate.to(tl.float32) * x_scale * gate_scale, up.to(tl.float32) * x_scale * up_scale, "A", limit)


@triton.jit
def activate(
    sums: tensor,
    x_scale: tensor,
    w13_scale: tensor,
    q: tensor,
    q_stride: tensor,
    scale: tensor,
    n: tensor,
    limit: tensor,
    splits: constexpr,
    block: constexpr,
    chained: constexpr,
) -> None:
    """Dequantises INT32 sums [splits, m, 2n], applies SwiGLU and quantises the result.

    The first block of a row stays in registers. Any more are computed twice: for the scale, and to be quantised.
    """
    row = tl.program_id(0).to(tl.int64)
    own, split_stride = sums + row * 2 * n, tl.num_programs(0).to(tl.int64) * 2 * n
    columns = tl.arange(0, block)
    await_previous(chained)
    own_scale = tl.load(x_scale + row)
    first = _hidden(own, split_stride, own_scale, w13_scale, columns, n, limit, splits)
    largest = magnitude(first)
    for start in range(block, n, block):
        more = _hidden(own, split_stride, own_scale, w13_scale, start + columns, n, limit, splits)
        largest = tl.maximum(largest, magnitude(more))
    new_scale = token_scale(largest)
    tl.store(scale + row, new_scale)
    tl.store(q + row * q_stride + columns, to_int8(first, new_scale), columns < n)
    for start in range(block, n, block):
        more = _hidden(own, split_stride, own_scale, w13_scale, start + columns, n, limit, splits)
        tl.store(q + row * q_stride + start + columns, to_int8(more, new_scale), start + columns < n)
