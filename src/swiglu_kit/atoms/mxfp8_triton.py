"""AT-08, the MXFP8 decode, in Triton. It is exact, and leaves each row in the order that a dot reads fastest."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from swiglu_kit.atoms.blocks_triton import await_previous


@triton.jit
def decode_e4m3(code: tensor, capability: constexpr) -> tensor:
    """uint8 codes as FP32."""
    if capability >= 89:
        return code.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:
        # In FP16's fields the same bits are 2^8 too small, subnormals included.
        wide = code.to(tl.uint16)
        value = ((wide & 0x80) << 8 | (wide & 0x7F) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
        return tl.where(wide & 0x7F == 0x7F, float("nan"), value)


@triton.jit
def decode_e4m3_pairs(codes: tensor, capability: constexpr) -> tensor:
    """The same for a matrix that is then transposed. Triton would first shuffle its bytes into pairs along a column."""
    if capability >= 89:
        even, odd = codes.reshape(codes.shape[0], codes.shape[1] // 2, 2).to(tl.uint16).split()
        convert: constexpr = "{ .reg .b32 both; cvt.rn.f16x2.e4m3x2 both, $2; mov.b32 {$0, $1}, both; }"
        even, odd = tl.inline_asm_elementwise(convert, "=h,=h,h", [even | odd << 8], (tl.float16, tl.float16), True, 1)
        return tl.join(even, odd).reshape(codes.shape).to(tl.float32)
    else:
        return decode_e4m3(codes, capability)


@triton.jit
def decode_e8m0(code: tensor) -> tensor:
    """2^(code - 127) in FP32. The top bit of the mantissa turns 0 into 2^-127, and infinity into NaN."""
    exponent = code.to(tl.int32)
    return (exponent << 23 | tl.where((exponent == 0) | (exponent == 255), 1 << 22, 0)).to(tl.float32, bitcast=True)


@triton.jit
def _reordered(block: tensor) -> tensor:
    """Reorders each 16 columns so that the four which a thread feeds to a dot are neighbours in memory: one load.

    Tokens and weights are reordered alike, within their scale's block, so their product stays the same.
    """
    rows: constexpr = block.shape[0]
    depth: constexpr = block.shape[1]
    return block.reshape(rows, depth // 16, 4, 2, 2).permute(0, 1, 3, 2, 4).reshape(rows, depth)


@triton.jit
def dealt(block: tensor, back: constexpr) -> tensor:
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
def scaled(values: tensor, scales: tensor, dtype: constexpr) -> tensor:
    """Decoded weights [rows, depth], reordered, times their scales' codes: one for each 32 of a row, in any shape."""
    rows: constexpr = values.shape[0]
    blocks: constexpr = values.shape[1] // 32
    scale = decode_e8m0(scales).to(dtype).reshape(rows, blocks, 1).broadcast_to(rows, blocks, 32)
    return _reordered(values).to(dtype) * scale.reshape(values.shape)


@triton.jit
def load_scaled(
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
    return scaled(values, scale, dtype)


@triton.jit
def decode_weights(
    weight: tensor, weight_scale: tensor, decoded: tensor, k_major: constexpr, capability: constexpr, chained: constexpr
) -> None:
    """decoded [2E, n, k] = weight * weight_scale, reordered, for experts with so many tokens that this pays."""
    block_n: constexpr = decoded.block_shape[1]
    block_k: constexpr = decoded.block_shape[2]
    depth, column, expert = tl.program_id(0) * block_k, tl.program_id(1) * block_n, tl.program_id(2)
    await_previous(chained)
    block = load_scaled(weight, weight_scale, expert, depth, column, decoded.dtype, k_major, capability)
    decoded.store([2 * expert, column, depth], block.reshape(2, block_n, block_k))
