"""Elementwise SwiGLU in PyPTO. Every tensor is [M, N] of one dtype, with M known at run time.

Without `gated` there is no `up`, and the kernels compute silu(gate) and its gradient.
"""

import pypto
from pypto import DYNAMIC, Tensor

from swiglu_kit.atoms.rows_pypto import cast, fp32, moved_back, row_tile, set_vector_tiles, whole_tile
from swiglu_kit.atoms.swiglu_pypto import swiglu, swiglu_backward
from swiglu_kit.backends.ascend.tiles import VectorTiles


def forward(
    gate: Tensor([DYNAMIC, ...]),
    up: Tensor([DYNAMIC, ...]),
    y: Tensor([DYNAMIC, ...]),
    tiles: VectorTiles,
    gated: bool,
    limit: float | None,
):
    """y = gate / (1 + exp(-gate)) * up: variant A."""
    set_vector_tiles(tiles, crowded=limit is not None)
    for row in pypto.loop(0, gate.shape[0], tiles.tile_m, name="rows", idx_name="row"):
        gate_tile = fp32(row_tile(gate, row, tiles.tile_m))
        up_tile = fp32(row_tile(up, row, tiles.tile_m)) if gated else None
        y[row:, 0:] = cast(swiglu(gate_tile, up_tile, "A", limit), y.dtype)


def forward_b(
    gate: Tensor([DYNAMIC, ...]),
    up: Tensor([DYNAMIC, ...]),
    y: Tensor([DYNAMIC, ...]),
    tiles: VectorTiles,
    gated: bool,
    limit: float | None,
):
    """y = gate * sigmoid(gate) * up: variant B. `pypto.sigmoid` takes no tail, so the last tile overlaps another."""
    set_vector_tiles(tiles, crowded=True)
    for start in pypto.loop(0, gate.shape[0], tiles.tile_m, name="rows", idx_name="start"):
        row = moved_back(gate, start, tiles.tile_m)
        gate_tile = fp32(whole_tile(gate, row, tiles.tile_m))
        up_tile = fp32(whole_tile(up, row, tiles.tile_m)) if gated else None
        y[row:, 0:] = cast(swiglu(gate_tile, up_tile, "B", limit), y.dtype)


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
