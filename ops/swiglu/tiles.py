"""Tile settings. The tuned values are in tiles.json."""

import math
from dataclasses import dataclass, replace
from typing import Any

from swiglu_kit.backends.ascend import chip
from swiglu_kit.backends.ascend.tiles import VectorTiles
from swiglu_kit.backends.triton.tiles import ElementwiseTiles
from swiglu_kit.tiles import Shape, Tiles, TileTable, next_power, powers

# The cycles at which the cost model starts a launch's first tasks, and its price for an element.
_STARTS = (0, 200, *range(2900, 4500, 200), *range(2900, 4500, 200), *range(4500, 6300, 300))
_ELEMENT = 0.135


@dataclass(frozen=True)
class RowTiles(VectorTiles):
    columns = "n"

    def _count(self, shape: Shape) -> int:
        return math.ceil(shape["m"] / self.vec_m) * math.ceil(shape["n"] / self.vec_n)

    def fitted(self, shape: Shape, itemsize: int) -> Any:
        # With few rows, the smallest tasks that make one wave. A task's tiles all come from one loop iteration.
        tiles = super().fitted(shape, itemsize)
        cores = max(1, chip.VECTOR_CORES // math.ceil(shape["m"] / tiles.tile_m))
        per_core = math.ceil(tiles._count({**shape, "m": min(shape["m"], tiles.tile_m)}) / cores)
        return replace(tiles, vec_nbuffer=min(self.vec_nbuffer, per_core))

    def carried(self, shape: Shape, itemsize: int) -> Any:
        size, widest = self.vec_m * self.vec_n, shape["n"] + 63
        options = [
            replace(self, tile_m=512, vec_m=rows, vec_n=columns)
            for rows in powers(16, min(128, max(16, shape["m"])))
            for columns in range(64, min(size // rows, widest) + 1, 64)
        ]
        if few := [tiles for tiles in options if tiles._count(shape) <= len(_STARTS)]:
            return min(few, key=lambda tiles: (tiles._cycles(shape), tiles._count(shape)))
        # Tiles of different iterations cannot share a task, so many narrow rows need taller iterations.
        tiles = self.fitted(shape, itemsize)
        rows = tiles.vec_m * next_power(math.ceil(min(4, tiles.vec_nbuffer) / math.ceil(shape["n"] / tiles.vec_n)))
        return replace(self, tile_m=max(self.tile_m, tiles.vec_m, min(rows, shape["m"] // self.stitch)))

    def _cycles(self, shape: Shape) -> float:
        """When the last task of a tiny case ends, less what every task costs."""
        widths = [min(self.vec_n, shape["n"] - column) for column in range(0, shape["n"], self.vec_n)]
        tasks = sorted(widths * math.ceil(shape["m"] / self.vec_m), reverse=True)
        return max(start + _ELEMENT * self.vec_m * width for start, width in zip(_STARTS, tasks, strict=False))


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
