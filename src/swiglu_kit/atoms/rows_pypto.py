"""AT-20, tail blocks, in PyPTO: how a kernel reads a tensor whose row count is known only at run time."""

import pypto
from pypto import SymbolicScalar, Tensor

from swiglu_kit.backends.ascend.tiles import VectorTiles


def row_tile(tensor: Tensor, row: SymbolicScalar, tile_m: int, width: int | None = None) -> Tensor:
    """tile_m rows from `row` on, padded to `width`. Only the rows and columns that exist are loaded and stored."""
    rows, columns = tensor.shape
    return pypto.view(tensor, [tile_m, width or columns], [row, 0], valid_shape=[(rows - row).min(tile_m), columns])


def whole_tile(tensor: Tensor, row: SymbolicScalar, rows: int) -> Tensor:
    """`rows` rows from `row` on, all of which exist."""
    return pypto.view(tensor, [rows, tensor.shape[1]], [row, 0])


def moved_back(tensor: Tensor, row: SymbolicScalar, tile_m: int) -> SymbolicScalar:
    """Where a tile starts if it is to have no tail. The launcher's `Kernel` needs `whole_tiles=True`."""
    return row.min(tensor.shape[0] - tile_m)


def stored_once(tile: Tensor, rows: SymbolicScalar) -> Tensor:
    """A vector result for a matmul. Left to the compiler, each cube tile gets its own copy, and none share a task."""
    stored = Tensor(tile.shape, tile.dtype)
    stored[0:, 0:] = tile
    return pypto.view(stored, tile.shape, [0, 0], valid_shape=[rows, tile.shape[1]])


def set_vector_tiles(tiles: VectorTiles, crowded: bool, saving: bool = False) -> None:
    """Sets the vector tile. A `crowded` or `saving` path keeps more temporaries alive, so it halves a large one."""
    pypto.set_vec_tile_shapes(*tiles.vector(crowded or saving))
    if (options := tiles.task_options(crowded, saving)) != tiles.pass_options():
        pypto.set_pass_options(**options)


def cast(tensor: Tensor, dtype: pypto.DataType) -> Tensor:
    """The tensor in `dtype`. PyPTO would emit an instruction for a cast to the same type too."""
    return tensor if tensor.dtype == dtype else pypto.cast(tensor, dtype)


def fp32(tensor: Tensor) -> Tensor:
    return cast(tensor, pypto.DT_FP32)
