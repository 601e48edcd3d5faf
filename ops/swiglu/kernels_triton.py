"""Elementwise SwiGLU in Triton, on [m, n] matrices with any strides.

Without `up` the kernels compute silu(gate) and its gradient. Contiguous matrices come as one long column. Where its
length may be odd it is `ragged`, and only the last block is masked, so that the others get wide loads.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from swiglu_kit.atoms.blocks_triton import await_previous, load_block, own_block, store_block
from swiglu_kit.atoms.swiglu_triton import swiglu, swiglu_backward


@triton.jit
def _own_block(m: tensor, n: tensor, block_m: constexpr, block_n: constexpr) -> tuple[tensor, tensor, tensor]:
    """This program's rows and columns, and the matrices' height. With `block_m` None they come as one long column."""
    if block_m is None:
        return tl.program_id(0).to(tl.int64) * block_n + tl.arange(0, block_n), tl.arange(0, 1), m.to(tl.int64) * n
    else:
        rows, columns = own_block(n, block_m, block_n)
        return rows, columns, m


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
    ragged: constexpr,
    chained: constexpr,
) -> None:
    """y = silu(gate) * up."""
    rows, columns, height = _own_block(m, n, block_m, block_n)
    await_previous(chained)
    if ragged and tl.program_id(0) + 1 < tl.num_programs(0):
        _forward_block(gate, up, y, limit, variant, rows, columns, None)
    else:
        _forward_block(gate, up, y, limit, variant, rows, columns, height)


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
    ragged: constexpr,
    chained: constexpr,
) -> None:
    """d_gate = dy * up * silu'(gate) and d_up = dy * silu(gate), each unless it is None."""
    rows, columns, height = _own_block(m, n, block_m, block_n)
    await_previous(chained)
    if ragged and tl.program_id(0) + 1 < tl.num_programs(0):
        _backward_block(dy, gate, up, d_gate, d_up, limit, rows, columns, None)
    else:
        _backward_block(dy, gate, up, d_gate, d_up, limit, rows, columns, height)
