"""The W8A8 FFN and the per-token quantiser in PyPTO. M is known at run time."""

import pypto
from pypto import DYNAMIC, Tensor

from swiglu_kit.atoms.quant_pypto import dequantize, quantize
from swiglu_kit.atoms.rows_pypto import cast, fp32, row_tile, stored_once
from swiglu_kit.atoms.swiglu_pypto import swiglu
from swiglu_kit.backends.ascend.tiles import QuantizingTiles

from .tiles import FfnTiles


def forward(
    x: Tensor([DYNAMIC, ...]),
    w13: Tensor([]),
    w13_scale: Tensor([]),
    w2: Tensor([]),
    w2_scale: Tensor([]),
    y: Tensor([DYNAMIC, ...]),
    tiles: FfnTiles,
    transposed: tuple[bool, bool],
    limit: float | None,
):
    """y = swiglu(x @ w13) @ w2, with each matmul's input quantised per token: SK-06, with AT-09 twice.

    x and y are [M, H]. The INT8 weights are [H, 2I] and [I, H], or the other way round where `transposed` says so.
    Their scales are [1, 2I] and [1, H].
    """
    tile_m, h, i = tiles.tile_m, x.shape[1], w13_scale.shape[1] // 2
    for row in pypto.loop(0, x.shape[0], tile_m, name="rows", idx_name="row"):
        rows = (x.shape[0] - row).min(tile_m)
        pypto.set_vec_tile_shapes(*tiles.row_vector(h))
        x_q, x_scale = quantize(fp32(row_tile(x, row, tile_m)))

        pypto.set_cube_tile_shapes(*tiles.cube())
        product = pypto.matmul(stored_once(x_q, rows), w13, pypto.DT_INT32, b_trans=transposed[0])
        pypto.set_vec_tile_shapes(*tiles.row_vector(2 * i, crowded=limit is not None))
        gate_up = dequantize(product, x_scale, w13_scale)
        gate = pypto.view(gate_up, [tile_m, i], [0, 0], valid_shape=[rows, i])
        up = pypto.view(gate_up, [tile_m, i], [0, i], valid_shape=[rows, i])
        hidden_q, hidden_scale = quantize(swiglu(gate, up, "A", limit))

        pypto.set_cube_tile_shapes(*tiles.down().cube())
        down = pypto.matmul(stored_once(hidden_q, rows), w2, pypto.DT_INT32, b_trans=transposed[1])
        pypto.set_vec_tile_shapes(tiles.out_m, tiles.out_n)
        y[row:, 0:] = cast(dequantize(down, hidden_scale, w2_scale), y.dtype)


def quantize_rows(
    x: Tensor([DYNAMIC, ...]), q: Tensor([DYNAMIC, ...]), scale: Tensor([DYNAMIC, ...]), tiles: QuantizingTiles
):
    """INT8 q [M, K] = round-half-even(x / scale), and FP32 scale [M, 1] = amax / 127."""
    pypto.set_vec_tile_shapes(*tiles.row_vector(x.shape[1]))
    for row in pypto.loop(0, x.shape[0], tiles.tile_m, name="rows", idx_name="row"):
        q_tile, scale_tile = quantize(fp32(row_tile(x, row, tiles.tile_m)))
        q[row:, 0:] = q_tile
        scale[row:, 0:] = scale_tile
