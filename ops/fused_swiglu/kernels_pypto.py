"""Fused SwiGLU in PyPTO: the forward in both variants, and the three kernels of the backward.

x is [M, K] with M known at run time, weights are [K, N], biases [1, N], and the rest [M, N]. All have one dtype.
"""

import pypto
from pypto import DYNAMIC, Tensor

from swiglu_kit.atoms.rows_pypto import cast, fp32, moved_back, row_tile, set_vector_tiles, whole_tile
from swiglu_kit.atoms.swiglu_pypto import for_backward, swiglu, swiglu_backward
from swiglu_kit.backends.ascend.tiles import CubeTiles

from .tiles import ActivationTiles, BiasedTiles


def project(
    x: Tensor, weight: Tensor, bias: Tensor | None, tiles: BiasedTiles, transposed: bool = False, shared: bool = False
) -> Tensor:
    """x @ weight + bias in FP32, with a [1, N] bias from `ready_bias`. A `shared` result has several readers."""
    extras = {"bias_tensor": bias} if bias is not None and tiles.cube_bias else None
    product = pypto.matmul(x, weight, pypto.DT_FP32, b_trans=transposed, extend_params=extras)
    if bias is not None and not tiles.cube_bias:
        return product + fp32(bias)
    # Readers that share no vector step get a task each, and each loads the product.
    return product * 1.0 if shared else product


def ready_bias(bias: Tensor, tiles: BiasedTiles) -> Tensor:
    """The cube takes its bias in FP32, cast here as one long tile."""
    pypto.set_vec_tile_shapes(1, 8192)
    return fp32(bias) if tiles.cube_bias else bias


def forward(
    x: Tensor([DYNAMIC, ...]),
    w_gate: Tensor([]),
    w_up: Tensor([]),
    b_gate: Tensor([]),
    b_up: Tensor([]),
    y: Tensor([DYNAMIC, ...]),
    saved_gate: Tensor([DYNAMIC, ...]),
    saved_up: Tensor([DYNAMIC, ...]),
    tiles: BiasedTiles,
    biased: bool,
    save: bool,
    limit: float | None,
):
    """y = silu(x @ w_gate + b_gate) * (x @ w_up + b_up), variant A. With `save` it also writes gate and up."""
    # Cast once, and submit that before the loop: else the scheduler has a dependency to resolve for every cube task.
    gate_bias = ready_bias(b_gate, tiles) if biased else None
    up_bias = ready_bias(b_up, tiles) if biased else None
    pypto.set_cube_tile_shapes(*tiles.cube())
    set_vector_tiles(tiles, crowded=limit is not None, saving=save)
    for row in pypto.loop(0, x.shape[0], tiles.tile_m, name="rows", idx_name="row", submit_before_loop=biased):
        x_tile = row_tile(x, row, tiles.tile_m)
        gate = project(x_tile, w_gate, gate_bias, tiles, shared=save)
        up = project(x_tile, w_up, up_bias, tiles, shared=save)
        y[row:, 0:] = cast(swiglu(gate, up, "A", limit), y.dtype)
        if save:
            gate, up = for_backward(gate, up, limit)
            saved_gate[row:, 0:] = cast(gate, saved_gate.dtype)
            saved_up[row:, 0:] = cast(up, saved_up.dtype)


def forward_b(
    x: Tensor([DYNAMIC, ...]),
    w_gate: Tensor([]),
    w_up: Tensor([]),
    b_gate: Tensor([]),
    b_up: Tensor([]),
    y: Tensor([DYNAMIC, ...]),
    saved_gate: Tensor([DYNAMIC, ...]),
    saved_up: Tensor([DYNAMIC, ...]),
    tiles: BiasedTiles,
    biased: bool,
    save: bool,
    limit: float | None,
):
    """The same with variant B. `pypto.sigmoid` takes no tail, so the last tile overlaps the one before."""
    gate_bias = ready_bias(b_gate, tiles) if biased else None
    up_bias = ready_bias(b_up, tiles) if biased else None
    pypto.set_cube_tile_shapes(*tiles.cube())
    set_vector_tiles(tiles, crowded=True, saving=save)
    for start in pypto.loop(0, x.shape[0], tiles.tile_m, name="rows", idx_name="start", submit_before_loop=biased):
        row = moved_back(x, start, tiles.tile_m)
        x_tile = whole_tile(x, row, tiles.tile_m)
        gate = project(x_tile, w_gate, gate_bias, tiles, shared=save)
        up = project(x_tile, w_up, up_bias, tiles, shared=save)
        y[row:, 0:] = cast(swiglu(gate, up, "B", limit), y.dtype)
        if save:
            gate, up = for_backward(gate, up, limit)
            saved_gate[row:, 0:] = cast(gate, saved_gate.dtype)
            saved_up[row:, 0:] = cast(up, saved_up.dtype)


def backward_activation(
    dy: Tensor([DYNAMIC, ...]),
    gate: Tensor([DYNAMIC, ...]),
    up: Tensor([DYNAMIC, ...]),
    d_gate: Tensor([DYNAMIC, ...]),
    d_up: Tensor([DYNAMIC, ...]),
    db_gate: Tensor([]),
    db_up: Tensor([]),
    tiles: ActivationTiles,
    biased: bool,
    limit: float | None,
):
    """d_gate = dy * up * silu'(gate) and d_up = dy * silu(gate); with `biased`, each one's FP32 sum over rows."""
    n = dy.shape[1]
    count = (dy.shape[0] + tiles.tile_m - 1) // tiles.tile_m
    # One row of sums for each tile. A running sum would make each tile wait for the one before.
    gate_sums = Tensor([count, n], pypto.DT_FP32)
    up_sums = Tensor([count, n], pypto.DT_FP32)
    pypto.set_vec_tile_shapes(*tiles.vector())
    for i in pypto.loop(count, name="rows", idx_name="i"):
        row = i * tiles.tile_m
        d_gate_tile, d_up_tile = swiglu_backward(
            fp32(row_tile(dy, row, tiles.tile_m)),
            fp32(row_tile(gate, row, tiles.tile_m)),
            fp32(row_tile(up, row, tiles.tile_m)),
            limit,
        )
        d_gate[row:, 0:] = cast(d_gate_tile, d_gate.dtype)
        d_up[row:, 0:] = cast(d_up_tile, d_up.dtype)
        if biased:
            gate_sums[i:, 0:] = pypto.sum(d_gate_tile, 0, True)
            up_sums[i:, 0:] = pypto.sum(d_up_tile, 0, True)
    if biased:
        rows, columns = tiles.partials_vector()
        pypto.set_vec_tile_shapes(rows, columns)
        gate_total = Tensor([1, n], pypto.DT_FP32)
        up_total = Tensor([1, n], pypto.DT_FP32)
        for j in pypto.loop((count + rows - 1) // rows, name="sums", idx_name="j", submit_before_loop=True):
            pypto.set_pass_options(**tiles.one_wave(2 * n // columns))
            gate_part = pypto.sum(row_tile(gate_sums, j * rows, rows), 0, True)
            up_part = pypto.sum(row_tile(up_sums, j * rows, rows), 0, True)
            if pypto.is_loop_begin(j):
                gate_total[:] = gate_part
                up_total[:] = up_part
            else:
                gate_total[:] = gate_total + gate_part
                up_total[:] = up_total + up_part
            if pypto.is_loop_end(j):
                db_gate[0:, 0:] = cast(gate_total, db_gate.dtype)
                db_up[0:, 0:] = cast(up_total, db_up.dtype)


def _weight_part(x: Tensor, d_out: Tensor, transposed: bool, dtype: pypto.DataType) -> Tensor:
    """x.T @ d_out, or its transpose for a weight that is stored [N, K]."""
    return pypto.matmul(d_out if transposed else x, x if transposed else d_out, dtype, a_trans=True)


def _whole_tiles(size: int) -> int:
    """A sum that a loop carries is many times slower with a ragged last tile, so it is padded to whole ones."""
    return size if size <= 128 else (size + 127) // 128 * 128


def _valid(total: Tensor, dw: Tensor) -> Tensor:
    return pypto.view(total, total.shape, [0, 0], valid_shape=[dw.shape[0], dw.shape[1]])


def backward_weights(
    x: Tensor([DYNAMIC, ...]),
    d_gate: Tensor([DYNAMIC, ...]),
    d_up: Tensor([DYNAMIC, ...]),
    dw_gate: Tensor([]),
    dw_up: Tensor([]),
    tiles: CubeTiles,
    both: bool,
    transposed: tuple[bool, bool],
    one_tile: bool,
):
    """dw_gate = x.T @ d_gate and, with `both`, dw_up = x.T @ d_up: summed over row tiles in FP32, by AT-22."""
    pypto.set_cube_tile_shapes(*tiles.cube())
    pypto.set_vec_tile_shapes(*tiles.vector())
    gate_total = Tensor([_whole_tiles(dw_gate.shape[0]), _whole_tiles(dw_gate.shape[1])], pypto.DT_FP32)
    up_total = Tensor([_whole_tiles(dw_up.shape[0]), _whole_tiles(dw_up.shape[1])], pypto.DT_FP32)
    k, n = x.shape[1], d_gate.shape[1]
    x_width, d_width = (k, n) if one_tile else (_whole_tiles(k), _whole_tiles(n))
    # Rows that fit one tile leave no sum to carry, so the cube casts its own accumulator on the way out.
    dtype = dw_gate.dtype if one_tile else pypto.DT_FP32
    for i in pypto.loop((x.shape[0] + tiles.tile_m - 1) // tiles.tile_m, name="rows", idx_name="i"):
        row = i * tiles.tile_m
        x_tile = row_tile(x, row, tiles.tile_m, x_width)
        gate_part = _weight_part(x_tile, row_tile(d_gate, row, tiles.tile_m, d_width), transposed[0], dtype)
        up_tile = row_tile(d_up, row, tiles.tile_m, d_width) if both else None
        up_part = _weight_part(x_tile, up_tile, transposed[1], dtype) if both else None
        if one_tile:
            dw_gate[0:, 0:] = gate_part
            if both:
                dw_up[0:, 0:] = up_part
        elif pypto.is_loop_begin(i):
            gate_total[:] = gate_part
            if both:
                up_total[:] = up_part
        else:
            gate_total[:] = _valid(gate_total, dw_gate) + gate_part
            if both:
                up_total[:] = _valid(up_total, dw_up) + up_part
    # Not under `is_loop_end`: each branch of the loop compiles the matmuls again, for minutes if they are large.
    if not one_tile:
        for _ in pypto.loop(1, name="store", idx_name="once"):
            dw_gate[0:, 0:] = cast(pypto.view(gate_total, dw_gate.shape, [0, 0]), dw_gate.dtype)
            if both:
                dw_up[0:, 0:] = cast(pypto.view(up_total, dw_up.shape, [0, 0]), dw_up.dtype)


def backward_input(
    d_gate: Tensor([DYNAMIC, ...]),
    d_up: Tensor([DYNAMIC, ...]),
    w_gate: Tensor([]),
    w_up: Tensor([]),
    dx: Tensor([DYNAMIC, ...]),
    tiles: CubeTiles,
    transposed: tuple[bool, bool],
):
    """dx = d_gate @ w_gate.T + d_up @ w_up.T, added in FP32."""
    pypto.set_cube_tile_shapes(*tiles.cube())
    pypto.set_vec_tile_shapes(*tiles.vector())
    for row in pypto.loop(0, dx.shape[0], tiles.tile_m, name="rows", idx_name="row"):
        through_gate = pypto.matmul(
            row_tile(d_gate, row, tiles.tile_m), w_gate, pypto.DT_FP32, b_trans=not transposed[0]
        )
        through_up = pypto.matmul(row_tile(d_up, row, tiles.tile_m), w_up, pypto.DT_FP32, b_trans=not transposed[1])
        dx[row:, 0:] = cast(through_gate + through_up, dx.dtype)
