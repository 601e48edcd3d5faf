"""Elementwise SwiGLU in Triton. Inputs are [m, n] with any strides, and outputs contiguous.

Without `up` the kernels compute silu(gate) and its gradient.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from swiglu_kit.atoms.blocks_triton import await_previous, load_block, own_block, store_block
from swiglu_kit.atoms.swiglu_triton import swiglu, swiglu_backward


@triton.jit(do_not_specialize=["m"])
def forward(
    gate: tensor,
    gate_strides: tl.tuple,
    up: tensor,
    up_strides: tl.tuple,
    y: tensor,
    m: tensor,
    n: tensor,
    limit: tensor,
    variant: constexpr,
    block_m: constexpr,
    block_n: constexpr,
    chained: constexpr,
) -> None:
    """y = silu(gate) * up."""
    rows, columns, mask = own_block(m, n, block_m, block_n)
    await_previous(chained)
    gate_block = load_block(gate, gate_strides, rows, columns, mask).to(tl.float32)
    up_block = None if up is None else load_block(up, up_strides, rows, columns, mask).to(tl.float32)
    store_block(y, n, rows, columns, mask, swiglu(gate_block, up_block, variant, limit))


@triton.jit(do_not_specialize=["m"])
def backward(
    dy: tensor,
    dy_strides: tl.tuple,
    gate: tensor,
    gate_strides: tl.tuple,
    up: tensor,
    up_strides: tl.tuple,
    d_gate: tensor,
    d_up: tensor,
    m: tensor,
    n: tensor,
    limit: tensor,
    block_m: constexpr,
    block_n: constexpr,
    chained: constexpr,
) -> None:
    """d_gate = dy * up * silu'(gate) and d_up = dy * silu(gate), each unless it is None."""
    rows, columns, mask = own_block(m, n, block_m, block_n)
    await_previous(chained)
    dy_block = load_block(dy, dy_strides, rows, columns, mask).to(tl.float32)
    gate_block = load_block(gate, gate_strides, rows, columns, mask).to(tl.float32)
    up_block = None if up is None else load_block(up, up_strides, rows, columns, mask).to(tl.float32)
    d_gate_block, d_up_block = swiglu_backward(dy_block, gate_block, up_block, limit)
    store_block(d_gate, n, rows, columns, mask, d_gate_block)
    store_block(d_up, n, rows, columns, mask, d_up_block)
