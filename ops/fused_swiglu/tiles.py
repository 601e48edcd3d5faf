"""Tile settings. The tuned values are in tiles.json."""

import math
from dataclasses import dataclass, replace
from typing import Any

from swiglu_kit.backends.ascend import chip
from swiglu_kit.backends.ascend.plan import Product
from swiglu_kit.backends.ascend.tiles import VECTOR_TILE, CubeTiles, VectorTiles, cube_rows
from swiglu_kit.backends.triton.tiles import WAVE, ElementwiseTiles, PersistentTiles, blocks
from swiglu_kit.backends.triton.waves import GatedTiles, SavingTiles
from swiglu_kit.tiles import Shape, Tiles, TileTable, fixed, next_power, powers, tunable


@dataclass(frozen=True)
class SavedTiles(ElementwiseTiles):
    def broken_rule(self, itemsize: int) -> str | None:
        # Threads would share elements, and one could overwrite dy with y before another has read it.
        return "a block has fewer elements than threads" if self.block_m * self.block_n < 32 * self.warps else None

    @classmethod
    def by_rule(cls, shape: Shape) -> Any:
        return cls(2, 512)


@dataclass(frozen=True)
class SummingTiles(SavedTiles):
    steps: int = tunable(16, powers(1, 64), "row blocks per program, which then writes a row of sums for db")

    @classmethod
    def by_rule(cls, shape: Shape) -> Any:
        # Tall and narrow: a program's sums are few, and there are still many programs.
        if blocks(shape, 64, 128) > 64 * WAVE:
            return cls(8, 128, steps=8)
        return cls(16, 64, steps=4 if shape["m"] > 128 else 1)


@dataclass(frozen=True)
class RecomputingTiles(PersistentTiles):
    @classmethod
    def by_rule(cls, shape: Shape) -> Any:
        return replace(super().by_rule(shape), store_stages=1)  # dy's block takes the room of a store buffer


@dataclass(frozen=True)
class BiasedTiles(CubeTiles):
    cube_bias: bool = tunable(True, (False, True), "the cube adds the bias, for a load and room in L1; else the vector")

    def vector(self, crowded: bool = False) -> tuple[int, int]:
        tile = super().vector(crowded)
        # Half of a square tile keeps the cube tile's rows, which simulates up to a tenth faster.
        return (self.vec_m, self.vec_n // 2) if self.vec_m == self.vec_n != tile[0] else tile


@dataclass(frozen=True)
class ForwardTiles(BiasedTiles):
    columns = "n"

    def workspace(self, shape: Shape) -> int:
        return 2 * 4 * self.tile_m * shape["n"]  # gate and up in FP32

    def unbiased(self) -> "ForwardTiles":
        """The same tasks with no bias. Row tiles that share one on the cube count as one in `l1_reuse`."""
        stack = math.ceil(self.tile_m / self.l0_m) if self.cube_bias else 1
        return replace(self, l1_reuse=self.l1_reuse * stack, merge_any=True)

    def carried(self, shape: Shape, itemsize: int) -> Any:
        m, k, n = shape["m"], shape["k"], shape["n"]
        # Where L1 holds several row tiles, they share each load of a weight and of a bias.
        stack = next((rows for rows in (512, 256, 192) if 4 * rows <= m and self.shares(k + 1, itemsize, rows)), 0)
        product = Product(m, stack or cube_rows(m), k, n, itemsize, weights=2, biased=stack > 0)
        return replace(self.planned(product.or_shorter()), cube_bias=product.biased)


@dataclass(frozen=True)
class ActivationTiles(VectorTiles):
    partials: int = fixed(256, "row tiles whose shares of db are added at a time, set from the row count")

    def partials_vector(self) -> tuple[int, int]:
        """The vector tile that adds them. Few shares make it wide, which leaves few tasks to start."""
        return self.partials, VECTOR_TILE // self.partials

    def fitted(self, shape: Shape, itemsize: int) -> Any:
        tiles = super().fitted(shape, itemsize)
        return replace(tiles, partials=min(256, max(16, next_power(math.ceil(shape["m"] / tiles.tile_m)))))

    def carried(self, shape: Shape, itemsize: int) -> Any:
        # A sum over rows ends inside its vector tile, and the tasks make about two waves.
        rows = cube_rows(shape["m"])
        count = math.ceil(shape["m"] / rows) * math.ceil(shape["n"] * rows / 8192)
        merged = min(16, math.ceil(count / (2 * chip.VECTOR_CORES)))
        return replace(self, tile_m=rows, vec_m=rows, vec_n=8192 // rows, vec_nbuffer=merged)


@dataclass(frozen=True)
class WeightTiles(CubeTiles):
    columns = "n"

    def workspace(self, shape: Shape) -> int:
        return 4 * 4 * shape["k"] * shape["n"]  # a part and a total of each gradient in FP32

    def carried(self, shape: Shape, itemsize: int) -> Any:
        tiles = replace(self, tile_m=2048 // itemsize)  # a tile's rows are this matmul's depth
        if shape["m"] == 2 * tiles.tile_m:  # adding two parts would cost more than the loads that they share
            across = 2 * shape["k"] * math.ceil(shape["n"] / 128)
            plan = Product(128, 128, shape["m"], across, itemsize).plan(widths=(128,))
            return replace(self, tile_m=shape["m"], l1_k=plan.l1_k, l1_reuse=plan.l1_reuse, cube_nbuffer=1)
        if self.cube_nbuffer > 1:  # the entry's tile was too deep for reuse, and this one is not
            tiles = replace(tiles, l1_reuse=12, cube_nbuffer=1)
        if shape["k"] * shape["n"] < 4 * chip.CUBE_CORES * self.l0_m * self.l0_n:
            return tiles
        # Two turns of the loop fill the cores even with large tasks.
        return replace(tiles, l1_reuse=16, vec_m=128, vec_n=128, vec_nbuffer=4, merge_any=True)

    def leads(self, shape: Shape, itemsize: int) -> list[Any]:
        # One tile of all the rows shares no loads, but leaves the vector cores no partial sums to add.
        whole = replace(self, tile_m=next_power(shape["m"]), l1_reuse=1, cube_nbuffer=3)
        return ([whole] if shape["m"] <= 4096 else []) + super().leads(shape, itemsize)


@dataclass(frozen=True)
class InputTiles(CubeTiles):
    columns = "k"

    def workspace(self, shape: Shape) -> int:
        return 2 * 4 * self.tile_m * shape["k"]  # the two products in FP32

    def carried(self, shape: Shape, itemsize: int) -> Any:
        m = shape["m"]
        if m > 1024 and self.shares(shape["n"], itemsize):
            return replace(self, tile_m=math.ceil(self.tile_m / self.l0_m) * self.l0_m)
        return self.planned(Product(m, cube_rows(m), shape["n"], shape["k"], itemsize, copies=2).or_shorter())


ASCEND_FORWARD = TileTable(__file__, "ascend", "forward", ForwardTiles)
ASCEND_ACTIVATION = TileTable(__file__, "ascend", "backward_activation", ActivationTiles)
ASCEND_WEIGHTS = TileTable(__file__, "ascend", "backward_weights", WeightTiles)
ASCEND_INPUT = TileTable(__file__, "ascend", "backward_input", InputTiles)
TRITON_FORWARD = TileTable(__file__, "triton", "forward", GatedTiles)
TRITON_FORWARD_SAVING = TileTable(__file__, "triton", "forward_saving", SavingTiles)
TRITON_RECOMPUTED = TileTable(__file__, "triton", "backward_recomputed", RecomputingTiles)
TRITON_SAVED = TileTable(__file__, "triton", "backward_saved", SavedTiles)
TRITON_SUMMING = TileTable(__file__, "triton", "backward_summing", SummingTiles)
# Fixed: what a recomputing backward holds of d_gate and d_up. Smaller chunks leave the GPU waiting for Python.
CHUNK_BYTES = 128 << 20
# Fixed: above this many tokens, the forward copies weights whose lines straddle the cache's sectors.
STRADDLING_ROWS = 2048

TABLES = (
    ASCEND_FORWARD,
    ASCEND_ACTIVATION,
    ASCEND_WEIGHTS,
    ASCEND_INPUT,
    TRITON_FORWARD,
    TRITON_FORWARD_SAVING,
    TRITON_RECOMPUTED,
    TRITON_SAVED,
    TRITON_SUMMING,
)
PUBLISHED: dict[TileTable, Tiles] = {
    ASCEND_FORWARD: ForwardTiles(tile_m=512, vec_m=128, vec_n=128, vec_nbuffer=4, l1_k=256, l1_reuse=2),
    # The published 128 x 128 tile spills the unified buffer here, which the cost model cannot run.
    ASCEND_ACTIVATION: ActivationTiles(tile_m=1024, vec_m=128, vec_n=64, vec_nbuffer=4),
    ASCEND_WEIGHTS: WeightTiles(tile_m=2048, vec_m=128, vec_n=128, vec_nbuffer=8, l1_k=256, l1_reuse=2),
    ASCEND_INPUT: InputTiles(tile_m=1024, vec_m=128, vec_n=128, vec_nbuffer=4, l0_k=64, l1_k=256, l0_n=256, l1_reuse=2),
}
