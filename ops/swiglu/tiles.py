"""Tile settings. The tuned values are in tiles.json."""

import math
from dataclasses import dataclass, replace
from typing import Any

from swiglu_kit.backends.ascend import chip
from swiglu_kit.backends.ascend.tiles import VectorTiles
from swiglu_kit.backends.triton.tiles import ElementwiseTiles
from swiglu_kit.tiles import Shape, Tiles, TileTable, next_power


@dataclass(frozen=True)
class RowTiles(VectorTiles):
    columns = "n"

    def _count(self, shape: Shape) -> int:
        return math.ceil(shape["m"] / self.vec_m) * math.ceil(shape["n"] / self.vec_n)

    def fitted(self, shape: Shape, itemsize: int) -> Any:
        # With few rows, smaller tasks reach more of the cores.
        tiles = super().fitted(shape, itemsize)
        per_core = next_power(math.ceil(tiles._count(shape) / chip.VECTOR_CORES))
        return replace(tiles, vec_nbuffer=min(self.vec_nbuffer, per_core))

    def carried(self, shape: Shape, itemsize: int) -> Any:
        tiles = self.fitted(shape, itemsize)
        while tiles._count(shape) <= 8 and tiles.vec_n > 128:  # and so do smaller tiles
            tiles = replace(tiles, vec_m=max(16, tiles.vec_m), vec_n=tiles.vec_n // 2)
        return replace(self, vec_m=tiles.vec_m, vec_n=tiles.vec_n)


ASCEND_FORWARD = TileTable(__file__, "ascend", "forward", RowTiles)
ASCEND_BACKWARD = TileTable(__file__, "ascend", "backward", RowTiles)
TRITON_FORWARD = TileTable(__file__, "triton", "forward", ElementwiseTiles)
TRITON_BACKWARD = TileTable(__file__, "triton", "backward", ElementwiseTiles)

TABLES = (ASCEND_FORWARD, ASCEND_BACKWARD, TRITON_FORWARD, TRITON_BACKWARD)
PUBLISHED: dict[TileTable, Tiles] = {
    ASCEND_FORWARD: RowTiles(tile_m=512, vec_m=128, vec_n=128, vec_nbuffer=4),
    # The published 128 x 128 tile spills the unified buffer in a backward kernel, which the cost model cannot run.
    ASCEND_BACKWARD: RowTiles(tile_m=1024, vec_m=128, vec_n=64, vec_nbuffer=4),
}
