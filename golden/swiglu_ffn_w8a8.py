"""A SwiGLU FFN with INT8 weights, and activations quantised per token before each matmul. x is [M, H]."""

import torch
from torch import Tensor

from .quantize import quantize_int8
from .swiglu import swiglu

_EXACT_DEPTH = 1024  # this many INT8 products sum to at most 2^24, which FP32 holds exactly


def int_matmul(a: Tensor, b: Tensor) -> Tensor:
    """The exact INT32 product of INT8 matrices. torch has no integer matmul for every device and shape."""
    total = torch.zeros(a.shape[0], b.shape[1], dtype=torch.int32, device=a.device)
    for a_part, b_part in zip(a.split(_EXACT_DEPTH, 1), b.split(_EXACT_DEPTH, 0), strict=True):
        total += (a_part.float() @ b_part.float()).int()
    return total


def quantized_linear(x: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
    q, scale = quantize_int8(x)
    return int_matmul(q, weight).float() * scale[:, None] * weight_scale.float()


def swiglu_ffn_w8a8(
    x: Tensor, w13: Tensor, w13_scale: Tensor, w2: Tensor, w2_scale: Tensor, limit: float | None = None
) -> Tensor:
    gate, up = quantized_linear(x, w13, w13_scale).chunk(2, -1)
    return quantized_linear(swiglu(gate, up, limit), w2, w2_scale)
