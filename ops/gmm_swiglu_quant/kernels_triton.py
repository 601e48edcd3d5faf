"""The MXFP8 grouped matmul with SwiGLU and per-token INT8, in Triton.

Hopper's matrix unit takes no block scales, and its FP8 dot keeps too few bits. So the tokens are decoded to BF16 once,
and each block of weights in registers on its way into a dot. Both decodes are exact.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from swiglu_kit.atoms.blocks_triton import (
    INTERPRETED,
    await_previous,
    grouped_block,
    settled,
    store_block,
    wide_product,
)
from swiglu_kit.atoms.mxfp8_triton import dealt, decode_e4m3, load_scaled, scaled
from swiglu_kit.atoms.quant_triton import quantize_row
from swiglu_kit.atoms.swiglu_triton import swiglu


@triton.jit
def _larger(a: tensor, b: tensor) -> tensor:
    return tl.maximum(a, b)


@triton.jit
def _group_ends(
    group_list: tensor, experts: tensor, count: tensor, first: tensor, m: tensor, cumsum: constexpr
) -> tensor:
    """Where each expert's group ends in the m rows from `first`: in order and in [0, m], whatever the list holds."""
    entries = tl.load(group_list + experts, (experts >= 0) & (experts < count), 0).to(tl.int64)
    entries = tl.minimum(tl.maximum(entries, 0), first + m)
    if cumsum:
        ends = tl.associative_scan(entries.to(tl.int32), 0, _larger)
    else:
        ends = tl.minimum(tl.cumsum(entries, 0), first + m).to(tl.int32)
    return tl.maximum(ends - first, 0)


@triton.jit
def _halves(block: tensor) -> tuple[tensor, tensor]:
    return block.reshape(2, block.shape[0] // 2, block.shape[1]).permute(1, 2, 0).split()


@triton.jit
def _add_half(total: tensor, codes: tensor, pair: tensor, tokens: tensor, capability: constexpr) -> tensor:
    scales = tl.join(pair.to(tl.uint8), (pair >> 8).to(tl.uint8))
    return tl.dot(scaled(decode_e4m3(codes, capability), scales, tokens.dtype), tokens, total)


@triton.jit
def _products_in_turn(
    x: tensor,
    codes: tensor,
    scales: tl.tuple,
    expert: tensor,
    row: tensor,
    column: tensor,
    k: tensor,
    n: tensor,
    capability: constexpr,
) -> tuple[tensor, tensor]:
    """A block of gate and of up, from K-major weights in steps of 64. Up's are decoded during the gate's dot.

    `scales` is [E, K / 64, 2, n] pairs of codes, and its strides. They go straight to registers a step ahead, which
    spares each step a descriptor's barriers. Each half has its own load: Triton would shuffle one of twice the size.
    """
    block_m: constexpr = x.block_shape[0]
    block_n: constexpr = codes.block_shape[2]
    base, expert_stride, step_stride, half_stride = scales
    pairs = base + expert.to(tl.int64) * expert_stride + tl.minimum(column + tl.arange(0, block_n), n - 1)
    gate_pair, up_pair = tl.load(pairs), tl.load(pairs + half_stride)
    gate = tl.zeros((block_n, block_m), tl.float32)
    up = tl.zeros((block_n, block_m), tl.float32)
    for depth in range(0, k, 64):
        tokens = x.load([row, depth]).T
        gate_codes, up_codes = _halves(codes.load([expert, 0, column, depth]).reshape(2 * block_n, 64))
        ahead = pairs + tl.minimum(depth // 64 + 1, k // 64 - 1).to(tl.int64) * step_stride
        next_gate, next_up = tl.load(ahead), tl.load(ahead + half_stride)
        gate = _add_half(gate, gate_codes, gate_pair, tokens, capability)
        up = settled(_add_half(up, up_codes, up_pair, tokens, capability))
        gate_pair, up_pair = next_gate, next_up
    return gate, up


@triton.jit(do_not_specialize=["first", "m"])
def grouped_swiglu(
    x: tensor,
    weight: tensor,
    weight_scale: tensor,
    scale_pairs: tl.tuple,
    group_list: tensor,
    hidden: tl.tuple,
    count: tensor,
    first: tensor,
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
    The scales come as `weight_scale` or as `scale_pairs`. If both are None, `weight` is from `decode_weights`.
    """
    block_m: constexpr = x.block_shape[0]
    block_k: constexpr = x.block_shape[1]
    block_n: constexpr = weight.block_shape[-2 if k_major else -1]
    blocks_n = tl.cdiv(n, block_n)
    await_previous(chained)
    experts = tl.arange(0, slots)
    starts = _group_ends(group_list, experts - 1, count, first, m, cumsum)
    ends = _group_ends(group_list, experts, count, first, m, cumsum)
    blocks = tl.cdiv(ends - starts, block_m)
    blocks_m = tl.sum(blocks)
    if tl.program_id(0) < blocks_m * blocks_n:
        i, j = grouped_block(tl.program_id(0), blocks_m, blocks_n, group)
        within = i - (tl.cumsum(blocks, 0) - blocks)
        own = (within >= 0) & (within < blocks)
        expert, end = tl.sum(tl.where(own, experts, 0)), tl.sum(tl.where(own, ends, 0))
        row, column = tl.sum(tl.where(own, starts + within * block_m, 0)), j * block_n

        if scale_pairs is not None:
            gate, up = _products_in_turn(x, weight, scale_pairs, expert, row, column, k, n, capability)
        elif weight_scale is None:
            gate, up = _halves(wide_product(x, weight, 2 * expert, row, column, k).T)
        else:
            both = tl.zeros((2 * block_n, block_m), tl.float32)
            for depth in range(0, k, block_k):
                tokens = x.load([row, depth]).T
                weights = load_scaled(weight, weight_scale, expert, depth, column, x.dtype, k_major, capability)
                both = settled(tl.dot(weights if k_major else dealt(weights, False), tokens, both))
            gate, up = _halves(both if k_major else dealt(both, True))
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


@triton.jit(do_not_specialize=["first"])
def quantize_groups(
    hidden: tensor,
    group_list: tensor,
    q: tensor,
    scale: tensor,
    count: tensor,
    first: tensor,
    n: tensor,
    cumsum: constexpr,
    slots: constexpr,
    block: constexpr,
    chained: constexpr,
) -> None:
    """One token to a program. Rows past the last group, which `hidden` leaves unwritten, become zeros."""
    row = tl.program_id(0).to(tl.int64)
    await_previous(chained)
    routed = tl.max(_group_ends(group_list, tl.arange(0, slots), count, first, tl.num_programs(0), cumsum))
    quantize_row(hidden + row * n, 1, row < routed, q + row * n, scale + row, n, block)
