"""Tile settings. The tuned values are in tiles.json."""

from dataclasses import dataclass, replace
from typing import Any

from swiglu_kit.backends.ascend.plan import COLUMNS, EVEN_COLUMNS, Product
from swiglu_kit.backends.ascend.tiles import CubeTiles, cube_rows
from swiglu_kit.backends.triton.tiles import LinearTiles
from swiglu_kit.ops.fused_swiglu.tiles import BiasedTiles
from swiglu_kit.tiles import Shape, Tiles, TileTable, next_power, powers, tunable


@dataclass(frozen=True)
class ForwardTiles(BiasedTiles):
    """The inherited cube tiles are gate's and up's. The down projection is narrow and deep, so it has its own."""

    down_n: int = tunable(128, sorted(COLUMNS), "its L0 tile; at a small batch, enough to give each core one")
    down_k: int = tunable(256, powers(128, 8192), "depth of its L1 tile")
    down_reuse: int = tunable(2, (1, 2, 3, 4, 6, 8, 12, 16), "its l1_reuse")

    def _down(self) -> CubeTiles:
        return CubeTiles(l0_m=self.l0_m, l0_k=self.l0_k, l0_n=self.down_n, l1_k=self.down_k)

    def down_cube(self) -> tuple[list[int], list[int], list[int]]:
        return self._down().cube()

    def pass_options(self) -> dict[str, Any]:
        # PyPTO numbers the kinds of cube task as it meets them, and gate's and up's are alike: each has one reader.
        reuse = {-1: self.down_reuse, 0: self.l1_reuse}
        return super().pass_options() | {"cube_l1_reuse_setting": reuse}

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

    @classmethod
    def by_rule(cls, shape: Shape) -> Any:
        m, h, i = shape["m"], shape["h"], shape["i"]
        down = Product(m, cube_rows(m), i, h, 2).plan()
        tiles = cls(down_n=down.l0_n, down_k=down.l1_k, down_reuse=down.l1_reuse, cube_bias=False)
        # Cube tiles that straddle vector tiles would be of more kinds than `pass_options` numbers.
        return tiles.planned(Product(m, cube_rows(m), h, i, 2, weights=2), EVEN_COLUMNS)

    def leads(self, shape: Shape, itemsize: int) -> list[Any]:
        rows = min(512, max(16, next_power(shape["m"])))  # each row tile reads all the weights
        depth = (1024 if rows <= 64 else 512) * 2 // itemsize
        deep = replace(self, tile_m=rows, l0_m=min(rows, 128), l0_n=128, l1_k=depth, down_k=depth)
        # A small batch has too many short tasks for the scheduler, unless each task holds several tiles.
        merges = ((8, 96), (4, 96), (4, 128)) if rows <= 64 else ((2, 128), (4, 128), (2, 96))
        return [replace(deep, l1_reuse=reuse, down_n=columns, down_reuse=reuse) for reuse, columns in merges]


@dataclass(frozen=True)
class HiddenTiles(CubeTiles):
    @classmethod
    def by_rule(cls, shape: Shape) -> Any:
        return cls().planned(Product(shape["m"], cube_rows(shape["m"]), shape["h"], shape["i"], 2))


@dataclass(frozen=True)
class DownTiles(LinearTiles):
    @classmethod
    def by_rule(cls, shape: Shape) -> Any:
        return cls(64, 64, 128)


ASCEND_FORWARD = TileTable(__file__, "ascend", "forward", ForwardTiles)
ASCEND_DOWN = TileTable(__file__, "ascend", "backward_down", HiddenTiles)
TRITON_DOWN = TileTable(__file__, "triton", "down", DownTiles)
# Fixed: up to this many tokens the down projection is ours. With more, cuBLAS is faster.
DECODE_ROWS = 64

TABLES = (ASCEND_FORWARD, ASCEND_DOWN, TRITON_DOWN)
# No MLP is published, so each product has the published forward's settings.
PUBLISHED: dict[TileTable, Tiles] = {
    ASCEND_FORWARD: ForwardTiles(tile_m=512, vec_m=128, vec_n=128, vec_nbuffer=4, l1_k=256, l1_reuse=2),
    ASCEND_DOWN: HiddenTiles(tile_m=512, vec_m=128, vec_n=128, vec_nbuffer=4, l1_k=256, l1_reuse=2),
}
