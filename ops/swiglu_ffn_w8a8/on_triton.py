"""Launches the Triton kernels: quantise, multiply, activate and quantise, multiply."""

import torch
from torch import Tensor

from swiglu_kit import outputs
from swiglu_kit.backends.triton.ahead import compiled_ahead
from swiglu_kit.backends.triton.launch import card, cdiv, launch
from swiglu_kit.backends.triton.layouts import describable, descriptor, padded, row_major, strided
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


def _gated_product(x: Tensor, halves: Tensor, x_scale: Tensor, w13_scale: Tensor, limit: float | None) -> Tensor:
    m, (_, n, k) = len(x), halves.shape
    t = tiles.TRITON_GATED.choose(1, m=m, k=k, n=n).within(card(x.device).shared_bytes, 1)
    hidden = padded(x, (m, n), torch.float32)
    launch(
        kernels_triton.gated_product,
        (cdiv(m, t.block_m) * cdiv(n, t.block_n),),
        x.device,
        *(descriptor(x, t.block_m, t.block_k), descriptor(halves, 2, t.block_n, t.block_k)),
        *(x_scale, w13_scale, strided(hidden), m, k, n, limit, t.group),
        num_warps=t.warps,
        num_stages=t.stages,
        launch_pdl=t.starts_early(),
    )
    return hidden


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

    (hidden, hidden_scale), w13_scale = _quantized(x, m, i), w13_scale.contiguous()
    if tiles.GatedProductTiles.suit(m, h, i) and describable(halves := w13.T.unflatten(0, (2, i))):
        quantize(_gated_product(x_q, halves, x_scale, w13_scale, limit), hidden, hidden_scale)
    else:
        sums = partial_sums(tiles.TRITON_UP.choose(1, m=m, k=h, n=2 * i), x_q, w13)
        t = tiles.TRITON_ACTIVATE.choose(4, m=m, n=i)
        arguments = sums, x_scale, w13_scale, hidden, hidden.stride(0), hidden_scale, i, limit, t.block
        launch(kernels_triton.activate, (m,), x.device, *arguments, num_warps=t.warps)

    project(tiles.TRITON_DOWN.choose(1, m=m, k=i, n=h), hidden, w2, y, scales=(hidden_scale, w2_scale))
