"""The MLP in PyPTO: the forward for a dynamic and for a static batch, and the backward's first step.

x is [M, H], gate and up [M, I], and biases [1, width]. A weight is [K, N], or [N, K] where `transposed` says so.
"""

import pypto
from pypto import DYNAMIC, Tensor

from swiglu_kit.atoms.rows_pypto import cast, fp32, row_tile
from swiglu_kit.atoms.swiglu_pypto import for_backward, swiglu
from swiglu_kit.backends.ascend.tiles import CubeTiles


def _project(x: Tensor, weight: Tensor, transposed: bool, bias: Tensor, biased: bool) -> Tensor:
    extras = {"bias_tensor": fp32(bias)} if biased else None
    return pypto.matmul(x, weight, pypto.DT_FP32, b_trans=transposed, extend_params=extras)


def forward(
    x: Tensor([DYNAMIC, ...]),
    w_gate: Tensor([]),
    w_up: Tensor([]),
    w_down: Tensor([]),
    b_gate: Tensor([]),
    b_up: Tensor([]),
    b_down: Tensor([]),
    y: Tensor([DYNAMIC, ...]),
    saved_gate: Tensor([DYNAMIC, ...]),
    saved_up: Tensor([DYNAMIC, ...]),
    tiles: CubeTiles,
    transposed: tuple[bool, bool, bool],
    biased: tuple[bool, bool, bool],
    save: bool,
    limit: float | None,
):
    """y = (silu(x @ w_gate + b_gate) * (x @ w_up + b_up)) @ w_down + b_down, variant A, compiled once for every M."""
    pypto.set_cube_tile_shapes(*tiles.cube())
    pypto.set_vec_tile_shapes(tiles.vec_m, tiles.vec_n)
    for row in pypto.loop(0, x.shape[0], tiles.tile_m, name="rows", idx_name="row"):
        x_tile = row_tile(x, row, tiles.tile_m)
        gate = _project(x_tile, w_gate, transposed[0], b_gate, biased[0])
        up = _project(x_tile, w_up, transposed[1], b_up, biased[1])
        hidden = cast(swiglu(gate, up, "A", limit), x.dtype)
        y[row:, 0:] = cast(_project(hidden, w_down, transposed[2], b_down, biased[2]), y.dtype)
        if save:
            gate, up = for_backward(gate, up, limit)
            saved_gate[row:, 0:] = cast(gate, saved_gate.dtype)
            saved_up[row:, 0:] = cast(up, saved_up.dtype)


def forward_static(
    x: Tensor([]),
    w_gate: Tensor([]),
    w_up: Tensor([]),
    w_down: Tensor([]),
    b_gate: Tensor([]),
    b_up: Tensor([]),
    b_down: Tensor([]),
    y: Tensor([]),
    saved_gate: Tensor([]),
    saved_up: Tensor([]),
    tiles: CubeTiles,
    transposed: tuple[bool, bool, bool],
    biased: tuple[bool, bool, bool],
    save: bool,
    limit: float | None,
):
    """The same with variant B, compiled for one M. With no tail to mask, `pypto.sigmoid` applies."""
    pypto.set_cube_tile_shapes(*tiles.cube())
    pypto.set_vec_tile_shapes(tiles.vec_m, tiles.vec_n)
    gate = _project(x, w_gate, transposed[0], b_gate, biased[0])
    up = _project(x, w_up, transposed[1], b_up, biased[1])
    hidden = cast(swiglu(gate, up, "B", limit), x.dtype)
    y[0:, 0:] = cast(_project(hidden, w_down, transposed[2], b_down, biased[2]), y.dtype)
    if save:
        gate, up = for_backward(gate, up, limit)
        saved_gate[0:, 0:] = cast(gate, saved_gate.dtype)
        saved_up[0:, 0:] = cast(up, saved_up.dtype)


def backward_hidden(
    dy: Tensor([DYNAMIC, ...]), w_down: Tensor([]), d_hidden: Tensor([DYNAMIC, ...]), tiles: CubeTiles, transposed: bool
):
    """d_hidden = dy @ w_down.T."""
    pypto.set_cube_tile_shapes(*tiles.cube())
    for row in pypto.loop(0, dy.shape[0], tiles.tile_m, name="rows", idx_name="row"):
        d_hidden[row:, 0:] = pypto.matmul(row_tile(dy, row, tiles.tile_m), w_down, dy.dtype, b_trans=not transposed)
