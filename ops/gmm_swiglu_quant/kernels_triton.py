"""The MXFP8 grouped matmul with SwiGLU and per-token INT8, in Triton.

Hopper's matrix unit takes no block scales, and its FP8 dot keeps too few bits. So the tokens are decoded to BF16 once,
and each block of weights in registers on its way into a dot. Both decodes are exact.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from swiglu_kit.atoms.blocks_triton import INTERPRETED, await_previous, grouped_block, settled, store_block
from swiglu_kit.atoms.quant_triton import decode_e4m3, decode_e4m3_pairs, decode_e8m0, quantize_row
from swiglu_kit.atoms.swiglu_triton import swiglu


@triton.jit
def _reordered(block: tensor) -> tensor:
    """Reorders each 16 columns so that the four which a thread feeds to a dot are neighbours in memory: one load.

    Tokens and weights are reordered alike, within their scale's block, so their product stays the same.
    """
    rows: constexpr = block.shape[0]
    depth: constexpr = block.shape[1]
    return block.reshape(rows, depth // 16, 4, 2, 2).permute(0, 1, 3, 2, 4).reshape(rows, depth)


@triton.jit
def _dealt(block: tensor, back: constexpr) -> tensor:
    """Reorders rows so that those which a thread feeds to a dot are neighbours in a [K, N] weight, or undoes that."""
    rows: constexpr = block.shape[0]
    width: constexpr = block.shape[1]
    if back:
        return block.reshape(rows // 64, 4, 2, 8, width).permute(1, 3, 0, 2, 4).reshape(rows, width)
    else:
        return block.reshape(4, 8, rows // 64, 2, width).permute(2, 0, 3, 1, 4).reshape(rows, width)


@triton.jit
def decode_tokens(
    x: tensor,
    x_strides: tl.tuple,
    x_scale: tensor,
    scale_strides: tl.tuple,
    decoded: tensor,
    k: tensor,
    blocks: constexpr,
    capability: constexpr,
    chained: constexpr,
) -> None:
    """decoded = x * x_scale, reordered. A program takes `blocks` blocks of 32 values of one token."""
    parts = tl.cdiv(k, blocks * 32)
    row = (tl.program_id(0) // parts).to(tl.int64)
    block = (tl.program_id(0) % parts * blocks + tl.arange(0, blocks)[:, None]).to(tl.int64)
    depth, mask = block * 32 + tl.arange(0, 32)[None, :], block * 32 < k
    await_previous(chained)
    codes = tl.load(x + row * x_strides[0] + depth * x_strides[1], mask, 0)
    scale_offsets = row * scale_strides[0] + block // 2 * scale_strides[1] + block % 2 * scale_strides[2]
    values = decode_e4m3(codes, capability) * decode_e8m0(tl.load(x_scale + scale_offsets, mask, 0))
    tl.store(decoded + row * k + depth, _reordered(values.to(decoded.dtype.element_ty)), mask)


@triton.jit
def _larger(a: tensor, b: tensor) -> tensor:
    return tl.maximum(a, b)


@triton.jit
def _group_ends(group_list: tensor, experts: tensor, count: tensor, m: tensor, cumsum: constexpr) -> tensor:
    """The row at which each expert's group ends: never decreasing and within [0, m], whatever the list holds."""
    entries = tl.load(group_list + experts, (experts >= 0) & (experts < count), 0).to(tl.int64)
    entries = tl.minimum(tl.maximum(entries, 0), m)
    if cumsum:
        return tl.associative_scan(entries.to(tl.int32), 0, _larger)
    else:
        return tl.minimum(tl.cumsum(entries, 0), m).to(tl.int32)


@triton.jit
def _weights(
    codes: tensor,
    scales: tensor,
    expert: tensor,
    depth: tensor,
    column: tensor,
    dtype: constexpr,
    k_major: constexpr,
    capability: constexpr,
) -> tensor:
    """One expert's scaled weights as [2 * block_n, block_k]: block_n columns of the gate, then the same of the up."""
    rows: constexpr = scales.block_shape[3]
    pairs: constexpr = scales.block_shape[1]
    if k_major:
        values = decode_e4m3(codes.load([expert, 0, column, depth]).reshape(rows, pairs * 64), capability)
    else:
        block = codes.load([expert, 0, depth, column]).permute(0, 2, 1, 3).reshape(pairs * 64, rows)
        values = decode_e4m3_pairs(block, capability).T
    scale = scales.load([expert, depth // 64, 0, 2 * column]).reshape(pairs, rows, 2).permute(1, 0, 2)
    scale = decode_e8m0(scale).to(dtype).reshape(rows, 2 * pairs, 1).broadcast_to(rows, 2 * pairs, 32)
    return _reordered(values).to(dtype) * scale.reshape(rows, pairs * 64)


@triton.jit
def decode_weights(
    weight: tensor, weight_scale: tensor, decoded: tensor, k_major: constexpr, capability: constexpr, chained: constexpr
) -> None:
    """decoded [2E, n, k] = weight * weight_scale, reordered, for experts with so many tokens that this pays."""
    block_n: constexpr = decoded.block_shape[1]
    block_k: constexpr = decoded.block_shape[2]
    depth, column, expert = tl.program_id(0) * block_k, tl.program_id(1) * block_n, tl.program_id(2)
    await_previous(chained)
    block = _weights(weight, weight_scale, expert, depth, column, decoded.dtype, k_major, capability)
    decoded.store([2 * expert, column, depth], block.reshape(2, block_n, block_k))


@triton.jit(do_not_specialize=["m"])
def grouped_swiglu(
    x: tensor,
    weight: tensor,
    weight_scale: tensor,
    group_list: tensor,
    hidden: tl.tuple,
    count: tensor,
    m: tensor,
    k: tensor,
    n: tensor,
    limit: tensor,
    cumsum: constexpr,
    k_major: constexpr,
    slots: constexpr,
    group: constexpr,
    capability: constexpr,
    chained: constexpr,
) -> None:
    """hidden = swiglu(x @ weight[e]) on the rows of each expert e. `slots` is at least their `count`.

    The grid has room for any routing. A program finds the expert of its row block, or that there is none.
    With `weight_scale` None, `weight` comes from `decode_weights`.
    """
    block_m: constexpr = x.block_shape[0]
    block_k: constexpr = x.block_shape[1]
    block_n: constexpr = weight.block_shape[-2 if k_major else -1]
    blocks_n = tl.cdiv(n, block_n)
    await_previous(chained)
    experts = tl.arange(0, slots)
    starts = _group_ends(group_list, experts - 1, count, m, cumsum)
    ends = _group_ends(group_list, experts, count, m, cumsum)
    blocks = tl.cdiv(ends - starts, block_m)
    blocks_m = tl.sum(blocks)
    if tl.program_id(0) < blocks_m * blocks_n:
        i, j = grouped_block(tl.program_id(0), blocks_m, blocks_n, group)
        within = i - (tl.cumsum(blocks, 0) - blocks)
        own = (within >= 0) & (within < blocks)
        expert, end = tl.sum(tl.where(own, experts, 0)), tl.sum(tl.where(own, ends, 0))
        row, column = tl.sum(tl.where(own, starts + within * block_m, 0)), j * block_n

        if weight_scale is None:
            both = tl.zeros((block_m, 2 * block_n), tl.float32)
            for depth in range(0, k, block_k):
                weights = weight.load([2 * expert, column, depth]).reshape(2 * block_n, block_k)
                both = tl.dot(x.load([row, depth]), weights.T, both)
            both = both.T
        else:
            both = tl.zeros((2 * block_n, block_m), tl.float32)
            for depth in range(0, k, block_k):
                tokens = x.load([row, depth]).T
                weights = _weights(weight, weight_scale, expert, depth, column, x.dtype, k_major, capability)
                both = settled(tl.dot(weights if k_major else _dealt(weights, False), tokens, both))
            both = both if k_major else _dealt(both, True)
        gate, up = both.reshape(2, block_n, block_m).permute(1, 2, 0).split()
        rows, columns = row + tl.arange(0, block_m), column + tl.arange(0, block_n)
        store_block(hidden, rows, columns, end, _to_bf16(swiglu(gate, up, "A", limit)).T)


@triton.jit
def _to_bf16(value: tensor) -> tensor:
    if INTERPRETED:  # the interpreter would truncate
        bits = value.to(tl.uint32, bitcast=True)
        rounded = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
        return tl.where(value != value, value, rounded)
    else:
        return value.to(tl.bfloat16)


@triton.jit
def quantize_groups(
    hidden: tensor,
    group_list: tensor,
    q: tensor,
    scale: tensor,
    count: tensor,
    n: tensor,
    cumsum: constexpr,
    slots: constexpr,
    block: constexpr,
    chained: constexpr,
) -> None:
    """One token to a program. Rows past the last group, which `hidden` leaves unwritten, become zeros."""
    row = tl.program_id(0).to(tl.int64)
    await_previous(chained)
    routed = tl.max(_group_ends(group_list, tl.arange(0, slots), count, tl.num_programs(0), cumsum))
    quantize_row(hidden + row * n, 1, row < routed, q + row * n, scale + row, n, block)
