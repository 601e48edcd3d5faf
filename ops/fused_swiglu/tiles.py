"""Tile settings. The tuned values are in tiles.json."""

from dataclasses import dataclass, replace
from typing import Any

from swiglu_kit.backends.ascend import chip
from swiglu_kit.backends.ascend.tiles import CubeTiles, VectorTiles
from swiglu_kit.backends.triton.tiles import WAVE, ElementwiseTiles, PersistentTiles, blocks
from swiglu_kit.backends.triton.waves import GatedTiles, SavingTiles
from swiglu_kit.tiles import Shape, Tiles, TileTable, next_power, powers, tunable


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
class RecomputingTiles(PersistentTiles):
    @classmethod
    def by_rule(cls, shape: Shape) -> Any:
        return replace(super().by_rule(shape), store_stages=1)  # dy's block takes the room of a store buffer


def _square(tiles: CubeTiles, tile_m: int, vec_nbuffer: int) -> CubeTiles:
    """For deep products: short row tiles waste little on a tail, and a square vector tile waits for two cube tiles."""
    unshared = replace(tiles, tile_m=tile_m, l1_reuse=1, cube_nbuffer=1)
    return replace(unshared, vec_m=128, vec_n=128, vec_nbuffer=vec_nbuffer, merge_any=True)


@dataclass(frozen=True)
class ForwardTiles(CubeTiles):
    columns = "n"

    def workspace(self, shape: Shape) -> int:
        return 2 * 4 * self.tile_m * shape["n"]  # gate and up in FP32

    def carried(self, shape: Shape, itemsize: int) -> Any:
        m, k, n = shape["m"], shape["k"], shape["n"]
        if self.shares(k + 1, itemsize, rows=self.tile_m):  # a full L1 has no room for the bias
            return self
        if m > 2048 and self.shares(k, itemsize):  # tall tiles stream x past the weights
            return replace(self, tile_m=1024, l1_k=1024, l1_reuse=4, cube_nbuffer=1, vec_nbuffer=4)
        tiles = _square(self, 128, vec_nbuffer=2 if m * n > chip.VECTOR_CORES * 128 * 128 else 1)
        group = tiles.per_task(m, n, k)
        if l1_k := tiles.streamed(k, itemsize, min(max(m, 16), 128), spare=4 * self.l0_n):
            if m > 8192:  # among so many waves, a half-empty last one costs less than small tasks' starts
                return replace(tiles, l1_k=l1_k, l1_reuse=16, vec_nbuffer=4)
            return replace(tiles, l1_k=l1_k, l1_reuse=group)
        if m > 1024:  # nothing stays in L1, but four tiles share some of their loads
            return replace(tiles, tile_m=256, l1_k=512, l1_reuse=2)
        return replace(tiles, l1_k=896 if m > 64 else 1024, cube_nbuffer=group)


@dataclass(frozen=True)
class WeightTiles(CubeTiles):
    columns = "n"

    def workspace(self, shape: Shape) -> int:
        return 4 * 4 * shape["k"] * shape["n"]  # a part and a total of each gradient in FP32

    def carried(self, shape: Shape, itemsize: int) -> Any:
        tiles = replace(self, tile_m=2048 // itemsize)  # a tile's rows are this matmul's depth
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
        if self.shares(shape["n"], itemsize):
            return self
        tiles = _square(self, 256 if shape["m"] > 1024 else 128, vec_nbuffer=1)
        group = tiles.per_task(shape["m"], shape["k"], shape["n"])
        tiles = replace(tiles, vec_nbuffer=min(group, 4))
        if l1_k := tiles.streamed(shape["n"], itemsize, min(max(shape["m"], 16), 128)):
            return replace(tiles, l1_k=l1_k, l1_reuse=group)
        return replace(tiles, cube_nbuffer=group)  # nothing stays in L1, but one tile's loads overlap another's matmuls


ASCEND_FORWARD = TileTable(__file__, "ascend", "forward", ForwardTiles)
ASCEND_ACTIVATION = TileTable(__file__, "ascend", "backward_activation", VectorTiles)
ASCEND_WEIGHTS = TileTable(__file__, "ascend", "backward_weights", WeightTiles)
ASCEND_INPUT = TileTable(__file__, "ascend", "backward_input", InputTiles)
TRITON_FORWARD = TileTable(__file__, "triton", "forward", GatedTiles)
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
