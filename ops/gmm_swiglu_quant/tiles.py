"""Tile settings. The tuned values are in tiles.json."""

from swiglu_kit.tiles import TileTable

TABLES: tuple[TileTable, ...] = ()
