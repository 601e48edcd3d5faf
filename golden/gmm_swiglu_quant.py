"""MXFP8 grouped matmul, SwiGLU, BF16 rounding and per-token INT8. x is [M, K] and weight [E, K, N]."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .quantize import dequantize_mxfp8, quantize_int8
from .swiglu import swiglu


def group_offsets(group_list: Tensor, cumsum: bool, rows: int) -> Tensor:
    """E + 1 row offsets from 0. Whatever the list holds, they never decrease and lie within [0, rows]."""
    entries = group_list.long().clamp(0, rows)
    ends = entries.cummax(0).values if cumsum else entries.cumsum(0).clamp(max=rows)
    return torch.nn.functional.pad(ends, (1, 0))


def expert(x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor, limit: float | None) -> Tensor:
    """One expert's SwiGLU in FP32: the first half of the columns is the gate."""
    product = dequantize_mxfp8(x, x_scale) @ dequantize_mxfp8(weight.T, weight_scale.transpose(0, 1)).T
    gate, up = product.chunk(2, -1)
    return swiglu(gate, up, limit)


def gmm_swiglu(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    group_list: Tensor | Sequence[int],
    group_list_type: str = "counts",
    limit: float | None = None,
) -> Tensor:
    """The FP32 result before it is rounded and quantised. Rows past the last group are zero."""
    offsets = group_offsets(torch.as_tensor(group_list), group_list_type == "cumsum", len(x)).tolist()
    value = torch.zeros(len(x), weight.shape[2] // 2, dtype=torch.float32, device=x.device)
    for e in range(len(weight)):
        if offsets[e] < offsets[e + 1]:
            rows = slice(offsets[e], offsets[e + 1])
            value[rows] = expert(x[rows], weight[e], x_scale[rows], weight_scale[e], limit)
    return value


def gmm_swiglu_quant(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    group_list: Tensor | Sequence[int],
    group_list_type: str = "counts",
    limit: float | None = None,
) -> tuple[Tensor, Tensor]:
    return quantize_int8(gmm_swiglu(x, weight, x_scale, weight_scale, group_list, group_list_type, limit).bfloat16())
