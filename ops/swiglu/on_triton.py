"""Launches the Triton kernels."""

from typing import Any

from torch import Tensor

from swiglu_kit.backends.triton.ahead import compiled_ahead
from swiglu_kit.backends.triton.launch import cdiv, launch
from swiglu_kit.backends.triton.layouts import strided
from swiglu_kit.backends.triton.replay import replayed
from swiglu_kit.tiles import TileTable

from . import kernels_triton, tiles


def _over_blocks(kernel: Any, table: TileTable, matrices: tuple[Any, ...], *options: Any) -> None:
    like, (m, n) = matrices[0], matrices[0].shape
    t = table.choose(like.itemsize, m=m, n=n)
    blocks: tuple[int | None, int, bool]
    if all(matrix is None or matrix.stride() == (n, 1) for matrix in matrices):
        blocks, programs = (None, t.block_m * t.block_n, n % 16 != 0), cdiv(m * n, t.block_m * t.block_n)
        operands = [None if matrix is None else strided(matrix.view(-1, 1)) for matrix in matrices]
    else:
        blocks, programs = (t.block_m, t.block_n, False), cdiv(m, t.block_m) * cdiv(n, t.block_n)
        operands = [strided(matrix) for matrix in matrices]
    launch(kernel, (programs,), like.device, *operands, *options, m, n, *blocks, num_warps=t.warps)


@replayed
@compiled_ahead(lambda *arguments: arguments)
def forward(gate: Tensor, up: Tensor | None, y: Tensor, variant: str, limit: float | None) -> None:
    _over_blocks(kernels_triton.forward, tiles.TRITON_FORWARD, (gate, up, y), limit, variant)


@replayed
@compiled_ahead(lambda *arguments: arguments)
def backward(
    dy: Tensor, gate: Tensor, up: Tensor | None, d_gate: Tensor | None, d_up: Tensor | None, limit: float | None
) -> None:
    _over_blocks(kernels_triton.backward, tiles.TRITON_BACKWARD, (dy, gate, up, d_gate, d_up), limit)
