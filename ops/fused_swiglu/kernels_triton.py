"""Fused SwiGLU in Triton: the forward, and the activation's backward from saved or recomputed gate and up.

The two kernels with matmuls are persistent, and reach their matrices through tensor descriptors. A block is held as
[block_n, block_m], and weights are mostly the left operand: few tokens then waste no rows of the matrix unit.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from swiglu_kit.atoms.blocks_triton import (
    add_product,
    await_previous,
    first_row,
    grouped_block,
    load_block,
    load_column,
    load_weights,
    own_block,
    store_block,
    store_transposed,
    wide_product,
)
from swiglu_kit.atoms.linear_triton import load_sums
from swiglu_kit.atoms.swiglu_triton import for_backward, swiglu, swiglu_backward


@triton.jit
def _project(
    x: tensor,
    w_gate: tensor,
    w_up: tensor,
    up_first: tensor,
    b_gate: tensor,
    b_up: tensor,
    row: tensor,
    column: tensor,
    k: tensor,
    n: tensor,
    k_major: constexpr,
    precision: constexpr,
    block_n: constexpr,
) -> tuple[tensor, tensor]:
    """One block each of (x @ w_gate + b_gate).T and (x @ w_up + b_up).T, from one read of x.

    Unless `up_first` is None, `w_gate` describes both weights as [2, N, K], and `up_first` says in which order.
    """
    block_m: constexpr = x.block_shape[0]
    block_k: constexpr = x.block_shape[1]
    columns = column + tl.arange(0, block_n)
    tokens_left: constexpr = up_first is not None or (block_m >= 64 and block_n > block_m)
    if not tokens_left:
        gate_bias, up_bias = load_column(b_gate, columns, n), load_column(b_up, columns, n)
        gate = tl.zeros((block_n, block_m), tl.float32)
        up = tl.zeros((block_n, block_m), tl.float32)
        for depth in range(0, k, block_k):
            tokens = x.load([row, depth]).T
            gate = add_product(gate, load_weights(w_gate, depth, column, k_major), tokens, k_major, precision)
            up = add_product(up, load_weights(w_up, depth, column, k_major), tokens, k_major, precision)
    elif up_first is None:  # a dot reads least shared memory with the wider operand on its right
        gate = tl.zeros((block_m, block_n), tl.float32)
        up = tl.zeros((block_m, block_n), tl.float32)
        for depth in range(0, k, block_k):
            tokens = x.load([row, depth])
            gate = tl.dot(tokens, load_weights(w_gate, depth, column, k_major).T, gate, input_precision=precision)
            up = tl.dot(tokens, load_weights(w_up, depth, column, k_major).T, up, input_precision=precision)
        gate, up = gate.T, up.T
    else:
        both = wide_product(x, w_gate, 0, row, column, k, precision)
        first, second = both.reshape(block_m, 2, block_n).permute(2, 0, 1).split()
        gate, up = tl.where(up_first != 0, second, first), tl.where(up_first != 0, first, second)
    if tokens_left:  # only now: in this layout a bias takes 32 registers, which the loop cannot spare
        gate_bias, up_bias = load_column(b_gate, columns, n), load_column(b_up, columns, n)
    if b_gate is not None:
        gate += gate_bias
    if b_up is not None:
        up += up_bias
    return gate, up


@triton.jit(do_not_specialize=["m", "up_first"])
def forward(
    x: tensor,
    w_gate: tensor,
    w_up: tensor,
    up_first: tensor,
    b_gate: tensor,
    b_up: tensor,
    m: tensor,
    k: tensor,
    n: tensor,
    y: tensor,
    saved_gate: tensor,
    saved_up: tensor,
    limit: tensor,
    variant: constexpr,
    k_major: constexpr,
    precision: constexpr,
    group: constexpr,
    store_stages: constexpr,
    chained: constexpr,
) -> None:
    """y = silu(x @ w_gate + b_gate) * (x @ w_up + b_up). It also writes gate and up, unless those are None."""
    block_m: constexpr = y.block_shape[0]
    block_n: constexpr = y.block_shape[1]
    blocks_m, blocks_n = tl.cdiv(m, block_m), tl.cdiv(n, block_n)
    await_previous(chained)
    # Flattening loads the next block during this one's epilogue. With two accumulators it makes ptxas serialise dots.
    flatten: constexpr = up_first is not None
    for index in tl.range(
        tl.program_id(0),
        blocks_m * blocks_n,
        tl.num_programs(0),
        num_stages=None if flatten else store_stages,
        flatten=flatten,
    ):
        i, j = grouped_block(index, blocks_m, blocks_n, group)
        row, column = first_row(i, m, block_m), j * block_n
        gate, up = _project(x, w_gate, w_up, up_first, b_gate, b_up, row, column, k, n, k_major, precision, block_n)
        if saved_gate is not None:
            kept_gate, kept_up = for_backward(gate, up, limit)
            store_transposed(saved_gate, row, column, kept_gate)
            store_transposed(saved_up, row, column, kept_up)
        store_transposed(y, row, column, swiglu(gate, up, variant, limit))


@triton.jit(do_not_specialize=["m"])
def activate_sums(
    gate_sums: tl.tuple,
    up_sums: tl.tuple,
    b_gate: tensor,
    b_up: tensor,
    y: tl.tuple,
    saved_gate: tl.tuple,
    saved_up: tl.tuple,
    m: tensor,
    n: tensor,
    limit: tensor,
    variant: constexpr,
    block: constexpr,
    chained: constexpr,
) -> None:
    """The results of `forward`, from the `linear.Sums` of its two products."""
    rows, columns = own_block(n, 1, block)
    await_previous(chained)
    gate, up = load_sums(gate_sums, rows, columns, m), load_sums(up_sums, rows, columns, m)
    if b_gate is not None:
        gate += load_column(b_gate, columns, n).T
    if b_up is not None:
        up += load_column(b_up, columns, n).T
    kept_gate, kept_up = for_backward(gate, up, limit)
    store_block(saved_gate, rows, columns, m, kept_gate)
    store_block(saved_up, rows, columns, m, kept_up)
    store_block(y, rows, columns, m, swiglu(gate, up, variant, limit))


@triton.jit(do_not_specialize=["m", "up_first"])
def backward_recomputed(
    x: tensor,
    w_gate: tensor,
    w_up: tensor,
    up_first: tensor,
    b_gate: tensor,
    b_up: tensor,
    m: tensor,
    k: tensor,
    n: tensor,
    dy: tensor,
    d_gate: tensor,
    d_up: tensor,
    y: tensor,
    sums: tl.tuple,
    limit: tensor,
    k_major: constexpr,
    precision: constexpr,
    group: constexpr,
    store_stages: constexpr,
    chained: constexpr,
) -> None:
    """d_gate and d_up straight from the accumulators of a second forward, and that forward's y unless it is None.

    `sums`, unless None, is FP32 [2 * row blocks, n]: each block's share of db_gate, then of db_up.
    """
    block_m: constexpr = dy.block_shape[0]
    block_n: constexpr = dy.block_shape[1]
    blocks_m, blocks_n = tl.cdiv(m, block_m), tl.cdiv(n, block_n)
    await_previous(chained)
    for index in tl.range(tl.program_id(0), blocks_m * blocks_n, tl.num_programs(0), num_stages=store_stages):
        i, j = grouped_block(index, blocks_m, blocks_n, group)
        row, column = i * block_m, j * block_n
        gate, up = _project(x, w_gate, w_up, up_first, b_gate, b_up, row, column, k, n, k_major, precision, block_n)
        dy_block = dy.load([row, column]).T  # before y, which may be the same memory
        if y is not None:
            store_transposed(y, row, column, swiglu(gate, up, "A", limit))
        d_gate_block, d_up_block = swiglu_backward(dy_block.to(tl.float32), gate, up, limit)
        store_transposed(d_gate, row, column, d_gate_block)
        store_transposed(d_up, row, column, d_up_block)
        if sums is not None:
            _store_sums(sums, i, column + tl.arange(0, block_n), tl.sum(d_gate_block, 1), tl.sum(d_up_block, 1))


@triton.jit
def _store_sums(sums: tl.tuple, i: tensor, columns: tensor, gate_sum: tensor, up_sum: tensor) -> None:
    start = sums.base + i.to(tl.int64) * 2 * sums.row_stride + columns
    tl.store(start, gate_sum, columns < sums.width)
    tl.store(start + sums.row_stride, up_sum, columns < sums.width)


@triton.jit(do_not_specialize=["m"])
def backward_saved(
    dy: tl.tuple,
    gate: tl.tuple,
    up: tl.tuple,
    d_gate: tl.tuple,
    d_up: tl.tuple,
    y: tl.tuple,
    sums: tl.tuple,
    m: tensor,
    n: tensor,
    limit: tensor,
    block_m: constexpr,
    block_n: constexpr,
    steps: constexpr,
    chained: constexpr,
) -> None:
    """The same results from saved gate and up. A program takes `steps` blocks of rows."""
    i, j = grouped_block(tl.program_id(0), tl.cdiv(m, steps * block_m), tl.cdiv(n, block_n), 1)
    columns = j * block_n + tl.arange(0, block_n)
    await_previous(chained)
    gate_sum = tl.zeros((block_m, block_n), tl.float32)
    up_sum = tl.zeros((block_m, block_n), tl.float32)
    for step in range(steps):
        rows = (i * steps + step) * block_m + tl.arange(0, block_m)
        dy_block = load_block(dy, rows, columns, m).to(tl.float32)
        gate_block = load_block(gate, rows, columns, m).to(tl.float32)
        up_block = load_block(up, rows, columns, m).to(tl.float32)
        d_gate_block, d_up_block = swiglu_backward(dy_block, gate_block, up_block, limit)
        store_block(d_gate, rows, columns, m, d_gate_block)
        store_block(d_up, rows, columns, m, d_up_block)
        store_block(y, rows, columns, m, swiglu(gate_block, up_block, "A", limit))
        gate_sum += d_gate_block
        up_sum += d_up_block
    if sums is not None:
        _store_sums(sums, i, columns, tl.sum(gate_sum, 0), tl.sum(up_sum, 0))


@triton.jit(do_not_specialize=["count"])
def add_sums(
    sums: tl.tuple,
    db_gate: tensor,
    db_up: tensor,
    count: tensor,
    n: tensor,
    block_m: constexpr,
    block_n: constexpr,
    chained: constexpr,
) -> None:
    """db_gate and db_up, each unless it is None, from `count` shares of each. The grid's second axis says which."""
    half, columns = tl.program_id(1), tl.program_id(0) * block_n + tl.arange(0, block_n)
    await_previous(chained)
    total = tl.zeros((block_m, block_n), tl.float32)
    for start in tl.range(0, count, block_m, num_stages=4):
        total += load_block(sums, 2 * (start + tl.arange(0, block_m)) + half, columns, 2 * count)
    db = tl.sum(total, 0)
    if db_gate is not None:
        tl.store(db_gate + columns, db.to(db_gate.dtype.element_ty), (columns < n) & (half == 0))
    if db_up is not None:
        tl.store(db_up + columns, db.to(db_up.dtype.element_ty), (columns < n) & (half == 1))
