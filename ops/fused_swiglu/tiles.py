"""Tile settings. The tuned values are in tiles.json."""

from dataclasses import dataclass

from swiglu_kit.backends.ascend.tiles import CubeTiles, VectorTiles
from swiglu_kit.backends.triton.tiles import ElementwiseTiles, PersistentTiles
from swiglu_kit.tiles import Tiles, TileTable, powers, tunable


@dataclass(frozen=True)
class SummingTiles(ElementwiseTiles):
    steps: int = tunable(32, powers(1, 64), "row blocks per program when db is wanted; each writes a row of sums")


ASCEND_FORWARD = TileTable(__file__, "ascend", "forward", CubeTiles)
ASCEND_ACTIVATION = TileTable(__file__, "ascend", "backward_activation", VectorTiles)
ASCEND_WEIGHTS = TileTable(__file__, "ascend", "backward_weights", CubeTiles)
ASCEND_INPUT = TileTable(__file__, "ascend", "backward_input", CubeTiles)
TRITON_FORWARD = TileTable(__file__, "triton", "forward", PersistentTiles)
TRITON_FORWARD_SAVING = TileTable(__file__, "triton", "forward_saving", PersistentTiles)
TRITON_RECOMPUTED = TileTable(__file__, "triton", "backward_recomputed", PersistentTiles)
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
    ASCEND_FORWARD: CubeTiles(tile_m=512, vec_m=128, vec_n=128, vec_nbuffer=4, l1_k=256, l1_reuse=2),
    # The published 128 x 128 tile spills the unified buffer here, which the cost model cannot run.
    ASCEND_ACTIVATION: VectorTiles(tile_m=1024, vec_m=128, vec_n=64, vec_nbuffer=4),
    ASCEND_WEIGHTS: CubeTiles(tile_m=2048, vec_m=128, vec_n=128, vec_nbuffer=8, l1_k=256, l1_n=256, l1_reuse=2),
    ASCEND_INPUT: CubeTiles(
        tile_m=1024, vec_m=128, vec_n=128, vec_nbuffer=4, l0_k=64, l1_k=256, l0_n=256, l1_n=256, l1_reuse=2
    ),
}
