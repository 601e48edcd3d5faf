"""Elementwise SwiGLU in Triton, on [m, n] matrices with any strides.

Without `up` the kernels compute silu(gate) and its gradient.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from swiglu_kit.atoms.blocks_triton import await_previous, load_block, own_block, store_block
from swiglu_kit.atoms.swiglu_triton import swiglu, swiglu_backward


@triton.jit
def _on_own_block(
    body: constexpr, operands: tl.tuple, m: tensor, n: tensor, block_m: constexpr, block_n: constexpr
) -> None:
    """With `block_m` None all matrices are contiguous, and count as one column: odd widths then get wide loads too."""
    if block_m is None:
        start, size = tl.program_id(0).to(tl.int64) * block_n, m.to(tl.int64) * n
        rows, column = start + tl.arange(0, block_n), tl.arange(0, 1)
        if start + block_n <= size:
            body(*operands, rows, column, None)
        else:
            body(*operands, rows, column, size)
    else:
        rows, columns = own_block(n, block_m, block_n)
        body(*operands, rows, columns, m)


@triton.jit
def _forward_block(
    gate: tl.tuple,
    up: tl.tuple,
    y: tl.tuple,
    limit: tensor,
    variant: constexpr,
    rows: tensor,
    columns: tensor,
    m: tensor,
) -> None:
    gate_block = load_block(gate, rows, columns, m).to(tl.float32)
    up_block = None if up is None else load_block(up, rows, columns, m).to(tl.float32)
    store_block(y, rows, columns, m, swiglu(gate_block, up_block, variant, limit))


@triton.jit(do_not_specialize=["m"])
def forward(
    gate: tl.tuple,
    up: tl.tuple,
    y: tl.tuple,
    limit: tensor,
    variant: constexpr,
    m: tensor,
    n: tensor,
    block_m: constexpr,
    block_n: constexpr,
    chained: constexpr,
) -> None:
    """y = silu(gate) * up."""
    await_previous(chained)
    _on_own_block(_forward_block, (gate, up, y, limit, variant), m, n, block_m, block_n)


@triton.jit
def _backward_block(
    dy: tl.tuple,
    gate: tl.tuple,
    up: tl.tuple,
    d_gate: tl.tuple,
    d_up: tl.tuple,
    limit: tensor,
    rows: tensor,
    columns: tensor,
    m: tensor,
) -> None:
    dy_block = load_block(dy, rows, columns, m).to(tl.float32)
    gate_block = load_block(gate, rows, columns, m).to(tl.float32)
    up_block = None if up is None else load_block(up, rows, columns, m).to(tl.float32)
    d_gate_block, d_up_block = swiglu_backward(dy_block, gate_block, up_block, limit)
    store_block(d_gate, rows, columns, m, d_gate_block)
    store_block(d_up, rows, columns, m, d_up_block)


@triton.jit(do_not_specialize=["m"])
def backward(
    dy: tl.tuple,
    gate: tl.tuple,
    up: tl.tuple,
    d_gate: tl.tuple,
    d_up: tl.tuple,
    limit: tensor,
    m: tensor,
    n: tensor,
    block_m: constexpr,
    block_n: constexpr,
    chained: constexpr,
) -> None:
    """d_gate = dy * up * silu'(gate) and d_up = dy * silu(gate), each unless it is None."""
    await_previous(chained)
    _on_own_block(_backward_block, (dy, gate, up, d_gate, d_up, limit), m, n, block_m, block_n)
