"""Elementwise SwiGLU in PyPTO. Every tensor is [M, N] of one dtype, with M known at run time.

Without `gated` there is no `up`, and the kernels compute silu(gate) and its gradient.
"""

import pypto
from pypto import DYNAMIC, Tensor

from swiglu_kit.atoms.rows_pypto import cast, fp32, row_tile, set_vector_tiles
from swiglu_kit.atoms.swiglu_pypto import swiglu, swiglu_backward
from swiglu_kit.backends.ascend.tiles import VectorTiles


def forward(
    gate: Tensor([DYNAMIC, ...]),
    up: Tensor([DYNAMIC, ...]),
    y: Tensor([DYNAMIC, ...]),
    tiles: VectorTiles,
    gated: bool,
    variant: str,
    limit: float | None,
):
    """y = silu(gate) * up."""
    set_vector_tiles(tiles, crowded=variant == "B" or limit is not None)
    for row in pypto.loop(0, gate.shape[0], tiles.tile_m, name="rows", idx_name="row"):
        gate_tile = fp32(row_tile(gate, row, tiles.tile_m))
        up_tile = fp32(row_tile(up, row, tiles.tile_m)) if gated else None
        y[row:, 0:] = cast(swiglu(gate_tile, up_tile, variant, limit), y.dtype)


def backward(
    dy: Tensor([DYNAMIC, ...]),
    gate: Tensor([DYNAMIC, ...]),
    up: Tensor([DYNAMIC, ...]),
    d_gate: Tensor([DYNAMIC, ...]),
    d_up: Tensor([DYNAMIC, ...]),
    tiles: VectorTiles,
    gated: bool,
    wanted: tuple[bool, bool],
    limit: float | None,
):
    """d_gate = dy * up * silu'(gate) and d_up = dy * silu(gate), each only if wanted."""
    pypto.set_vec_tile_shapes(*tiles.vector())
    for row in pypto.loop(0, gate.shape[0], tiles.tile_m, name="rows", idx_name="row"):
        d_gate_tile, d_up_tile = swiglu_backward(
            fp32(row_tile(dy, row, tiles.tile_m)),
            fp32(row_tile(gate, row, tiles.tile_m)),
            fp32(row_tile(up, row, tiles.tile_m)) if gated else None,
            limit,
        )
        if wanted[0]:
            d_gate[row:, 0:] = cast(d_gate_tile, d_gate.dtype)
        if wanted[1]:
            d_up[row:, 0:] = cast(d_up_tile, d_up.dtype)
