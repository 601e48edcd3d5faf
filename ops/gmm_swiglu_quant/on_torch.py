"""The torch backend: the FP32 reference, in steps whose shapes do not depend on the routing, so it is never read."""

import torch
from torch import Tensor

from swiglu_kit.golden.gmm_swiglu_quant import expert, group_offsets
from swiglu_kit.golden.quantize import quantize_int8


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
    m = len(x)
    value = q.new_zeros(m + 1, q.shape[1], dtype=torch.bfloat16)  # the extra row takes the tiles' padding
    with torch.autocast(x.device.type, enabled=False):
        for e, rows in zip(*_row_tiles(group_offsets(group_list, cumsum, m), m), strict=True):
            source = rows.clamp(max=m - 1)
            tile = expert(_take(x, source), _take(weight, e)[0], x_scale[source], weight_scale[e][0], limit)
            value[rows] = tile.bfloat16()
    q[:], scale[:] = quantize_int8(value[:m])


def _take(values: Tensor, index: Tensor) -> Tensor:
    return values.view(torch.uint8)[index].view(values.dtype)  # not every device can index FP8


def _row_tiles(offsets: Tensor, m: int) -> tuple[Tensor, Tensor]:
    """Each tile's expert [T, 1] and rows [T, height], for as many tiles as any routing needs. Padding is row m."""
    experts = len(offsets) - 1
    height = -(-m // experts)
    counts = (offsets.diff() + height - 1) // height
    ends = counts.cumsum(0)
    tile = torch.arange((m + experts * (height - 1)) // height, device=offsets.device)[:, None]
    e = (tile >= ends[:-1]).sum(1, keepdim=True)
    rows = offsets[e] + (tile - (ends - counts)[e]) * height + torch.arange(height, device=offsets.device)
    return e, torch.where(rows < offsets[e + 1], rows, m)
