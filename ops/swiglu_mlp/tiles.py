"""Tile settings. The tuned values are in tiles.json."""

from swiglu_kit.backends.ascend.tiles import CubeTiles
from swiglu_kit.tiles import TileTable

ASCEND_FORWARD = TileTable(__file__, "ascend", "forward", CubeTiles)
ASCEND_HIDDEN = TileTable(__file__, "ascend", "backward_hidden", CubeTiles)

TABLES = (ASCEND_FORWARD, ASCEND_HIDDEN)
