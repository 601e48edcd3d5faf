"""The per-token steps of the W8A8 FFN in Triton, one token to a program. Its matmuls are `atoms.linear_triton`."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from swiglu_kit.atoms.blocks_triton import await_previous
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
def _hidden(sums: tl.tuple, x_scale: tensor, w13_scale: tensor, columns: tensor, n: tensor, limit: tensor) -> tensor:
    """Some columns of this program's token's SwiGLU, from its product with w13. Past the last, zero scales give 0."""
    row, m, mask = tl.program_id(0) + tl.arange(0, 1), tl.num_programs(0), columns < n
    gate = load_sums(sums, row, columns, m).reshape(columns.shape)
    up = load_sums(sums, row, n + columns, m).reshape(columns.shape)
    gate_scale = tl.load(w13_scale + columns, mask, 0.0).to(tl.float32)
    up_scale = tl.load(w13_scale + n + columns, mask, 0.0).to(tl.float32)
    return swiglu(gate.to(tl.float32) * x_scale * gate_scale, up.to(tl.float32) * x_scale * up_scale, "A", limit)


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
