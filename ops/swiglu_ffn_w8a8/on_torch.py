"""The torch backend: the reference, cast once."""

import torch
from torch import Tensor

from swiglu_kit.golden.quantize import quantize_int8
from swiglu_kit.golden.swiglu_ffn_w8a8 import swiglu_ffn_w8a8


def forward(
    x: Tensor, w13: Tensor, w13_scale: Tensor, w2: Tensor, w2_scale: Tensor, y: Tensor, limit: float | None
) -> None:
    with torch.autocast(x.device.type, enabled=False):
        y.copy_(swiglu_ffn_w8a8(x, w13, w13_scale, w2, w2_scale, limit))


def quantize(x: Tensor, q: Tensor, scale: Tensor) -> None:
    q[:], scale[:] = quantize_int8(x)
