"""Launches the Triton kernels."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from swiglu_kit.backends.triton import ahead
from swiglu_kit.backends.triton.ahead import compiled_ahead
from swiglu_kit.backends.triton.launch import cdiv, launch
from swiglu_kit.backends.triton.layouts import strided
from swiglu_kit.backends.triton.replay import replayed
from swiglu_kit.tiles import TileTable

from . import kernels_triton, tiles


def _over_blocks(kernel: Any, table: TileTable, matrices: tuple[Any, ...], *options: Any) -> None:
    like, (m, n) = matrices[0], matrices[0].shape
    t = table.choose(like.itemsize, m=m, n=n)

    def run(operands: Sequence[Tensor | None], programs: int, *blocks: Any) -> None:
        launch(kernel, (programs,), like.device, *map(strided, operands), *options, m, n, *blocks, num_warps=t.warps)

    flat = all(matrix is None or matrix.stride() == (n, 1) for matrix in matrices)
    both = ahead.state.device is not None  # one row of a packed tensor is contiguous, and more rows are not
    if flat or both:
        as_column: Any = Tensor.view if flat else Tensor.new_empty
        columns = [None if matrix is None else as_column(matrix, (m * n, 1)) for matrix in matrices]
        run(columns, cdiv(m * n, t.block_m * t.block_n), None, t.block_m * t.block_n, n % 16 != 0)
    if not flat or both:
        run(matrices, cdiv(m, t.block_m) * cdiv(n, t.block_n), t.block_m, t.block_n, False)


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
