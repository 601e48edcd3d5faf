"""AT-09 and AT-22 in Triton: one projection, of floats or of INT8 with scales, whole or split along K."""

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
)


@triton.jit
def _finished(
    sums: tensor,
    x_scale: tensor,
    weight_scale: tensor,
    add: tl.tuple,
    rows: tensor,
    columns: tensor,
    m: tensor,
    n: tensor,
) -> tensor:
    """A block of sums * x_scale * weight_scale + add, less those that are None."""
    result = sums
    if x_scale is not None:
        result = sums.to(tl.float32) * load_column(x_scale, rows, m) * load_column(weight_scale, columns, n).T
    if add is not None:
        result += load_block(add, rows, columns, m).to(tl.float32)
    return result


@triton.jit(do_not_specialize=["m", "k"])
def linear(
    x: tensor,
    weight: tensor,
    x_scale: tensor,
    weight_scale: tensor,
    add: tl.tuple,
    y: tl.tuple,
    m: tensor,
    k: tensor,
    n: tensor,
    x_k_major: constexpr,
    k_major: constexpr,
    precision: constexpr,
    group: constexpr,
    chained: constexpr,
) -> None:
    """y = (x @ weight) * x_scale * weight_scale + add.

    The grid's second axis splits K: y then has m rows for each split, for a later kernel to add up.
    """
    block_m: constexpr = x.block_shape[0 if x_k_major else 1]
    block_k: constexpr = x.block_shape[1 if x_k_major else 0]
    block_n: constexpr = weight.block_shape[0 if k_major else 1]
    i, j = grouped_block(tl.program_id(0), tl.cdiv(m, block_m), tl.cdiv(n, block_n), group)
    share = tl.cdiv(tl.cdiv(k, block_k), tl.num_programs(1)) * block_k
    start = tl.program_id(1) * share
    row, column = first_row(i, m, block_m) if x_k_major else i * block_m, j * block_n
    await_previous(chained)
    block = tl.zeros((block_n, block_m), tl.int32 if x.dtype == tl.int8 else tl.float32)
    for depth in range(start, tl.minimum(start + share, k), block_k):
        tokens = x.load([row, depth]).T if x_k_major else x.load([depth, row])
        block = add_product(block, load_weights(weight, depth, column, k_major), tokens, k_major, precision)
    rows, columns, above = row + tl.arange(0, block_m), column + tl.arange(0, block_n), tl.program_id(1) * m
    rows = tl.where(rows < i * block_m, m, rows)  # each row is written once, since `add` may be y
    store_block(
        y, above + rows, columns, above + m, _finished(block.T, x_scale, weight_scale, add, rows, columns, m, n)
    )


@triton.jit
def load_sums(sums: tl.tuple, rows: tensor, columns: tensor, m: tensor) -> tensor:
    """A block of a product, from its `linear.Sums`, which are always added in the same order.

    Past the product's last column it is arbitrary.
    """
    places = columns % sums.phases * (sums.width // sums.phases) + columns // sums.phases
    pointers = sums.base + rows.to(tl.int64)[:, None] * sums.width + places[None, :]
    mask = (rows < m)[:, None] & (columns < sums.width)[None, :]
    total = tl.load(pointers, mask, 0)
    for split in tl.static_range(1, sums.splits):
        total += tl.load(pointers + split * m.to(tl.int64) * sums.width, mask, 0)
    return total


@triton.jit(do_not_specialize=["m"])
def add_splits(
    sums: tl.tuple,
    x_scale: tensor,
    weight_scale: tensor,
    add: tl.tuple,
    y: tl.tuple,
    m: tensor,
    n: tensor,
    block: constexpr,
    chained: constexpr,
) -> None:
    """The y of `linear`, from its partial sums."""
    rows, columns = own_block(n, 1, block)
    await_previous(chained)
    total = load_sums(sums, rows, columns, m)
    store_block(y, rows, columns, m, _finished(total, x_scale, weight_scale, add, rows, columns, m, n))
