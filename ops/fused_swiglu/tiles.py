"""Tile settings. The tuned values are in tiles.json."""

from dataclasses import dataclass, replace
from typing import Any

from swiglu_kit.backends.ascend import chip
from swiglu_kit.backends.ascend.tiles import CubeTiles, VectorTiles
from swiglu_kit.backends.triton.tiles import WAVE, ElementwiseTiles, PersistentTiles, blocks
from swiglu_kit.tiles import Shape, Tiles, TileTable, powers, tunable


@dataclass(frozen=True)
class SummingTiles(ElementwiseTiles):
    steps: int = tunable(16, powers(1, 64), "row blocks per program when db is wanted; each writes a row of sums")

    def broken_rule(self, itemsize: int) -> str | None:
        # Threads would share elements, and one could overwrite dy with y before another has read it.
        return "a block has fewer elements than threads" if self.block_m * self.block_n < 32 * self.warps else None

    @classmethod
    def by_rule(cls, shape: Shape) -> Any:
        # Long walks only where that leaves several waves of programs.
        return cls(2, 512, steps=next((steps for steps in (32, 8) if blocks(shape, 2 * steps, 512) > 8 * WAVE), 2))


@dataclass(frozen=True)
class SavingTiles(PersistentTiles):
    @classmethod
    def by_rule(cls, shape: Shape) -> Any:
        # With a short K the three stores weigh most, and programs that start in order write in order.
        tiles = super().by_rule(shape)
        return replace(tiles, programs=0, store_stages=1) if shape["k"] <= 512 else tiles


@dataclass(frozen=True)
class RecomputingTiles(PersistentTiles):
    @classmethod
    def by_rule(cls, shape: Shape) -> Any:
        return replace(super().by_rule(shape), store_stages=1)  # dy's block takes the room of a store buffer


@dataclass(frozen=True)
class ForwardTiles(CubeTiles):
    columns = "n"

    def workspace(self, shape: Shape) -> int:
        return 2 * 4 * self.tile_m * shape["n"]  # gate and up in FP32

    def carried(self, shape: Shape, itemsize: int) -> Any:
        if self.shares(shape["k"], itemsize, rows=self.tile_m):
            return self
        # The rows of x cannot stay in L1, so tall tiles stream them past the weights, if those can.
        tall = replace(self, tile_m=min(max(shape["m"] // 4, 128), 1024), cube_nbuffer=1)
        if self.shares(shape["k"], itemsize):
            return replace(tall, l1_k=1024, l1_reuse=min(self.l1_reuse, 4))
        return replace(tall, l1_k=512, l1_reuse=2) if shape["m"] > 512 else replace(tall, l1_k=1024, l1_reuse=1)


@dataclass(frozen=True)
class WeightTiles(CubeTiles):
    columns = "n"

    def workspace(self, shape: Shape) -> int:
        return 4 * 4 * shape["k"] * shape["n"]  # a part and a total of each gradient in FP32

    def carried(self, shape: Shape, itemsize: int) -> Any:
        tiles = replace(self, tile_m=2048 // itemsize)  # a tile's rows are this matmul's depth
        if shape["k"] * shape["n"] < 4 * chip.CUBE_CORES * self.l0_m * self.l0_n:
            return tiles
        # Two turns of the loop fill the cores even with large tasks.
        return replace(tiles, l1_reuse=16, vec_m=128, vec_n=128, vec_nbuffer=4, merge_any=True)


@dataclass(frozen=True)
class InputTiles(CubeTiles):
    columns = "k"

    def workspace(self, shape: Shape) -> int:
        return 2 * 4 * self.tile_m * shape["k"]  # the two products in FP32

    def carried(self, shape: Shape, itemsize: int) -> Any:
        if self.shares(shape["n"], itemsize):
            return self
        # Short row tiles waste little on a tail, and square vector tiles each wait for one cube tile of each product.
        tile_m = 256 if shape["m"] > 1024 else 128
        group = self.per_task(2 * self.count(shape["m"], shape["k"]), shape["n"])
        tiles = replace(self, tile_m=tile_m, vec_m=128, vec_n=128, vec_nbuffer=min(group, 4), merge_any=True)
        half = replace(tiles, l1_k=self.l1_k // 2, l1_reuse=group, cube_nbuffer=1)
        if half.streams(shape["n"], itemsize):
            return half
        return replace(tiles, l1_reuse=1, cube_nbuffer=group)  # nothing stays in L1, but loads overlap matmuls


ASCEND_FORWARD = TileTable(__file__, "ascend", "forward", ForwardTiles)
ASCEND_ACTIVATION = TileTable(__file__, "ascend", "backward_activation", VectorTiles)
ASCEND_WEIGHTS = TileTable(__file__, "ascend", "backward_weights", WeightTiles)
ASCEND_INPUT = TileTable(__file__, "ascend", "backward_input", InputTiles)
TRITON_FORWARD = TileTable(__file__, "triton", "forward", PersistentTiles)
TRITON_FORWARD_SAVING = TileTable(__file__, "triton", "forward_saving", SavingTiles)
TRITON_RECOMPUTED = TileTable(__file__, "triton", "backward_recomputed", RecomputingTiles)
TRITON_SAVED = TileTable(__file__, "triton", "backward_saved", SummingTiles)
# Fixed: what a recomputing backward holds of d_gate and d_up. Smaller chunks leave the GPU waiting for Python.
CHUNK_BYTES = 128 << 20

TABLES = (
    ASCEND_FORWARD,
    ASCEND_ACTIVATION,
    ASCEND_WEIGHTS,
    ASCEND_INPUT,
    TRITON_FORWARD,
    TRITON_FORWARD_SAVING,
    TRITON_RECOMPUTED,
    TRITON_SAVED,
)
PUBLISHED: dict[TileTable, Tiles] = {
    ASCEND_FORWARD: ForwardTiles(tile_m=512, vec_m=128, vec_n=128, vec_nbuffer=4, l1_k=256, l1_reuse=2),
    # The published 128 x 128 tile spills the unified buffer here, which the cost model cannot run.
    ASCEND_ACTIVATION: VectorTiles(tile_m=1024, vec_m=128, vec_n=64, vec_nbuffer=4),
    ASCEND_WEIGHTS: WeightTiles(tile_m=2048, vec_m=128, vec_n=128, vec_nbuffer=8, l1_k=256, l1_reuse=2),
    ASCEND_INPUT: InputTiles(tile_m=1024, vec_m=128, vec_n=128, vec_nbuffer=4, l0_k=64, l1_k=256, l0_n=256, l1_reuse=2),
}
