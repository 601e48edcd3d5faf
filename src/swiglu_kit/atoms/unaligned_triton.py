"""A projection of few tokens that reads an unaligned weight in place, with 16-byte loads all the same.

The weight is a series of dense lines: its columns if it is K-major, else its rows. Every `phases`-th line starts
equally far past a 16-byte boundary. So a program takes lines of one phase, loads each from the boundary before it, and
makes up for that shift in the tokens (K-major) or in the columns that it writes.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from swiglu_kit.atoms.blocks_triton import await_previous, settled


@triton.jit
def _shift(start: tensor, stride: tensor, phase: tensor, unit: constexpr) -> tensor:
    """In elements, of which `unit` make 16 bytes. `start` is the shift of the first line."""
    return (start + phase * (stride % unit)) % unit


@triton.jit(do_not_specialize=["start", "stride", "k", "width"])
def arrange_tokens(
    x: tensor,
    x_strides: tl.tuple,
    arranged: tensor,
    start: tensor,
    stride: tensor,
    k: tensor,
    width: tensor,
    k_major: constexpr,
    block: constexpr,
    chained: constexpr,
) -> None:
    """arranged [phases, m, width]: for each phase, the elements of x that its loads meet, and zeros for the rest."""
    unit: constexpr = 128 // x.dtype.element_ty.primitive_bitwidth
    row, phase = tl.program_id(1).to(tl.int64), tl.program_id(2)
    places = tl.program_id(0) * block + tl.arange(0, block)
    depth = places - _shift(start, stride, phase, unit) if k_major else places * tl.num_programs(2) + phase
    await_previous(chained)
    values = tl.load(x + row * x_strides[0] + depth.to(tl.int64) * x_strides[1], (depth >= 0) & (depth < k), 0)
    tl.store(arranged + (phase * tl.num_programs(1) + row) * width + places, values, places < width)


@triton.jit
def _load_lines(
    weight: tensor, stride: tensor, shift: tensor, lines: tensor, places: tensor, count: tensor, length: tensor
) -> tensor:
    """Place p holds element p - shift of its line. Next to a line's ends lie up to 15 bytes of its neighbours."""
    unit: constexpr = 128 // weight.dtype.element_ty.primitive_bitwidth
    pointers = weight + (lines.to(tl.int64) * stride - shift)[:, None] + places[None, :]
    mask = (lines < count)[:, None] & (places < tl.cdiv(length + shift, unit) * unit)[None, :]
    return tl.load(tl.multiple_of(pointers, (16, 16)), mask, 0)


@triton.jit(do_not_specialize=["start", "stride", "m", "k", "n"])
def shifted_linear(
    arranged: tensor,
    weight: tensor,
    sums: tensor,
    sums_width: tensor,
    start: tensor,
    stride: tensor,
    m: tensor,
    k: tensor,
    n: tensor,
    k_major: constexpr,
    precision: constexpr,
    block_n: constexpr,
    chained: constexpr,
) -> None:
    """The `linear.Sums` of x @ weight. The grid's axes are blocks, phases and parts of K.

    Each part is a split, and unless the weight is K-major, so is each phase of it.
    """
    unit: constexpr = 128 // weight.dtype.element_ty.primitive_bitwidth
    block_m: constexpr = arranged.block_shape[1]
    block_k: constexpr = arranged.block_shape[2]
    phase, phases, part = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    row = tl.program_id(0) % tl.cdiv(m, block_m) * block_m
    own = tl.program_id(0) // tl.cdiv(m, block_m) * block_n + tl.arange(0, block_n)
    shift = _shift(start, stride, phase, unit)
    columns, width = (own * phases + phase, k + shift) if k_major else (own - shift, tl.cdiv(k, phases))
    share = tl.cdiv(tl.cdiv(width, block_k), tl.num_programs(2)) * block_k
    await_previous(chained)
    block = tl.zeros((block_n, block_m), sums.dtype.element_ty)
    for depth in range(part * share, tl.minimum(part * share + share, width), block_k):
        tokens = arranged.load([phase, row, depth]).reshape(block_m, block_k).T
        steps = depth + tl.arange(0, block_k)
        if k_major:
            weights = _load_lines(weight, stride, shift, columns, steps, n, k)
            weights = tl.where(((steps >= shift) & (steps < width))[None, :], weights, 0)  # a neighbour may be NaN
        else:
            weights = _load_lines(weight, stride, shift, steps * phases + phase, own, k, n).T
        block = settled(tl.dot(weights, tokens, block, input_precision=precision, out_dtype=block.dtype))
    rows = row + tl.arange(0, block_m)
    split = (part if k_major else part * phases + phase).to(tl.int64)
    places = phase * (sums_width // phases) + own if k_major else columns
    mask = (rows < m)[None, :] & ((columns >= 0) & (columns < n))[:, None]
    tl.store(sums + (split * m + rows)[None, :] * sums_width + places[:, None], block, mask)
