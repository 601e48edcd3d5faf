"""The MXFP8 grouped matmul with SwiGLU and per-token INT8 in PyPTO, for Ascend 950 and for Ascend 910B.

Both write q [M, N/2] and scale [M, 1]. Routing is data: INT32 `offsets` [E + 2] has the first row of each expert, and
then the first and the end of the rows that get zeros. Each expert's weight is [K, N], or [N, K] with `k_major`.
"""

from collections.abc import Callable
from functools import partial

import pypto
from pypto import DYNAMIC, SymbolicScalar, Tensor

from swiglu_kit.atoms.mxfp8_pypto import BLOCK, block_exponents, decode
from swiglu_kit.atoms.quant_pypto import quantize
from swiglu_kit.atoms.rows_pypto import cast, fp32, stored_once
from swiglu_kit.atoms.swiglu_pypto import swiglu

from .tiles import DecodingTiles, GroupedTiles


def _rows(tensor: Tensor, row: SymbolicScalar, rows: SymbolicScalar, height: int) -> Tensor:
    """A tile of `height` rows from `row` on, of which `rows` exist."""
    rest = tensor.shape[1:]
    return pypto.view(tensor, [height, *rest], [row] + [0] * len(rest), valid_shape=[rows, *rest])


def _expert(stacked: Tensor, e: SymbolicScalar, height: int) -> Tensor:
    """One expert's part of a tensor that has `height` rows for each."""
    rest = stacked.shape[1:]
    return pypto.view(stacked, [height, *rest], [e * height] + [0] * len(rest))


def _grouped(
    product: Callable[[SymbolicScalar, SymbolicScalar, SymbolicScalar], Tensor],
    offsets: Tensor,
    q: Tensor,
    scale: Tensor,
    tiles: GroupedTiles,
    limit: float | None,
) -> None:
    """SK-07's loops and the epilogue. `product(e, row, rows)` is a row tile times expert e: FP32 [tile_m, N]."""
    experts, tile_m, half = offsets.shape[0] - 2, tiles.tile_m, q.shape[1]
    pypto.set_cube_tile_shapes(*tiles.cube())
    for e in pypto.loop(experts, name="experts", idx_name="e"):
        start, end = offsets[e], offsets[e + 1]
        for i in pypto.loop((end - start + tile_m - 1) // tile_m, name="rows", idx_name="i"):
            row = start + i * tile_m
            rows = (end - row).min(tile_m)
            gate_up = product(e, row, rows)
            pypto.set_vec_tile_shapes(*tiles.row_vector(half, crowded=limit is not None))
            gate = pypto.view(gate_up, [tile_m, half], [0, 0], valid_shape=[rows, half])
            up = pypto.view(gate_up, [tile_m, half], [0, half], valid_shape=[rows, half])
            q_tile, scale_tile = quantize(fp32(cast(swiglu(gate, up, "A", limit), pypto.DT_BF16)))
            q[row:, 0:] = q_tile
            scale[row:, 0:] = scale_tile
    _zero_rows(offsets[experts], offsets[experts + 1], q, scale, tiles)


def _zero_rows(start: SymbolicScalar, end: SymbolicScalar, q: Tensor, scale: Tensor, tiles: GroupedTiles) -> None:
    tile_m, half = tiles.tile_m, q.shape[1]
    for i in pypto.loop((end - start + tile_m - 1) // tile_m, name="unrouted", idx_name="u"):
        row = start + i * tile_m
        rows = (end - row).min(tile_m)
        pypto.set_vec_tile_shapes(*tiles.row_vector(half))
        q[row:, 0:] = cast(pypto.full([tile_m, half], 0.0, pypto.DT_FP16, valid_shape=[rows, half]), pypto.DT_INT8)
        scale[row:, 0:] = pypto.full([tile_m, 1], 0.0, pypto.DT_FP32, valid_shape=[rows, 1])


def _scaled_product(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    tiles: GroupedTiles,
    k_major: bool,
    e: SymbolicScalar,
    row: SymbolicScalar,
    rows: SymbolicScalar,
) -> Tensor:
    k, n = x.shape[1], weight_scale.shape[1]
    pypto.set_vec_tile_shapes(tiles.l0_m, tiles.l0_n, BLOCK)  # for the scales, which have three axes
    return pypto.scaled_mm(
        _rows(x, row, rows, tiles.tile_m),
        _expert(weight, e, n if k_major else k),
        pypto.DT_FP32,
        _rows(x_scale, row, rows, tiles.tile_m),
        _expert(weight_scale, e, k // (2 * BLOCK)),
        b_trans=k_major,
    )


# On an NPU, PyPTO 0.2.0 takes an FP8 tensor for FP32 unless its dtype is written out, and then compiles at every call.
def forward_950(
    x: Tensor([DYNAMIC, ...], pypto.DT_FP8E4M3),
    weight: Tensor([], pypto.DT_FP8E4M3),
    x_scale: Tensor([DYNAMIC, ...], pypto.DT_FP8E8M0),
    weight_scale: Tensor([], pypto.DT_FP8E8M0),
    offsets: Tensor([]),
    q: Tensor([DYNAMIC, ...]),
    scale: Tensor([DYNAMIC, ...]),
    tiles: GroupedTiles,
    k_major: bool,
    limit: float | None,
):
    """The cube takes E4M3 x [M, K] and the stacked weights, with E8M0 scales [M, K/64, 2] and [E * K/64, N, 2]."""
    product = partial(_scaled_product, x, weight, x_scale, weight_scale, tiles, k_major)
    _grouped(product, offsets, q, scale, tiles, limit)


def _decode_tokens(
    x: Tensor, x_scale: Tensor, k: int, row: SymbolicScalar, rows: SymbolicScalar, tiles: DecodingTiles
) -> Tensor:
    """A row tile of x in BF16: [tile_m, K]."""
    blocks = k // BLOCK
    span = row * blocks, rows * blocks, tiles.tile_m * blocks
    pypto.set_vec_tile_shapes(tiles.block_rows(k), BLOCK)
    values = decode(_rows(x, *span), block_exponents(_rows(x_scale, *span)))
    pypto.set_vec_tile_shapes(*tiles.row_vector(k))
    # The whole tile is reshaped, and narrowed after: PyPTO's verifier cannot follow a reshape of run-time size.
    return stored_once(pypto.reshape(values, [tiles.tile_m, k]), rows)


def _column_exponents(scales: Tensor, depth: int, columns: int) -> Tensor:
    """Scales [K/64, 2N] as exponents [N, K/32]. A pair of FP16 goes through the transpose as one FP32."""
    pypto.set_vec_tile_shapes(depth, 2 * columns)
    pairs = pypto.view(block_exponents(scales), dtype=pypto.DT_FP32)
    pypto.set_vec_tile_shapes(depth, columns)
    transposed = pypto.transpose(pairs, 0, 1)
    pypto.set_vec_tile_shapes(columns, depth)
    exponents = pypto.view(transposed, dtype=pypto.DT_FP16)
    pypto.set_vec_tile_shapes(columns, 2 * depth)
    return exponents


def _decoded_product(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    k: int,
    tiles: DecodingTiles,
    k_major: bool,
    e: SymbolicScalar,
    row: SymbolicScalar,
    rows: SymbolicScalar,
) -> Tensor:
    blocks, n = k // BLOCK, weight_scale.shape[1] // 2
    by_column = _column_exponents(_expert(weight_scale, e, blocks // 2), *tiles.scale_tile(k))
    if k_major:
        exponents = pypto.reshape(by_column, [n * blocks, 1])
        pypto.set_vec_tile_shapes(tiles.block_rows(k), BLOCK)
    else:
        exponents = pypto.reshape(pypto.transpose(by_column, 0, 1), [blocks, 1, n])
        pypto.set_vec_tile_shapes(1, BLOCK, tiles.blocks)
    # One task for all of a tile's steps. Left alone, the compiler splits them and passes the halves through memory.
    pypto.set_pass_options(sg_set_scope=1)
    values = decode(_expert(weight, e, exponents.shape[0]), exponents)
    pypto.set_pass_options(sg_set_scope=-1)
    matrix = pypto.reshape(values, [n, k] if k_major else [k, n])
    return pypto.matmul(_decode_tokens(x, x_scale, k, row, rows, tiles), matrix, pypto.DT_FP32, b_trans=k_major)


def forward(
    x: Tensor([DYNAMIC, ...]),
    weight: Tensor([]),
    x_scale: Tensor([DYNAMIC, ...]),
    weight_scale: Tensor([]),
    offsets: Tensor([]),
    q: Tensor([DYNAMIC, ...]),
    scale: Tensor([DYNAMIC, ...]),
    tiles: DecodingTiles,
    k_major: bool,
    limit: float | None,
):
    """The 910B has no FP8 unit: the vector unit decodes to BF16 for the cube. All four operands are INT8 codes.

    So that scales broadcast, a block has an axis of its own: x is [M * K/32, 32] with scales [M * K/32, 1], and weight
    [E * N * K/32, 32] with `k_major`, else [E * K/32, 32, N]. weight_scale is [E * K/64, 2N].
    """
    k = weight_scale.shape[0] // (offsets.shape[0] - 2) * 2 * BLOCK
    product = partial(_decoded_product, x, weight, x_scale, weight_scale, k, tiles, k_major)
    _grouped(product, offsets, q, scale, tiles, limit)
