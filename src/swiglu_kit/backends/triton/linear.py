"""Launches the projection kernels that the MLP's decode path and the INT8 FFN share."""

from dataclasses import replace

import torch
from torch import Tensor

from swiglu_kit import outputs
from swiglu_kit.atoms import linear_triton
from swiglu_kit.backends.triton.launch import (
    card,
    cdiv,
    descriptor,
    dot_precision,
    launch,
    row_major,
    weight_descriptors,
)
from swiglu_kit.backends.triton.tiles import LinearTiles
from swiglu_kit.tiles import next_power

_SUMMED_COLUMNS = 128


def linear(t: LinearTiles, x: Tensor, weight: Tensor, y: Tensor, scales: tuple[Tensor, Tensor] | None = None) -> None:
    """y = (x @ weight) * scales, into a contiguous y. A y of [splits, M, N] gets partial sums over K."""
    (m, k), n = x.shape, weight.shape[1]
    if x.itemsize == 1 and weight.stride(0) != 1:  # transposed in registers, of which a wide block leaves too few
        t = replace(t, block_n=min(t.block_n, 64), warps=min(t.warps, 4))
    t = t.within(card(x.device).shared_bytes, x.itemsize)
    (described,), k_major = weight_descriptors((weight,), t.block_k, t.block_n)
    launch(
        linear_triton.linear,
        (cdiv(m, t.block_m) * cdiv(n, t.block_n), len(y) if y.dim() == 3 else 1),
        x.device,
        *(descriptor(row_major(x), t.block_m, t.block_k), described),
        *((None, None) if scales is None else (scale.contiguous() for scale in scales)),
        *(y, m, k, n, k_major, dot_precision(x.dtype), t.block_n, t.group),
        num_warps=t.warps,
        num_stages=t.stages,
    )


def partial_sums(t: LinearTiles, x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight in FP32 or INT32 as [splits, M, N]. Few tokens make too few blocks to fill the card, so K is split."""
    (m, k), n = x.shape, weight.shape[1]
    room = t.programs * card(x.device).multiprocessors // (cdiv(next_power(m), t.block_m) * cdiv(n, t.block_n))
    steps = cdiv(k, t.block_k)
    splits = cdiv(steps, cdiv(steps, max(1, min(room, 16))))
    sums = outputs.empty(x, (splits, m, n), torch.float32 if x.is_floating_point() else torch.int32)
    linear(t, x, weight, sums)
    return sums


def add_splits(sums: Tensor, bias: Tensor | None, y: Tensor) -> None:
    splits, m, n = sums.shape
    arguments = sums, None if bias is None else bias.contiguous(), y, m, n, splits, _SUMMED_COLUMNS
    launch(linear_triton.add_splits, (cdiv(n, _SUMMED_COLUMNS), m), y.device, *arguments, num_warps=1)
