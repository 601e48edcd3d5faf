"""Tile settings. The tuned values are in tiles.json."""

from dataclasses import dataclass, replace
from typing import Any

from swiglu_kit.backends.ascend import chip
from swiglu_kit.backends.ascend.tiles import QuantizingTiles
from swiglu_kit.backends.triton.tiles import LinearTiles, TokenTiles
from swiglu_kit.tiles import Shape, TileTable, next_power, powers, tunable


@dataclass(frozen=True)
class FfnTiles(QuantizingTiles):
    """The cube's settings are the first matmul's, and the second's but for `down_n`."""

    tile_m: int = tunable(128, powers(1, 1024), "rows per loop iteration; a tail costs as much as a full tile")
    l0_k: int = tunable(128, powers(32, 128), "L0 tile; whole 32-byte blocks of INT8")
    l0_n: int = tunable(128, powers(32, 128), "L0 tile; narrow ones give few columns to many cores")
    down_n: int = tunable(128, powers(32, 128), "the second matmul's l0_n")
    out_m: int = tunable(16, powers(1, 128), "rows of a vector tile of y, which needs no whole rows")
    out_n: int = tunable(512, powers(64, 8192), "columns of a vector tile of y")

    def down_cube(self) -> tuple[list[int], list[int], list[int]]:
        return replace(self, l0_n=self.down_n).cube()

    def buffer_use(self, itemsize: int) -> dict[str, tuple[int, int]]:
        wider = replace(self, l0_n=max(self.l0_n, self.down_n))
        output = {"UB (three FP32 tiles of y)": (3 * 4 * self.out_m * self.out_n, chip.UB_BYTES)}
        return QuantizingTiles.buffer_use(wider, itemsize) | output

    def fitted(self, shape: Shape, itemsize: int) -> Any:
        # Below the cube's 16 rows too: the vector unit has as much work here as the cube.
        return replace(super().fitted(shape, itemsize), tile_m=min(self.tile_m, next_power(shape["m"])))


ASCEND_FORWARD = TileTable(__file__, "ascend", "forward", FfnTiles)
ASCEND_QUANTIZE = TileTable(__file__, "ascend", "quantize_rows", QuantizingTiles)
TRITON_QUANTIZE = TileTable(__file__, "triton", "quantize", TokenTiles)
TRITON_UP = TileTable(__file__, "triton", "up", LinearTiles)
TRITON_ACTIVATE = TileTable(__file__, "triton", "activate", TokenTiles)
TRITON_DOWN = TileTable(__file__, "triton", "down", LinearTiles)
# Fixed: the matrix unit reads INT8 only K-major. Past this many tokens, a copy beats transposing each block.
TRANSPOSED_ROWS = 1024

TABLES = (ASCEND_FORWARD, ASCEND_QUANTIZE, TRITON_QUANTIZE, TRITON_UP, TRITON_ACTIVATE, TRITON_DOWN)
