"""Launches the Triton kernels: decode the tokens, multiply and activate, quantise."""

from typing import Any

import torch
from torch import Tensor

from swiglu_kit import outputs
from swiglu_kit.atoms import mxfp8_triton
from swiglu_kit.backends.triton.ahead import compiled_ahead
from swiglu_kit.backends.triton.launch import card, cdiv, even_chunks, launch
from swiglu_kit.backends.triton.layouts import descriptor, row_major, strided
from swiglu_kit.backends.triton.replay import replayed
from swiglu_kit.tiles import next_power

from . import kernels_triton, tiles

_DECODED_BLOCKS = 64
_DECODED_K, _DECODED_N = 128, 64


def _by_halves(weight_scale: Tensor) -> Tensor:
    """[E, K / 64, 2, N]: with the halves as an axis of their own, one load brings the gate's and the up's share."""
    return row_major(weight_scale.unflatten(2, (2, -1)).flatten(3))


def _codes(weight: Tensor, block_k: int, block_n: int) -> tuple[Any, bool]:
    """Their descriptor, by halves too, and whether they are K-major."""
    halves, k_major = weight.view(torch.uint8).unflatten(2, (2, -1)).transpose(1, 2), weight.stride(1) == 1
    codes, block = (halves.mT, (block_n, block_k)) if k_major else (halves, (block_k, block_n))
    return descriptor(row_major(codes), 1, 2, *block), k_major


def _scales(weight_scale: Tensor, block_k: int, block_n: int) -> Any:
    return descriptor(_by_halves(weight_scale), 1, block_k // 64, 2, 2 * block_n)


def _decoded(weight: Tensor, weight_scale: Tensor, dtype: torch.dtype) -> Tensor:
    (count, k, _), n, device = weight.shape, weight.shape[2] // 2, weight.device
    decoded = outputs.empty(weight, (2 * count, n, k), dtype)
    (codes, k_major), scales = _codes(weight, _DECODED_K, _DECODED_N), _scales(weight_scale, _DECODED_K, _DECODED_N)
    arguments = codes, scales, descriptor(decoded, 2, _DECODED_N, _DECODED_K), k_major, card(device).capability
    launch(mxfp8_triton.decode_weights, (cdiv(k, _DECODED_K), cdiv(n, _DECODED_N), count), device, *arguments)
    return decoded


def _prepared(weight: Tensor, weight_scale: Tensor, m: int, dtype: torch.dtype) -> tuple[Any, tuple[Any, ...], bool]:
    """The tiles of `grouped_swiglu` for m tokens, its three arguments for the weights, and their order."""
    (count, k, n), shared_bytes = weight.shape, card(weight.device).shared_bytes
    shape = {"m": cdiv(m, count), "k": k, "n": n}
    if shape["m"] > tiles.DECODED_ROWS:
        t = tiles.TRITON_DECODED.choose(dtype.itemsize, **shape).within(shared_bytes, dtype.itemsize)
        return t, (descriptor(_decoded(weight, weight_scale, dtype), 2, t.block_n, t.block_k), None, None), True
    t = tiles.TRITON_GROUPED.choose(1, **shape)
    t = (t if weight.stride(1) == 1 else t.for_n_major()).within(shared_bytes, 1)
    codes, k_major = _codes(weight, t.block_k, t.block_n)
    if k_major and t.takes_halves_in_turn():
        pairs = _by_halves(weight_scale).view(torch.uint16)
        return t, (codes, None, (pairs, *pairs.stride()[:3])), True
    return t, (codes, _scales(weight_scale, t.block_k, t.block_n), None), k_major


@replayed
@compiled_ahead(lambda x, weight, x_scale, weight_scale, group_list, cumsum, q, scale, limit: (x, x_scale, q, scale))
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
    (count, k, _), (m, n), device = weight.shape, q.shape, x.device
    gpu, groups, slots = card(device), group_list.contiguous(), next_power(count)
    # Triton's interpreter cannot multiply BF16, and FP32 holds the same values.
    dtype = torch.bfloat16 if gpu.capability else torch.float32
    t, weights, k_major = _prepared(weight, weight_scale, m, dtype)
    quantizing = tiles.TRITON_QUANTIZE.choose(2, m=m, n=n)
    step = even_chunks(m, tiles.CHUNK_BYTES // ((k + n) * dtype.itemsize))
    tokens, hidden = (outputs.empty(x, (min(step, m), width), dtype) for width in (k, n))
    for first in range(0, m, step):
        rows, height = slice(first, first + step), min(step, m - first)
        launch(
            mxfp8_triton.decode_tokens,
            (height * cdiv(k, 32 * _DECODED_BLOCKS),),
            device,
            *(x.view(torch.uint8)[rows], x.stride(), x_scale[rows], x_scale.stride()),
            *(tokens, k, _DECODED_BLOCKS, gpu.capability),
        )
        most_blocks = min(height, height // t.block_m + count)  # each group may end in a partial block
        launch(
            kernels_triton.grouped_swiglu,
            (most_blocks * cdiv(n, t.block_n),),
            device,
            *(descriptor(tokens[:height], t.block_m, t.block_k), *weights, groups, strided(hidden)),
            *(count, first, height, k, n, limit, cumsum, k_major, slots, t.group, gpu.capability),
            num_warps=t.warps,
            num_stages=t.stages,
            launch_pdl=t.starts_early(),
        )
        arguments = hidden, groups, q[rows], scale[rows], count, first, n, cumsum, slots, quantizing.block
        launch(kernels_triton.quantize_groups, (height,), device, *arguments, num_warps=quantizing.warps)
