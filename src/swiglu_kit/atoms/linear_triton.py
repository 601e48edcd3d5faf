"""AT-09 and AT-22 in Triton: one projection, of floats or of INT8 with scales, whole or split along K."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from swiglu_kit.atoms.blocks_triton import (
    add_product,
    await_previous,
    grouped_block,
    load_column,
    store_block,
)


@triton.jit(do_not_specialize=["m"])
def linear(
    x: tensor,
    weight: tensor,
    x_scale: tensor,
    weight_scale: tensor,
    y: tensor,
    m: tensor,
    k: tensor,
    n: tensor,
    k_major: constexpr,
    precision: constexpr,
    block_n: constexpr,
    group: constexpr,
    chained: constexpr,
) -> None:
    """y = (x @ weight) * x_scale * weight_scale, without the scales if they are None.

    The grid's second axis splits K: y is then [splits, m, n], for a later kernel to add up.
    """
    block_m: constexpr = x.block_shape[0]
    block_k: constexpr = x.block_shape[1]
    i, j = grouped_block(tl.program_id(0), tl.cdiv(m, block_m), tl.cdiv(n, block_n), group)
    share = tl.cdiv(tl.cdiv(k, block_k), tl.num_programs(1)) * block_k
    start = tl.program_id(1) * share
    rows, columns = i * block_m + tl.arange(0, block_m), j * block_n + tl.arange(0, block_n)
    await_previous(chained)
    block = tl.zeros((block_n, block_m), tl.int32 if x.dtype == tl.int8 else tl.float32)
    for depth in range(start, tl.minimum(start + share, k), block_k):
        block = add_product(block, weight, x.load([i * block_m, depth]).T, depth, j * block_n, k_major, precision)
    result = block
    if x_scale is not None:
        result = block.to(tl.float32) * load_column(x_scale, rows, m).T * load_column(weight_scale, columns, n)
    mask = (rows < m)[:, None] & (columns < n)[None, :]
    store_block(y + tl.program_id(1).to(tl.int64) * m * n, n, rows, columns, mask, result.T)


@triton.jit(do_not_specialize=["m"])
def add_splits(
    sums: tensor, bias: tensor, y: tensor, m: tensor, n: tensor, splits: constexpr, block: constexpr, chained: constexpr
) -> None:
    """y = the sum of FP32 sums [splits, m, n], always in the same order, plus the bias unless it is None."""
    row, columns = tl.program_id(1).to(tl.int64), tl.program_id(0) * block + tl.arange(0, block)
    await_previous(chained)
    total = tl.zeros((block,), tl.float32)
    for split in tl.static_range(splits):
        total += tl.load(sums + (split * m + row) * n + columns, columns < n, 0.0)
    if bias is not None:
        total += tl.load(bias + columns, columns < n, 0.0).to(tl.float32)
    tl.store(y + row * n + columns, total.to(y.dtype.element_ty), columns < n)
