"""Launches the Triton kernels: decode the tokens, multiply and activate, quantise."""

import torch
from torch import Tensor

from swiglu_kit import outputs
from swiglu_kit.backends.triton.ahead import compiled_ahead
from swiglu_kit.backends.triton.launch import card, cdiv, descriptor, launch, row_major
from swiglu_kit.backends.triton.replay import replayed
from swiglu_kit.tiles import next_power

from . import kernels_triton, tiles

_DECODED_BLOCKS = 64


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

    t = tiles.TRITON_GROUPED.choose(1, m=cdiv(m, count), k=k, n=2 * n)
    k_major = weight.stride(1) == 1
    t = (t if k_major else t.for_n_major()).within(gpu.shared_bytes, 1)
    # With the halves as an axis of their own, one load brings both the gate's and the up's share of a block.
    halves = weight.view(torch.uint8).unflatten(2, (2, n))
    if k_major:
        codes = descriptor(row_major(halves.permute(0, 2, 3, 1)), 1, 2, t.block_n, t.block_k)
    else:
        codes = descriptor(row_major(halves), 1, t.block_k, 2, t.block_n)
    scales = descriptor(row_major(weight_scale.unflatten(2, (2, n)).flatten(3)), 1, t.block_k // 64, 2, 2 * t.block_n)
    most_blocks = min(m, m // t.block_m + count)  # each group may end in a partial block
    launch(
        kernels_triton.grouped_swiglu,
        (most_blocks * cdiv(n, t.block_n),),
        device,
        *(descriptor(tokens, t.block_m, t.block_k), codes, scales, groups, hidden),
        *(count, m, k, n, limit, cumsum, k_major, slots, t.group, gpu.capability),
        num_warps=t.warps,
        num_stages=t.stages,
    )

    rows = tiles.TRITON_QUANTIZE.choose(2, m=m, n=n)
    arguments = hidden, groups, q, scale, count, n, cumsum, slots, rows.block
    launch(kernels_triton.quantize_groups, (m,), device, *arguments, num_warps=rows.warps)
