"""An operator folder whose kernels fail in each of the ways that the simulator must survive."""

import torch

from swiglu_kit.backends.ascend import Kernel, Launch, simulator
from swiglu_kit.backends.ascend.tiles import VectorTiles

_DOUBLE = Kernel(__name__, "double", outputs=("y",), by_row=("x", "y"))
_FIRST_COLUMNS = Kernel(__name__, "first_columns", outputs=("y",), by_row=("x", "y"))
_TILES = VectorTiles(tile_m=16, vec_m=16, vec_n=64)


def double(x, fault="", mark="", tiles=_TILES):
    y = torch.full_like(x, torch.nan)
    _DOUBLE(x=x, y=y, tiles=tiles, fault=fault, mark=str(mark))
    return y


def timeline(rows, width, with_data=False):
    x, y = torch.empty(rows, width), torch.empty(rows, width)
    return simulator.timeline(Launch(_FIRST_COLUMNS, {"x": x, "y": y, "tiles": _TILES, "with_data": with_data}))
