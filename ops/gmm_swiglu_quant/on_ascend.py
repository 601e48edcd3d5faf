"""Launches the PyPTO kernel of the chip at hand."""

import torch
from torch import Tensor

from swiglu_kit.backends.ascend import Kernel, chip_of
from swiglu_kit.backends.ascend.kernel import MAX_ELEMENTS
from swiglu_kit.golden.gmm_swiglu_quant import group_offsets
from swiglu_kit.golden.quantize import BLOCK

from . import tiles

_910B = Kernel(__package__, "forward", outputs=("q", "scale"), by_row=(), multiplied=("x", "weight"))
_950 = Kernel(__package__, "forward_950", outputs=("q", "scale"), by_row=(), multiplied=("x", "weight"), chip="950")


def _as_fp8(x: Tensor, stored: Tensor, x_scale: Tensor, weight_scale: Tensor, k_major: bool) -> dict[str, Tensor]:
    return {
        "x": x,
        "weight": stored.flatten(0, 1),
        "x_scale": x_scale.contiguous().view(torch.float8_e8m0fnu),
        "weight_scale": weight_scale.contiguous().flatten(0, 1).view(torch.float8_e8m0fnu),
    }


def _as_codes(x: Tensor, stored: Tensor, x_scale: Tensor, weight_scale: Tensor, k_major: bool) -> dict[str, Tensor]:
    n = weight_scale.shape[2]
    return {
        "x": x.view(torch.int8).reshape(-1, BLOCK),
        "weight": stored.view(torch.int8).reshape((-1, BLOCK) if k_major else (-1, BLOCK, n)),
        "x_scale": x_scale.view(torch.int8).reshape(-1, 1),
        "weight_scale": weight_scale.view(torch.int8).reshape(-1, 2 * n),
    }


def forward(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    group_list: Tensor,
    cumsum: bool,
    q: Tensor,
    scale: Tensor,
    limit: float | None,
) -> None:
    m, (e, k, n) = len(x), weight.shape
    if chip_of(x.device) == "950":
        kernel, arrange, chosen = _950, _as_fp8, tiles.ASCEND_950.choose(1, e=e, m=m, k=k, n=n)
    else:
        kernel, arrange, chosen = _910B, _as_codes, tiles.ASCEND_FORWARD.choose(2, e=e, m=m, k=k, n=n)
    k_major = weight.stride(1) == 1
    stored = weight.mT if k_major else weight
    offsets = group_offsets(group_list, cumsum, m).int()
    step = max(1, MAX_ELEMENTS // (k * n))
    for first in range(0, e, step):
        experts, bounds = slice(first, first + step), offsets[first : first + step + 1]
        zeros_end = bounds[-1:] if first + step < e else bounds.new_full((1,), m)
        kernel(
            **arrange(x, stored[experts], x_scale, weight_scale[experts], k_major),
            offsets=torch.cat([bounds, zeros_end]),
            q=q,
            scale=scale[:, None],
            tiles=chosen,
            k_major=k_major,
            limit=limit,
        )
