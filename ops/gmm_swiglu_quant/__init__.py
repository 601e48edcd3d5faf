"""MXFP8 grouped matmul, SwiGLU and per-token INT8: the first half of a mixture-of-experts FFN."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from swiglu_kit import arguments, backends, outputs
from swiglu_kit.primitive import primitive

from . import groups
from .mxfp8 import PAIR, check_scale, quantize_mxfp8

__all__ = ["gmm_swiglu_quant", "quantize_mxfp8"]


def gmm_swiglu_quant(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    group_list: Tensor | Sequence[int],
    *,
    group_list_type: str = "counts",
    limit: float | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Each row of x times its expert's weight, then SwiGLU, rounded to BF16 and quantised: int8 [M, N/2], float32 [M].

    x [M, K] and weight [E, K, N] are float8_e4m3fn, with the gate in the first N/2 columns. Their E8M0 scales are
    [M, K/64, 2] and [E, K/64, N, 2], as `quantize_mxfp8` gives them. Rows are sorted by expert, and `group_list` has
    each expert's row count ("counts") or the row at which it ends ("cumsum"). Rows past the last group give zeros.

    A `group_list` on the accelerator is never read back, so it cannot be checked: it is clamped to the rows that exist.
    """
    limit = arguments.check_options(backend, limit)
    arguments.check_choice("group_list_type", group_list_type, ("counts", "cumsum"))
    _check_operands(x, weight, x_scale, weight_scale)
    routing = groups.as_tensor(group_list, weight.shape[0], x.device)
    cumsum = group_list_type == "cumsum"
    if x.dim() == 2:
        return _forward(x, weight, x_scale, weight_scale, routing, cumsum, limit, backend)
    rows = arguments.as_rows("x", x)
    row_scales = x_scale.reshape(rows.shape[0], *x_scale.shape[-2:])
    q, scale = _forward(rows, weight, row_scales, weight_scale, routing, cumsum, limit, backend)
    return q.view(*x.shape[:-1], q.shape[1]), scale.view(x.shape[:-1])


def _check_operands(x: Tensor, weight: Tensor, x_scale: Tensor, weight_scale: Tensor) -> None:
    arguments.check_dtype("x", x, (torch.float8_e4m3fn,))
    arguments.check_dtype("weight", weight, (torch.float8_e4m3fn,))
    k = x.shape[-1] if x.dim() else 0
    if k == 0 or k % PAIR:
        raise ValueError(f"x is {list(x.shape)}; it must be [M, K], with K a positive multiple of {PAIR}")
    if weight.dim() != 3 or weight.shape[1] != k or weight.shape[0] == 0:
        transposed = weight.dim() == 3 and weight.shape[1] != k and weight.shape[2] == k
        raise ValueError(
            f"weight is {list(weight.shape)} but x has {k} columns; it must be [E, {k}, N], with E at least 1"
            + (" (for [E, N, K], pass weight.transpose(1, 2))" if transposed else "")
        )
    arguments.check_merged("weight", weight)
    check_scale("x", x, x_scale, x.dim() - 1)
    check_scale("weight", weight, weight_scale, 1)
    arguments.check_same_device(x=x, weight=weight, x_scale=x_scale, weight_scale=weight_scale)


def _allocate(x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    m, n = x.shape[0], weight.shape[2]
    return outputs.empty(x, (m, n // 2), torch.int8), outputs.empty(x, (m,), torch.float32)


def _compute(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    group_list: Tensor,
    cumsum: bool,
    limit: float | None,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    kernels = backends.load(__name__, backend, x.device)
    if group_list.is_cpu:  # here and not in the public function, where torch.compile has no values to read
        groups.check_values(group_list.tolist(), cumsum, x.shape[0])
        group_list = group_list.to(x.device)
    q, scale = _allocate(x, weight)
    if x.shape[0]:
        x_bytes, weight_bytes = x_scale.view(torch.uint8), weight_scale.view(torch.uint8)
        kernels.forward(x, weight, x_bytes, weight_bytes, group_list, cumsum, q, scale, limit)
    return q, scale


_forward = primitive("gmm_swiglu_quant", _compute, _allocate)
