"""Tile settings. The tuned values are in tiles.json."""

from dataclasses import dataclass
from typing import Any

from swiglu_kit.backends.ascend import chip
from swiglu_kit.backends.ascend.tiles import QuantizingTiles
from swiglu_kit.golden.quantize import BLOCK
from swiglu_kit.tiles import Shape, TileTable, fixed, next_power, powers, tunable


@dataclass(frozen=True)
class GroupedTiles(QuantizingTiles):
    l0_k: int = tunable(128, powers(64, 128), "L0 tile; whole pairs of scale blocks")
    stitch: int = fixed(16, "loop iterations scheduled together; each needs workspace, and one fills the cores")

    def fitted(self, shape: Shape, itemsize: int) -> Any:
        # Room for twice an expert's even share, since a second row tile reads the weights again.
        return super().fitted({**shape, "m": min(shape["m"], next_power(2 * shape["m"] // shape["e"]))}, itemsize)


@dataclass(frozen=True)
class DecodingTiles(GroupedTiles):
    blocks: int = tunable(256, (64, 128, 256, 320, 384, 448, 512), "blocks of 32 decoded at a time; they must fit UB")
    columns: int = tunable(
        256, (64, 128, 160, 192, 256, 320, 384, 448, 512, 640, 896, 1024), "columns whose scales one task transposes"
    )

    def buffer_use(self, itemsize: int) -> dict[str, tuple[int, int]]:
        decoding = {"UB (three FP32 tiles of blocks)": (3 * 4 * BLOCK * self.blocks, chip.UB_BYTES)}
        return super().buffer_use(itemsize) | decoding


ASCEND_FORWARD = TileTable(__file__, "ascend", "forward", DecodingTiles)
ASCEND_950 = TileTable(__file__, "ascend", "forward_950", GroupedTiles)

TABLES = (ASCEND_FORWARD, ASCEND_950)
