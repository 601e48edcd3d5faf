"""Tile settings. The tuned values are in tiles.json."""

import math
from dataclasses import dataclass, replace
from typing import Any

from swiglu_kit.backends.ascend import chip
from swiglu_kit.backends.ascend.tiles import WORKSPACE_BYTES, QuantizingTiles
from swiglu_kit.backends.triton.tiles import MatmulTiles, TokenTiles
from swiglu_kit.golden.quantize import BLOCK
from swiglu_kit.tiles import Shape, Tiles, TileTable, fixed, next_power, powers, tunable

from .mxfp8 import PAIR

_PAIRS = (1024, 1280, 1536, 2048, 2560, 3072, 3584, 4096, 5120, 6144, 7168)


@dataclass(frozen=True)
class GroupedTiles(QuantizingTiles):
    l0_k: int = tunable(128, powers(64, 128), "L0 tile; whole pairs of scale blocks")
    stitch: int = fixed(16, "loop iterations scheduled together; each needs workspace, and one fills the cores")

    def fitted(self, shape: Shape, itemsize: int) -> Any:
        # Room for twice an expert's even share, since a second row tile reads the weights again.
        rows = next_power(min(shape["m"], 2 * shape["m"] // shape["e"]))
        tiles = self.with_rows(min(max(rows, 16), 512), itemsize)
        return tiles if tiles.shares(shape["k"], itemsize) else replace(tiles, l1_reuse=1)


@dataclass(frozen=True)
class DecodingTiles(GroupedTiles):
    stitch: int = fixed(128, "loop iterations between barriers; fewer where their decoded weights pass 1 GiB")
    vec_nbuffer: int = tunable(4, (1, 2, 3, 4, 5, 6, 7, 8, 10, 12, 16), "vector tiles per task")
    blocks: int = tunable(256, powers(64, 512), "blocks of 32 decoded at a time; their FP32 steps must fit UB")
    pairs: int = tunable(
        2048, _PAIRS, "pairs of scales that one task transposes; decode tiles merge within its columns"
    )

    def scale_tile(self, k: int) -> tuple[int, int]:
        """Pairs along K, and columns. Whole columns, so that a decode tile waits for one task."""
        depth = min(256, -(-k // (8 * PAIR)) * 8)
        return depth, max(16, self.pairs // depth // 16 * 16)

    def block_rows(self, k: int) -> int:
        """Blocks of a K-major decode tile. PyPTO 0.2.0 fails on a reshape if tiles straddle those on its other side."""
        column, columns = k // BLOCK, math.gcd(self.scale_tile(k)[1], 128)
        fitting = range(1, self.blocks + 1)
        return max(n for n in fitting if column % n == 0 or (n % column == 0 and columns * column % n == 0))

    def buffer_use(self, itemsize: int) -> dict[str, tuple[int, int]]:
        decoding = {"UB (three FP32 tiles of blocks)": (3 * 4 * BLOCK * self.blocks, chip.UB_BYTES)}
        return super().buffer_use(itemsize) | decoding

    def fitted(self, shape: Shape, itemsize: int) -> Any:
        # Small weights: no more tiles to a task than leaves one task for each core.
        tiles, columns = super().fitted(shape, itemsize), min(shape["e"], shape["m"]) * shape["n"]
        decode_tiles = math.ceil(columns * shape["k"] / (BLOCK * self.blocks * chip.VECTOR_CORES))
        cube_tiles = math.ceil(columns / (self.l0_n * chip.CUBE_CORES))
        tiles = replace(tiles, stitch=max(1, min(self.stitch, WORKSPACE_BYTES // tiles.workspace(shape))))
        return replace(
            tiles, vec_nbuffer=min(tiles.vec_nbuffer, decode_tiles), l1_reuse=min(tiles.l1_reuse, cube_tiles)
        )

    def workspace(self, shape: Shape) -> int:
        k, n = shape["k"], shape["n"]
        return 2 * k * (n + self.tile_m) + 4 * self.tile_m * n  # both operands decoded, and their product

    @classmethod
    def by_rule(cls, shape: Shape) -> Any:
        experts, count = min(shape["e"], shape["m"]), math.ceil(shape["k"] * shape["n"] / (BLOCK * 512))
        tiles = cls(vec_m=2, blocks=512, pairs=5120 if experts * count > 8 * chip.VECTOR_CORES else 2048)

        def decoding(size: int) -> float:
            """Starting a task costs nearly two tiles, and on average half of the last wave is idle."""
            return max(1, experts * math.ceil(count / size) / chip.VECTOR_CORES + 0.5) * (size + 1.7)

        # The cubes wait for the decode, so short tasks keep up, and end soon after it.
        reuse = max(2, tiles.fitted(shape, 2).tile_m // 128)
        return replace(tiles, vec_nbuffer=min((1, 2, 3, 4, 5, 7, 10), key=decoding), l1_k=1024, l1_reuse=reuse)

    def leads(self, shape: Shape, itemsize: int) -> list[Any]:
        # Starting a task costs as much as a small tile does, so there is about one for each core.
        large = replace(self, vec_m=2, blocks=512, vec_nbuffer=10, l1_reuse=5)
        return [replace(large, pairs=pairs) for pairs in (5120, 2560)]


@dataclass(frozen=True)
class ScaledTiles(MatmulTiles):
    """The table's m is the mean number of tokens per expert."""

    block_k: int = tunable(64, powers(64, 512), "depth of one load: whole pairs of scales")

    @classmethod
    def by_rule(cls, shape: Shape) -> Any:
        # Room for twice the mean, since an expert's second row block decodes its weights again.
        block_m = min(128, max(16, 2 * next_power(shape["m"])))
        if block_m <= 32:
            return cls(block_m, 32, 256, stages=2)
        return cls(64, 64, 128) if block_m == 64 else cls(128, 64, 64, group=2)

    def fitted(self, shape: Shape, itemsize: int) -> Any:
        return self

    def takes_halves_in_turn(self) -> bool:
        """Whether a step is one pair of scales deep, and each half of K-major weights makes a dot of its own."""
        return self.block_k == 64 and self.block_n == 16 * self.warps

    def for_n_major(self) -> "ScaledTiles":
        """There a block's width is the length of each read from memory, and 32 bytes waste half of one."""
        return self if self.block_n >= 64 else replace(self, block_n=64, block_k=128)

    def shared_bytes(self, itemsize: int) -> int:
        """BF16 tokens, FP8 weights and their scales."""
        return self.stages * self.block_k * (2 * self.block_m + 2 * self.block_n + self.block_n // 16) + 1024


@dataclass(frozen=True)
class DecodedTiles(MatmulTiles):
    @classmethod
    def by_rule(cls, shape: Shape) -> Any:
        return cls(128, 128, 64, warps=8, stages=4)


ASCEND_FORWARD = TileTable(__file__, "ascend", "forward", DecodingTiles)
ASCEND_950 = TileTable(__file__, "ascend", "forward_950", GroupedTiles)
TRITON_GROUPED = TileTable(__file__, "triton", "grouped_swiglu", ScaledTiles)
TRITON_DECODED = TileTable(__file__, "triton", "grouped_swiglu_decoded", DecodedTiles)
TRITON_QUANTIZE = TileTable(__file__, "triton", "quantize_groups", TokenTiles)
# Fixed: past this many tokens per expert, decoding the weights once beats decoding them for each block of tokens.
DECODED_ROWS = 1024
# Fixed: the most decoded tokens and activations that a call holds. Each chunk more ends in a part-empty wave.
CHUNK_BYTES = 512 << 20

TABLES = (ASCEND_FORWARD, ASCEND_950, TRITON_GROUPED, TRITON_DECODED, TRITON_QUANTIZE)
# No published kernel runs on the 910B: these are the published one's vector tile, and the fused forward's cube tiles.
PUBLISHED: dict[TileTable, Tiles] = {ASCEND_FORWARD: DecodingTiles(vec_m=64, vec_n=256, blocks=512, l1_k=256)}
