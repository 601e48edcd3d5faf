"""Per-token INT8, and MXFP8 as the OCP Microscaling specification defines it. Both work along the last dimension."""

import torch
from torch import Tensor

BLOCK = 32  # MXFP8 values that share a scale
_E4M3_MAX, _E4M3_MAX_EXPONENT = 448, 8
_E8M0_NAN, _E4M3_NAN = 255, 0x7F
_NO_FP8_CASTS = ("npu",)  # on an Ascend 910B torch can view FP8, but not cast, copy or fill it


def quantize_int8(value: Tensor) -> tuple[Tensor, Tensor]:
    """scale = amax / 127 and q = round-half-even(value / scale). A row whose scale is 0 or not finite has q = 0."""
    value = value.float()
    amax = value.abs().amax(-1, keepdim=True)
    scale = amax / torch.full_like(amax, 127)  # on a GPU, `/ 127` would multiply by a rounded reciprocal
    q = (value / scale).nan_to_num(0, 0, 0).round().clamp(-127, 127)
    return q.to(torch.int8), scale[..., 0]


def decode_e8m0(scale: Tensor) -> Tensor:
    """2^(byte - 127) in FP32, and NaN for 255."""
    byte = scale.view(torch.uint8).int()
    # The byte is FP32's exponent field. The top bit of the mantissa turns 0 into 2^-127, and infinity into NaN.
    return (byte << 23 | ((byte == 0) | (byte == _E8M0_NAN)).int() << 22).view(torch.float32)


def decode_e4m3(values: Tensor) -> Tensor:
    if values.device.type not in _NO_FP8_CASTS:
        return values.float()
    code = values.view(torch.uint8).int()
    field = (code >> 3 & 15).clamp(min=1)
    size = ((code & 0x7F) - 8 * (field - 1)) * (field + 117 << 23).view(torch.float32)  # steps of 2^(field - 10)
    return torch.where(code > 0x7F, -size, size).masked_fill(code & 0x7F == _E4M3_NAN, torch.nan)


def encode_e4m3(value: Tensor) -> Tensor:
    """FP32 within ±448, or NaN. Ties round to even."""
    if value.device.type not in _NO_FP8_CASTS:
        return value.to(torch.float8_e4m3fn)
    bits = value.view(torch.int32)
    field = ((bits >> 23 & 0xFF) - 120).clamp(1, 15)
    steps = (value.abs() / (field + 117 << 23).view(torch.float32)).round().int()
    code = (steps + 8 * (field - 1)).masked_fill(value.isnan(), _E4M3_NAN) | bits >> 24 & 0x80
    return code.to(torch.uint8).view(torch.float8_e4m3fn)


def quantize_mxfp8(value: Tensor) -> tuple[Tensor, Tensor]:
    """[..., K] as E4M3 values [..., K] and E8M0 bytes [..., K/32]. A block with a NaN or an infinity is all NaN."""
    blocks = value.float().unflatten(-1, (-1, BLOCK))
    exponent = blocks.abs().amax(-1).view(torch.int32) >> 23 & 0xFF  # floor(log2(amax)) + 127
    byte = torch.where(exponent == _E8M0_NAN, _E8M0_NAN, (exponent - _E4M3_MAX_EXPONENT).clamp(min=0)).to(torch.uint8)
    values = (blocks / decode_e8m0(byte)[..., None]).clamp(-_E4M3_MAX, _E4M3_MAX)
    return encode_e4m3(values.flatten(-2)), byte


def dequantize_mxfp8(values: Tensor, scale: Tensor) -> Tensor:
    """E4M3 values [..., K] times their scales [..., K/64, 2], in FP32."""
    blocks = decode_e4m3(values).unflatten(-1, (-1, 2, BLOCK))
    return (blocks * decode_e8m0(scale)[..., None]).flatten(-3)
