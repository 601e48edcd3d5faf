"""Launches the Triton kernels."""

from typing import Any

from torch import Tensor

from swiglu_kit.backends.triton.ahead import compiled_ahead
from swiglu_kit.backends.triton.launch import cdiv, launch
from swiglu_kit.backends.triton.replay import replayed
from swiglu_kit.tiles import TileTable

from . import kernels_triton, tiles


def _strided(tensor: Tensor | None) -> tuple[Any, Any]:
    return (None, None) if tensor is None else (tensor, tensor.stride())


def _over_blocks(kernel: Any, table: TileTable, like: Tensor, tensors: tuple[Any, ...], *options: Any) -> None:
    m, n = like.shape
    t = table.choose(like.itemsize, m=m, n=n)
    grid = (cdiv(m, t.block_m) * cdiv(n, t.block_n),)
    launch(kernel, grid, like.device, *tensors, m, n, *options, t.block_m, t.block_n, num_warps=t.warps)


@replayed
@compiled_ahead(lambda *arguments: arguments)
def forward(gate: Tensor, up: Tensor | None, y: Tensor, variant: str, limit: float | None) -> None:
    tensors = (*_strided(gate), *_strided(up), y)
    _over_blocks(kernels_triton.forward, tiles.TRITON_FORWARD, gate, tensors, limit, variant)


@replayed
@compiled_ahead(lambda *arguments: arguments)
def backward(
    dy: Tensor, gate: Tensor, up: Tensor | None, d_gate: Tensor | None, d_up: Tensor | None, limit: float | None
) -> None:
    tensors = (*_strided(dy), *_strided(gate), *_strided(up), d_gate, d_up)
    _over_blocks(kernels_triton.backward, tiles.TRITON_BACKWARD, gate, tensors, limit)
