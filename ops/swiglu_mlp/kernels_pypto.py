"""SK-06, the MLP, in PyPTO: the forward for a dynamic and for a static batch, and the backward's first step.

x is [M, H], gate and up [M, I], and biases [1, width]. A weight is [K, N], or [N, K] where `transposed` says so.
"""

import pypto
from pypto import DYNAMIC, SymbolicScalar, Tensor

from swiglu_kit.atoms.rows_pypto import cast, fp32, row_tile, set_vector_tiles, stored_once, whole_tile
from swiglu_kit.atoms.swiglu_pypto import for_backward, swiglu
from swiglu_kit.backends.ascend.tiles import CubeTiles
from swiglu_kit.ops.fused_swiglu.kernels_pypto import project, ready_bias

from .tiles import ForwardTiles


def _ready(biases: list[Tensor], biased: tuple[bool, ...], tiles: ForwardTiles) -> list[Tensor | None]:
    return [ready_bias(biases[which], tiles) if biased[which] else None for which in range(3)]


def _mlp_rows(
    x: Tensor,
    row: SymbolicScalar,
    weights: list[Tensor],
    transposed: tuple[bool, ...],
    biases: list[Tensor | None],
    y: Tensor,
    saved: list[Tensor],
    tiles: ForwardTiles,
    variant: str,
    limit: float | None,
):
    """The MLP of one tile of rows, written from `row` on. Weights and biases are gate's, up's and down's."""
    pypto.set_cube_tile_shapes(*tiles.cube())
    set_vector_tiles(tiles, crowded=variant == "B" or limit is not None, saving=bool(saved))
    gate = project(x, weights[0], biases[0], tiles, transposed[0], shared=True)
    up = project(x, weights[1], biases[1], tiles, transposed[1], shared=bool(saved))
    hidden = cast(swiglu(gate, up, variant, limit), x.dtype)
    if saved:
        kept_gate, kept_up = for_backward(gate, up, limit)
        saved[0][row:, 0:] = cast(kept_gate, x.dtype)
        saved[1][row:, 0:] = cast(kept_up, x.dtype)
    pypto.set_cube_tile_shapes(*tiles.down_cube())
    down = project(stored_once(hidden, (y.shape[0] - row).min(x.shape[0])), weights[2], biases[2], tiles, transposed[2])
    y[row:, 0:] = cast(down, y.dtype)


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
    tiles: ForwardTiles,
    transposed: tuple[bool, bool, bool],
    biased: tuple[bool, bool, bool],
    save: bool,
    limit: float | None,
):
    """y = (silu(x @ w_gate + b_gate) * (x @ w_up + b_up)) @ w_down + b_down, variant A, with M known at run time."""
    weights, saved = [w_gate, w_up, w_down], [saved_gate, saved_up] if save else []
    biases = _ready([b_gate, b_up, b_down], biased, tiles)
    for row in pypto.loop(0, x.shape[0], tiles.tile_m, name="rows", idx_name="row", submit_before_loop=any(biased)):
        _mlp_rows(row_tile(x, row, tiles.tile_m), row, weights, transposed, biases, y, saved, tiles, "A", limit)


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
    tiles: ForwardTiles,
    transposed: tuple[bool, bool, bool],
    biased: tuple[bool, bool, bool],
    save: bool,
    limit: float | None,
):
    """The same with variant B, compiled for one M. `pypto.sigmoid` takes no tail, so the last tile is cut to size."""
    weights, saved = [w_gate, w_up, w_down], [saved_gate, saved_up] if save else []
    biases = _ready([b_gate, b_up, b_down], biased, tiles)
    tail = x.shape[0] % tiles.tile_m
    end = x.shape[0] - tail
    if end > 0:
        for row in pypto.loop(0, end, tiles.tile_m, name="rows", idx_name="row", submit_before_loop=any(biased)):
            _mlp_rows(whole_tile(x, row, tiles.tile_m), row, weights, transposed, biases, y, saved, tiles, "B", limit)
    if tail > 0:
        for last in pypto.loop(end, end + 1, name="tail", idx_name="last"):
            _mlp_rows(whole_tile(x, last, tail), last, weights, transposed, biases, y, saved, tiles, "B", limit)


def backward_down(
    dy: Tensor([DYNAMIC, ...]),
    w_down: Tensor([]),
    gate: Tensor([DYNAMIC, ...]),
    up: Tensor([DYNAMIC, ...]),
    d_hidden: Tensor([DYNAMIC, ...]),
    hidden: Tensor([DYNAMIC, ...]),
    tiles: CubeTiles,
    transposed: bool,
    wanted: tuple[bool, bool],
    limit: float | None,
):
    """d_hidden = dy @ w_down.T on the cube, while the vector cores make hidden = silu(gate) * up again for dw_down."""
    pypto.set_cube_tile_shapes(*tiles.cube())
    set_vector_tiles(tiles, crowded=limit is not None)
    for row in pypto.loop(0, dy.shape[0], tiles.tile_m, name="rows", idx_name="row"):
        if wanted[0]:
            d_hidden[row:, 0:] = pypto.matmul(row_tile(dy, row, tiles.tile_m), w_down, dy.dtype, b_trans=not transposed)
        if wanted[1]:
            product = swiglu(fp32(row_tile(gate, row, tiles.tile_m)), fp32(row_tile(up, row, tiles.tile_m)), "A", limit)
            hidden[row:, 0:] = cast(product, hidden.dtype)
