"""Tile settings. The tuned values are in tiles.json."""

from dataclasses import dataclass, replace
from typing import Any

from swiglu_kit.backends.ascend.tiles import CubeTiles
from swiglu_kit.backends.triton.tiles import LinearTiles
from swiglu_kit.tiles import Shape, TileTable, powers, tunable


@dataclass(frozen=True)
class ForwardTiles(CubeTiles):
    """The inherited cube tiles are gate's and up's. The down projection is narrow and deep, so it has its own."""

    down_n: int = tunable(128, (32, 48, 64, 96, 128), "its L0 tile; at a small batch, enough to give each core one")
    down_k: int = tunable(256, powers(128, 8192), "depth of its L1 tile")

    def _down(self) -> CubeTiles:
        return CubeTiles(l0_m=self.l0_m, l0_k=self.l0_k, l0_n=self.down_n, l1_k=self.down_k)

    def down_cube(self) -> tuple[list[int], list[int], list[int]]:
        return self._down().cube()

    def broken_rule(self, itemsize: int) -> str | None:
        rule = self._down().broken_rule(itemsize)
        return super().broken_rule(itemsize) or (rule and f"in the down projection, {rule}")

    def workspace(self, shape: Shape) -> int:
        return self.tile_m * (3 * 4 * shape["i"] + 4 * shape["h"])  # gate, up, hidden and y, in FP32 at most

    def fitted(self, shape: Shape, itemsize: int) -> Any:
        tiles = super().fitted(shape, itemsize)
        return replace(tiles, down_k=tiles.down_k // 2) if itemsize == 4 and tiles.broken_rule(itemsize) else tiles

    def leads(self, shape: Shape, itemsize: int) -> list[Any]:
        if shape["m"] > 128:
            return [replace(lead, down_k=lead.l1_k) for lead in super().leads(shape, itemsize)]
        # A small batch has too many short tasks for the scheduler, unless each task holds several tiles.
        deep = super().leads(shape, itemsize)[0]
        deep = replace(deep, vec_m=min(deep.l0_m, 32), down_k=deep.l1_k)
        return [replace(deep, l1_reuse=reuse, down_n=columns) for reuse, columns in ((4, 128), (4, 96), (8, 96))]


ASCEND_FORWARD = TileTable(__file__, "ascend", "forward", ForwardTiles)
ASCEND_DOWN = TileTable(__file__, "ascend", "backward_down", CubeTiles)
TRITON_DOWN = TileTable(__file__, "triton", "down", LinearTiles)
# Fixed: up to this many tokens the down projection is ours. With more, cuBLAS is faster.
DECODE_ROWS = 64

TABLES = (ASCEND_FORWARD, ASCEND_DOWN, TRITON_DOWN)
