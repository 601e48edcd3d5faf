"""Tile settings. The tuned values are in tiles.json."""

from dataclasses import dataclass

from swiglu_kit.backends.ascend.tiles import VectorTiles
from swiglu_kit.backends.triton.tiles import ElementwiseTiles
from swiglu_kit.tiles import Tiles, TileTable


@dataclass(frozen=True)
class RowTiles(VectorTiles):
    columns = "n"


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
