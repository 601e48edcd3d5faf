"""Launches the Triton kernels: decode the tokens, multiply and activate, quantise."""

from typing import Any

import torch
from torch import Tensor

from swiglu_kit import outputs
from swiglu_kit.backends.triton.ahead import compiled_ahead
from swiglu_kit.backends.triton.launch import card, cdiv, launch
from swiglu_kit.backends.triton.layouts import descriptor, row_major, strided
from swiglu_kit.backends.triton.replay import replayed
from swiglu_kit.tiles import next_power

from . import kernels_triton, tiles

_DECODED_BLOCKS = 64
_DECODED_K, _DECODED_N = 128, 64


def _described(weight: Tensor, weight_scale: Tensor, block_k: int, block_n: int) -> tuple[Any, Any, bool]:
    """Descriptors of the codes and the scales, and whether the codes are K-major."""
    n, k_major = weight.shape[2] // 2, weight.stride(1) == 1
    # With the halves as an axis of their own, one load brings both the gate's and the up's share of a block.
    halves = weight.view(torch.uint8).unflatten(2, (2, n)).transpose(1, 2)
    codes, block = (halves.mT, (block_n, block_k)) if k_major else (halves, (block_k, block_n))
    scales = row_major(weight_scale.unflatten(2, (2, n)).flatten(3))
    return descriptor(row_major(codes), 1, 2, *block), descriptor(scales, 1, block_k // 64, 2, 2 * block_n), k_major


def _decoded(weight: Tensor, weight_scale: Tensor, dtype: torch.dtype) -> Tensor:
    count, k, n = *weight.shape[:2], weight.shape[2] // 2
    decoded = outputs.empty(weight, (2 * count, n, k), dtype)
    codes, scales, k_major = _described(weight, weight_scale, _DECODED_K, _DECODED_N)
    arguments = (
        codes,
        scales,
        descriptor(decoded, 2, _DECODED_N, _DECODED_K),
        k_major,
        card(weight.device).capability,
    )
    launch(kernels_triton.decode_weights, (cdiv(k, _DECODED_K), cdiv(n, _DECODED_N), count), weight.device, *arguments)
    return decoded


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
    tokens, hidden = outputs.empty(x, (m, k), dtype), outputs.empty(x, (m, n), dtype)
    launch(
        kernels_triton.decode_tokens,
        (m * cdiv(k, 32 * _DECODED_BLOCKS),),
        device,
        *(x.view(torch.uint8), x.stride(), x_scale, x_scale.stride(), tokens, k, _DECODED_BLOCKS, gpu.capability),
    )

    shape = {"m": cdiv(m, count), "k": k, "n": 2 * n}
    if shape["m"] > tiles.DECODED_ROWS:
        t = tiles.TRITON_DECODED.choose(dtype.itemsize, **shape).within(gpu.shared_bytes, dtype.itemsize)
        decoded = _decoded(weight, weight_scale, dtype)
        codes, scales, k_major = descriptor(decoded, 2, t.block_n, t.block_k), None, True
    else:
        t = tiles.TRITON_GROUPED.choose(1, **shape)
        t = (t if weight.stride(1) == 1 else t.for_n_major()).within(gpu.shared_bytes, 1)
        codes, scales, k_major = _described(weight, weight_scale, t.block_k, t.block_n)
    most_blocks = min(m, m // t.block_m + count)  # each group may end in a partial block
    launch(
        kernels_triton.grouped_swiglu,
        (most_blocks * cdiv(n, t.block_n),),
        device,
        *(descriptor(tokens, t.block_m, t.block_k), codes, scales, groups, strided(hidden)),
        *(count, m, k, n, limit, cumsum, k_major, slots, t.group, gpu.capability),
        num_warps=t.warps,
        num_stages=t.stages,
    )

    rows = tiles.TRITON_QUANTIZE.choose(2, m=m, n=n)
    arguments = hidden, groups, q, scale, count, n, cumsum, slots, rows.block
    launch(kernels_triton.quantize_groups, (m,), device, *arguments, num_warps=rows.warps)
