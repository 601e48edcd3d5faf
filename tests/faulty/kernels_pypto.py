"""x and y are FP32 [M, N]. The tests find a failing line by its comment."""

import ctypes
import os
import time
from pathlib import Path

import pypto
from pypto import DYNAMIC, Tensor
from pypto.cost_model import _cost_model_run_once_data_from_host
from pypto.frontend.parser.entry import JitCallableWrapper

from swiglu_kit.atoms.rows_pypto import row_tile
from swiglu_kit.backends.ascend.tiles import VectorTiles


def _in_a_helper(tile):
    return tile * {}["scale"]  # helper


def _hang(mark):
    Path(f"{mark}.new").write_text(f"{os.getpid()} {os.getppid()}")
    os.rename(f"{mark}.new", mark)
    time.sleep(3600)


def _unhook_cost_model():
    JitCallableWrapper._run_with_cpu = staticmethod(_cost_model_run_once_data_from_host)


def double(x: Tensor([DYNAMIC, ...]), y: Tensor([DYNAMIC, ...]), tiles: VectorTiles, fault: str, mark: str):
    pypto.set_vec_tile_shapes(tiles.vec_m, tiles.vec_n)
    for row in pypto.loop(0, x.shape[0], tiles.tile_m, name="rows", idx_name="row"):
        tile = row_tile(x, row, tiles.tile_m)
        if fault == "python":
            tile = pypto.silu(tile)  # python
        if fault == "helper":
            tile = _in_a_helper(tile)
        if fault == "shapes":
            tile = tile + pypto.view(x, [3, 5], [0, 0])  # shapes
        if fault == "narrowed":
            whole = pypto.view(tile * 1.0, tile.shape, [0, 0], valid_shape=tile.shape) + 0.0
            tile = tile * 0.0 + pypto.view(whole, tile.shape, [0, 0], valid_shape=tile.valid_shape)
        if fault == "segfault":
            ctypes.string_at(0)  # segfault
        if fault == "hang":
            _hang(mark)
        y[row:, 0:] = tile * 2.0


def first_columns(x: Tensor([DYNAMIC, ...]), y: Tensor([DYNAMIC, ...]), tiles: VectorTiles, with_data: bool):
    """Little work on tensors of any size. `with_data` gives the cost model the whole tensors, as PyPTO would."""
    if with_data:
        _unhook_cost_model()
    pypto.set_vec_tile_shapes(tiles.vec_m, tiles.vec_n)
    for row in pypto.loop(0, x.shape[0], tiles.tile_m, name="rows", idx_name="row"):
        y[row:, 0:] = pypto.view(x, [tiles.tile_m, 256], [row, 0]) * 2.0
