"""The W8A8 FFN in Triton: its per-token steps, and the first product with SwiGLU. Plain ones are `linear_triton`'s."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from swiglu_kit.atoms.blocks_triton import (
    await_previous,
    first_row,
    grouped_block,
    load_column,
    store_block,
    wide_product,
)
from swiglu_kit.atoms.linear_triton import load_sums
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
def _activated(
    gate: tensor, up: tensor, x_scale: tensor, w13_scale: tensor, columns: tensor, n: tensor, limit: tensor
) -> tensor:
    """The SwiGLU of INT32 products, as [rows, columns]. Past the last column, zero scales give 0."""
    gate_scale, up_scale = load_column(w13_scale, columns, n).T, load_column(w13_scale + n, columns, n).T
    return swiglu(gate.to(tl.float32) * x_scale * gate_scale, up.to(tl.float32) * x_scale * up_scale, "A", limit)


@triton.jit(do_not_specialize=["m"])
def gated_product(
    x: tensor,
    w13: tensor,
    x_scale: tensor,
    w13_scale: tensor,
    hidden: tl.tuple,
    m: tensor,
    k: tensor,
    n: tensor,
    limit: tensor,
    group: constexpr,
    chained: constexpr,
) -> None:
    """hidden = swiglu(x @ w13 * scales) in FP32, which is half the bytes of the product. w13 is [2, n, k]."""
    block_m: constexpr = x.block_shape[0]
    block_n: constexpr = w13.block_shape[1]
    i, j = grouped_block(tl.program_id(0), tl.cdiv(m, block_m), tl.cdiv(n, block_n), group)
    row, column = first_row(i, m, block_m), j * block_n
    await_previous(chained)
    both = wide_product(x, w13, 0, row, column, k)
    gate, up = both.reshape(block_m, 2, block_n).permute(0, 2, 1).split()
    rows, columns = row + tl.arange(0, block_m), column + tl.arange(0, block_n)
    block = _activated(gate, up, load_column(x_scale, rows, m), w13_scale, columns, n, limit)
    store_block(hidden, rows, columns, m, block)


@triton.jit
def _hidden(sums: tl.tuple, x_scale: tensor, w13_scale: tensor, columns: tensor, n: tensor, limit: tensor) -> tensor:
    """Some columns of this program's token's SwiGLU, from its product with w13."""
    row, m = tl.program_id(0) + tl.arange(0, 1), tl.num_programs(0)
    gate, up = load_sums(sums, row, columns, m), load_sums(sums, row, n + columns, m)
    return _activated(gate, up, x_scale, w13_scale, columns, n, limit).reshape(columns.shape)


@triton.jit
def activate(
    sums: tl.tuple,
    x_scale: tensor,
    w13_scale: tensor,
    q: tensor,
    q_stride: tensor,
    scale: tensor,
    n: tensor,
    limit: tensor,
    block: constexpr,
    chained: constexpr,
) -> None:
    """Dequantises an INT32 product of 2n columns, applies SwiGLU and quantises that.

    The first block of a row stays in registers. Any more are computed twice: for the scale, and to be quantised.
    """
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, block)
    await_previous(chained)
    own_scale = tl.load(x_scale + row)
    first = _hidden(sums, own_scale, w13_scale, columns, n, limit)
    largest = magnitude(first)
    for start in range(block, n, block):
        more = _hidden(sums, own_scale, w13_scale, start + columns, n, limit)
        largest = tl.maximum(largest, magnitude(more))
    new_scale = token_scale(largest)
    tl.store(scale + row, new_scale)
    tl.store(q + row * q_stride + columns, to_int8(first, new_scale), columns < n)
    for start in range(block, n, block):
        more = _hidden(sums, own_scale, w13_scale, start + columns, n, limit)
        tl.store(q + row * q_stride + start + columns, to_int8(more, new_scale), start + columns < n)
