"""AT-20, tail blocks, in Triton: which block a program takes, and how it reads and writes one."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

INTERPRETED: constexpr = constexpr(triton.knobs.runtime.interpret)


@triton.jit
def load_block(pointer: tensor, strides: tl.tuple, rows: tensor, columns: tensor, mask: tensor) -> tensor:
    """A block of a strided matrix, zero outside the mask. Offsets are 64-bit: tensors pass 2^31 elements."""
    offsets = rows.to(tl.int64)[:, None] * strides[0] + columns.to(tl.int64)[None, :] * strides[1]
    return tl.load(pointer + offsets, mask, 0)


@triton.jit
def store_block(
    pointer: tensor, row_stride: tensor, rows: tensor, columns: tensor, mask: tensor, block: tensor
) -> None:
    """Casts and writes a block of a row-major matrix, unless the pointer is None."""
    if pointer is not None:
        offsets = rows.to(tl.int64)[:, None] * row_stride + columns[None, :]
        tl.store(pointer + offsets, block.to(pointer.dtype.element_ty), mask)


@triton.jit
def own_block(m: tensor, n: tensor, block_m: constexpr, block_n: constexpr) -> tuple[tensor, tensor, tensor]:
    """This program's rows, columns and mask, in a grid of one program for each block of [m, n]."""
    blocks_n = (n - 1) // block_n + 1  # tl.cdiv would overflow just below 2^31
    rows = (tl.program_id(0) // blocks_n).to(tl.int64) * block_m + tl.arange(0, block_m)
    columns = (tl.program_id(0) % blocks_n).to(tl.int64) * block_n + tl.arange(0, block_n)
    return rows, columns, (rows < m)[:, None] & (columns < n)[None, :]


@triton.jit
def grouped_block(index: tensor, blocks_m: tensor, blocks_n: tensor, group: constexpr) -> tuple[tensor, tensor]:
    """Walks `group` row blocks at a time across the columns, so that programs running together share L2."""
    first = index // (group * blocks_n) * group
    height = tl.minimum(blocks_m - first, group)
    within = index % (group * blocks_n)
    return first + within % height, within // height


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
def add_product(
    accumulator: tensor,
    weight: tensor,
    tokens: tensor,
    depth: tensor,
    column: tensor,
    k_major: constexpr,
    precision: constexpr,
) -> tensor:
    """Adds [block_n, block_k] weights times [block_k, block_m] tokens. The descriptor is of [N, K] if `k_major`."""
    weights = weight.load([column, depth]) if k_major else weight.load([depth, column]).T
    accumulator = tl.dot(weights, tokens, accumulator, input_precision=precision, out_dtype=accumulator.dtype)
    if not k_major and weights.dtype.primitive_bitwidth != 16:  # the matrix unit transposes only 16-bit operands
        accumulator = settled(accumulator)
    return accumulator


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


@triton.jit(do_not_specialize=["m"])
def copy(
    source: tensor,
    strides: tl.tuple,
    target: tensor,
    row_stride: tensor,
    m: tensor,
    n: tensor,
    block_m: constexpr,
    block_n: constexpr,
    chained: constexpr,
) -> None:
    """An [m, n] matrix of any strides into a row-major one."""
    rows, columns, mask = own_block(m, n, block_m, block_n)
    await_previous(chained)
    store_block(target, row_stride, rows, columns, mask, load_block(source, strides, rows, columns, mask))
