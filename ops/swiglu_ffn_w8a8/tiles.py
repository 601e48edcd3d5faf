"""Tile settings. The tuned values are in tiles.json."""

from dataclasses import dataclass, replace
from typing import Any

from swiglu_kit.backends.ascend import chip
from swiglu_kit.backends.ascend.plan import EVEN_COLUMNS, Product
from swiglu_kit.backends.ascend.tiles import CubeTiles, QuantizingTiles, cube_rows
from swiglu_kit.backends.triton.tiles import WAVE, LinearTiles, MatmulTiles, TokenTiles, blocks, row_class
from swiglu_kit.tiles import Shape, Tiles, TileTable, next_power, powers, tunable


@dataclass(frozen=True)
class FfnTiles(QuantizingTiles):
    """The cube's settings are the first matmul's. The second, wide and shallow, has the `down` ones."""

    l0_k: int = tunable(128, powers(32, 128), "L0 tile; whole 32-byte blocks of INT8")
    l0_n: int = tunable(128, powers(32, 128), "L0 tile; narrow ones give few columns to many cores")
    down_n: int = tunable(
        128, (*powers(32, 512), 640, 1024), "the second matmul's l0_n; with few rows, wide ones save loads"
    )
    down_k: int = tunable(512, (128, 256, 512, 768, 1024, 1536, 2048), "the second matmul's l1_k")
    down_reuse: int = tunable(2, (1, 2, 3, 4, 5, 8, 10, 20), "the second matmul's l1_reuse")
    out_m: int = tunable(16, powers(1, 128), "rows of a vector tile of y, which needs no whole rows")
    out_n: int = tunable(512, (*powers(64, 512), 640, 1024, 1280, 2048, 2560, 5120), "columns of a vector tile of y")

    def down(self) -> CubeTiles:
        l0_k = min(self.l0_k, chip.L0B_BYTES // 2 // self.down_n // 32 * 32)
        return CubeTiles(l0_m=self.l0_m, l0_k=l0_k, l0_n=self.down_n, l1_k=self.down_k)

    def pass_options(self) -> dict[str, Any]:
        # PyPTO numbers the kinds of cube task as it meets them, so 0 is the first matmul's.
        return {**super().pass_options(), "cube_l1_reuse_setting": {-1: self.down_reuse, 0: self.l1_reuse}}

    def buffer_use(self, itemsize: int) -> dict[str, tuple[int, int]]:
        down = {f"the second matmul's {name}": use for name, use in self.down().buffer_use(itemsize).items()}
        output = {"UB (three FP32 tiles of y)": (3 * 4 * self.out_m * self.out_n, chip.UB_BYTES)}
        return super().buffer_use(itemsize) | output | {name: use for name, use in down.items() if "UB" not in name}

    def broken_rule(self, itemsize: int) -> str | None:
        # Up to 32 rows the cube waits for L0B to fill, so the model's low price for a wide tile changes nothing.
        if self.down_n > 128 and self.l0_m > 32:
            return "down_n is over 128 with l0_m over 32, which the cost model runs faster than the cube can"
        return super().broken_rule(itemsize)

    def fitted(self, shape: Shape, itemsize: int) -> Any:
        # tile_m goes below the cube's 16 rows too: the vector unit has as much work here as the cube.
        tiles = self.with_rows(min(next_power(shape["m"]), 128), itemsize)
        return tiles if tiles.l0_m <= 32 else replace(tiles, down_n=min(tiles.down_n, 128))

    @classmethod
    def by_rule(cls, shape: Shape) -> Any:
        m, h, i = shape["m"], shape["h"], shape["i"]
        up = Product(m, cube_rows(m), h, 2 * i, 1).plan(EVEN_COLUMNS)
        down = Product(m, cube_rows(m), i, h, 1).plan(EVEN_COLUMNS)
        tiles = cls(down_n=down.l0_n, down_k=down.l1_k, down_reuse=down.l1_reuse, **up._asdict())
        whole = 2 * i <= tiles.vec_n  # else PyPTO's own tasks are long already, and merging any would idle the cores
        merged = min(max(1 if m <= 64 else 2, m * i >> 19), 8 if whole else 4)  # leaves a task for each vector core
        tiles = replace(tiles, vec_m=2, vec_nbuffer=merged, merge_any=whole and merged > 2)
        # One row of 32 x 256 tiles can be 40% slower where the last is ragged.
        return replace(tiles, out_m=32, out_n=256) if m > 32 else replace(tiles, out_m=16, out_n=512)

    def leads(self, shape: Shape, itemsize: int) -> list[Any]:
        # With few rows, the time goes to each load's latency and to starting tasks: so few of both.
        few = replace(self, l1_reuse=1, down_reuse=1, vec_m=2, vec_nbuffer=1)
        deep = replace(few, l0_n=128, l1_k=2560, down_k=1536, vec_nbuffer=2, out_m=32, out_n=256)
        return [
            replace(few, l0_n=32, l1_k=5120, down_n=640, down_k=256, out_m=8, out_n=1280),
            replace(deep, down_n=256),
            replace(deep, down_n=128, down_reuse=2, vec_nbuffer=4),
        ]


@dataclass(frozen=True)
class GatedProductTiles(MatmulTiles):
    """Triton waits for each INT8 dot, so in a large product two programs take turns on a multiprocessor."""

    @staticmethod
    def suit(m: int, k: int, n: int) -> bool:
        """With too few blocks for this depth, it is faster to split K, and SwiGLU must then wait for the splits."""
        return blocks({"m": row_class(m), "n": n}, 64, 64) > 40 + k // 128

    @classmethod
    def by_rule(cls, shape: Shape) -> Any:
        m, count = shape["m"], blocks(shape, 64, 64)
        if count <= WAVE:
            return cls(64, 32, 256) if count <= 0.75 * WAVE else cls(64, 64, 256, stages=4)
        if count <= 2 * WAVE or -m % 128 > 0.15 * m:
            return cls(64, 64, 128, stages=4)
        return cls(128, 64, 128, warps=8)


ASCEND_FORWARD = TileTable(__file__, "ascend", "forward", FfnTiles)
ASCEND_QUANTIZE = TileTable(__file__, "ascend", "quantize_rows", QuantizingTiles)
TRITON_QUANTIZE = TileTable(__file__, "triton", "quantize", TokenTiles)
TRITON_GATED = TileTable(__file__, "triton", "gated_product", GatedProductTiles)
TRITON_UP = TileTable(__file__, "triton", "up", LinearTiles)
TRITON_ACTIVATE = TileTable(__file__, "triton", "activate", TokenTiles)
TRITON_DOWN = TileTable(__file__, "triton", "down", LinearTiles)
# Fixed: the matrix unit reads INT8 only K-major. Past this many tokens, a copy beats transposing each block.
TRANSPOSED_ROWS = 1024

TABLES = (ASCEND_FORWARD, ASCEND_QUANTIZE, TRITON_QUANTIZE, TRITON_GATED, TRITON_UP, TRITON_ACTIVATE, TRITON_DOWN)
# Those of PyPTO's GLM-4.5 sample, as far as this kernel has them: the sample also splits the first matmul's K.
PUBLISHED: dict[TileTable, Tiles] = {
    ASCEND_FORWARD: FfnTiles(vec_m=2, l0_n=256, l1_reuse=1, down_n=256, down_k=384, down_reuse=1, out_m=2, out_n=5120)
}
