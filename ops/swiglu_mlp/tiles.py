"""Tile settings. The tuned values are in tiles.json."""

import math
from dataclasses import dataclass, replace
from typing import Any

from swiglu_kit.backends.ascend import chip
from swiglu_kit.backends.ascend.tiles import CubeTiles
from swiglu_kit.backends.triton.tiles import LinearTiles
from swiglu_kit.tiles import Shape, TileTable, next_power, powers, tunable

_DOWN_COLUMNS = (32, 48, 64, 96, 128)


@dataclass(frozen=True)
class ForwardTiles(CubeTiles):
    """The inherited cube tiles are gate's and up's. The down projection is narrow and deep, so it has its own."""

    down_n: int = tunable(128, _DOWN_COLUMNS, "its L0 tile; at a small batch, enough to give each core one")
    down_k: int = tunable(256, powers(128, 8192), "depth of its L1 tile")

    def _down(self) -> CubeTiles:
        return CubeTiles(l0_m=self.l0_m, l0_k=self.l0_k, l0_n=self.down_n, l1_k=self.down_k)

    def down_cube(self) -> tuple[list[int], list[int], list[int]]:
        return self._down().cube()

    def buffer_use(self, itemsize: int) -> dict[str, tuple[int, int]]:
        down = self._down().buffer_use(itemsize).items()
        return super().buffer_use(itemsize) | {f"the down projection's {n}": use for n, use in down if "UB" not in n}

    def broken_rule(self, itemsize: int) -> str | None:
        rule = self._down().broken_rule(itemsize)
        return super().broken_rule(itemsize) or (rule and f"in the down projection, {rule}")

    def workspace(self, shape: Shape) -> int:
        return self.tile_m * (3 * 4 * shape["i"] + 4 * shape["h"])  # gate, up, hidden and y, in FP32 at most

    def fitted(self, shape: Shape, itemsize: int) -> Any:
        tiles = super().fitted(shape, itemsize)
        return replace(tiles, down_k=tiles.down_k // 2) if itemsize == 4 and tiles.broken_rule(itemsize) else tiles

    def carried(self, shape: Shape, itemsize: int) -> Any:
        if shape["m"] > 128:
            return self
        # One task for each cube core, in both stages.
        reuse = math.ceil(2 * shape["i"] / self.l0_n / chip.CUBE_CORES)
        columns = next((n for n in _DOWN_COLUMNS if n * chip.CUBE_CORES >= shape["h"]), _DOWN_COLUMNS[-1])
        return replace(self, l1_reuse=min(reuse, self.l1_reuse), down_n=columns)

    def leads(self, shape: Shape, itemsize: int) -> list[Any]:
        rows = min(512, max(16, next_power(shape["m"])))  # each row tile reads all the weights
        depth = (1024 if rows <= 64 else 512) * 2 // itemsize
        deep = replace(self, tile_m=rows, l0_m=min(rows, 128), l0_n=128, l1_k=depth, down_k=depth)
        # A small batch has too many short tasks for the scheduler, unless each task holds several tiles.
        merges = ((8, 96), (4, 96), (4, 128)) if rows <= 64 else ((2, 128), (4, 128), (2, 96))
        return [replace(deep, l1_reuse=reuse, down_n=columns) for reuse, columns in merges]


@dataclass(frozen=True)
class DownTiles(LinearTiles):
    @classmethod
    def by_rule(cls, shape: Shape) -> Any:
        return cls(64, 64, 128)


ASCEND_FORWARD = TileTable(__file__, "ascend", "forward", ForwardTiles)
ASCEND_DOWN = TileTable(__file__, "ascend", "backward_down", CubeTiles)
TRITON_DOWN = TileTable(__file__, "triton", "down", DownTiles)
# Fixed: up to this many tokens the down projection is ours. With more, cuBLAS is faster.
DECODE_ROWS = 64

TABLES = (ASCEND_FORWARD, ASCEND_DOWN, TRITON_DOWN)
