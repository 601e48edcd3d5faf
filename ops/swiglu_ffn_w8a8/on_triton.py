"""Launches the Triton kernels: quantise, multiply, activate and quantise, multiply."""

import torch
from torch import Tensor

from swiglu_kit import outputs
from swiglu_kit.backends.triton.ahead import compiled_ahead
from swiglu_kit.backends.triton.launch import launch
from swiglu_kit.backends.triton.layouts import padded, row_major
from swiglu_kit.backends.triton.linear import partial_sums, project
from swiglu_kit.backends.triton.replay import replayed

from . import kernels_triton, tiles


def _quantized(like: Tensor, m: int, n: int) -> tuple[Tensor, Tensor]:
    return padded(like, (m, n), torch.int8), outputs.empty(like, (m,), torch.float32)


@replayed
@compiled_ahead(lambda *tensors: tensors)
def quantize(x: Tensor, q: Tensor, scale: Tensor) -> None:
    m, n = x.shape
    t = tiles.TRITON_QUANTIZE.choose(x.itemsize, m=m, n=n)
    arguments = x, x.stride(), q, q.stride(0), scale, n, t.block
    launch(kernels_triton.quantize, (m,), x.device, *arguments, num_warps=t.warps)


@replayed
@compiled_ahead(lambda x, w13, w13_scale, w2, w2_scale, y, limit: (x, y))
def forward(
    x: Tensor, w13: Tensor, w13_scale: Tensor, w2: Tensor, w2_scale: Tensor, y: Tensor, limit: float | None
) -> None:
    (m, h), i = x.shape, len(w2)
    if m > tiles.TRANSPOSED_ROWS:
        w13, w2 = row_major(w13.T).T, row_major(w2.T).T
    x_q, x_scale = _quantized(x, m, h)
    quantize(x, x_q, x_scale)

    sums = partial_sums(tiles.TRITON_UP.choose(1, m=m, k=h, n=2 * i), x_q, w13)
    hidden, hidden_scale = _quantized(x, m, i)
    t = tiles.TRITON_ACTIVATE.choose(4, m=m, n=i)
    arguments = sums, x_scale, w13_scale.contiguous(), hidden, hidden.stride(0), hidden_scale, i, limit, t.block
    launch(kernels_triton.activate, (m,), x.device, *arguments, num_warps=t.warps)

    project(tiles.TRITON_DOWN.choose(1, m=m, k=i, n=h), hidden, w2, y, scales=(hidden_scale, w2_scale))
