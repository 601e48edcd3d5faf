"""AT-20, tail blocks, in Triton: which block a program takes, and how it reads and writes one."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INTERPRETED: constexpr = constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _places(matrix: tl.tuple, rows: tensor, columns: tensor, height: tensor) -> tuple[tensor, tensor]:
    """Addresses in a `layouts.Strided`, and which lie within it: all, if its height is None."""
    # Written as multiples of the unit, the stride and the width let the compiler move that many elements at once.
    stride, width = matrix.row_stride // matrix.unit * matrix.unit, matrix.width // matrix.unit * matrix.unit
    offsets = rows.to(tl.int64)[:, None] * stride + columns.to(tl.int64)[None, :] * matrix.column_stride
    if height is None:
        return matrix.base + offsets, tl.full(offsets.shape, True, tl.int1)
    else:
        return matrix.base + offsets, (rows < height)[:, None] & (columns < width)[None, :]


@triton.jit
def load_block(matrix: tl.tuple, rows: tensor, columns: tensor, height: tensor) -> tensor:
    """A block of a matrix, zero past its edges. Offsets are 64-bit: tensors pass 2^31 elements."""
    pointers, mask = _places(matrix, rows, columns, height)
    return tl.load(pointers, mask, 0)


@triton.jit
def store_block(matrix: tl.tuple, rows: tensor, columns: tensor, height: tensor, block: tensor) -> None:
    """Casts and writes a block of a matrix, unless that is None."""
    if matrix is not None:
        pointers, mask = _places(matrix, rows, columns, height)
        tl.store(pointers, block.to(matrix.base.dtype.element_ty), mask)


@triton.jit
def own_block(n: tensor, block_m: constexpr, block_n: constexpr) -> tuple[tensor, tensor]:
    """This program's rows and columns, in a grid of one program for each block of a matrix of n columns."""
    blocks_n = (n - 1) // block_n + 1  # tl.cdiv would overflow just below 2^31
    rows = (tl.program_id(0) // blocks_n).to(tl.int64) * block_m + tl.arange(0, block_m)
    return rows, (tl.program_id(0) % blocks_n).to(tl.int64) * block_n + tl.arange(0, block_n)


@triton.jit
def grouped_block(index: tensor, blocks_m: tensor, blocks_n: tensor, group: constexpr) -> tuple[tensor, tensor]:
    """Walks `group` row blocks at a time across the columns, so that programs running together share L2."""
    first = index // (group * blocks_n) * group
    height = tl.minimum(blocks_m - first, group)
    within = index % (group * blocks_n)
    return first + within % height, within // height


@triton.jit
def first_row(i: tensor, m: tensor, block_m: constexpr) -> tensor:
    """The last block of rows overlaps the one before: a descriptor is slow to load past an edge."""
    return tl.minimum(i * block_m, tl.maximum(m - block_m, 0))


@triton.jit
def settled(accumulator: tensor) -> tensor:
    """Makes the dot that gave this finish before the loop goes on.

    For a left operand that passes through registers, Triton 3.6's overlapped dots can race and give wrong sums.
    """
    if INTERPRETED:
        return accumulator
    else:
        return tl.inline_asm_elementwise("", "=r,0", [accumulator], accumulator.dtype, is_pure=True, pack=1)


@triton.jit
def load_weights(weight: tensor, depth: tensor, column: tensor, k_major: constexpr) -> tensor:
    """A [block_n, block_k] block. The descriptor is of [N, K] if `k_major`, and else of [K, N]."""
    return weight.load([column, depth]) if k_major else weight.load([depth, column]).T


@triton.jit
def add_product(
    accumulator: tensor, weights: tensor, tokens: tensor, k_major: constexpr, precision: constexpr
) -> tensor:
    """Adds [block_n, block_k] weights times [block_k, block_m] tokens."""
    accumulator = tl.dot(weights, tokens, accumulator, input_precision=precision, out_dtype=accumulator.dtype)
    if not k_major and weights.dtype.primitive_bitwidth != 16:  # the matrix unit transposes only 16-bit operands
        accumulator = settled(accumulator)
    return accumulator


@triton.jit
def wide_product(
    x: tensor, stack: tensor, first: tensor, row: tensor, column: tensor, k: tensor, precision: constexpr = None
) -> tensor:
    """A block of x times matrices `first` and `first + 1` of a [count, N, K] stack, as [block_m, 2 * block_n].

    One load brings a block of both, and one wide dot does the work of two narrow ones.
    """
    block_m: constexpr = x.block_shape[0]
    block_k: constexpr = x.block_shape[1]
    width: constexpr = 2 * stack.block_shape[1]
    both = tl.zeros((block_m, width), tl.int32 if x.dtype == tl.int8 else tl.float32)
    for depth in range(0, k, block_k):
        weights = stack.load([first, column, depth]).reshape(width, block_k).T
        both = tl.dot(x.load([row, depth]), weights, both, input_precision=precision, out_dtype=both.dtype)
    return both


@triton.jit
def load_column(vector: tensor, indices: tensor, size: tensor) -> tensor:
    """Elements of a contiguous vector as an FP32 column, zero past its end or if it is None."""
    if vector is None:
        return 0.0
    else:
        return tl.load(vector + indices, indices < size, 0.0).to(tl.float32)[:, None]


@triton.jit
def store_transposed(matrix: tensor, row: tensor, column: tensor, block: tensor) -> None:
    """Casts and writes a [block_n, block_m] block through a descriptor of [M, N]."""
    matrix.store([row, column], block.to(matrix.dtype).T)


@triton.jit
def await_previous(chained: constexpr) -> None:
    """In every kernel, this must come before any read or write of memory."""
    if chained:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit(do_not_specialize=["source_m", "source_n", "m"])
def copy(
    source: tl.tuple,
    source_m: tensor,
    source_n: tensor,
    target: tl.tuple,
    m: tensor,
    block_m: constexpr,
    block_n: constexpr,
    chained: constexpr,
) -> None:
    """Fills the target's m rows, with zeros past the source's edges."""
    rows, columns = own_block(target.width, block_m, block_n)
    await_previous(chained)
    block = load_block(source, rows, columns, source_m)
    store_block(target, rows, columns, m, tl.where((columns < source_n)[None, :], block, tl.zeros_like(block)))
