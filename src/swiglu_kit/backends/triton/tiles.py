"""The settings that Triton kernels share."""

import bisect
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from swiglu_kit.tiles import Shape, Tiles, next_power, powers, tunable

WAVE = 132  # an H100's multiprocessors. The rules below were fitted to measurements on one.
FINE_ROWS = 8192  # up to here, the rules for matmuls count each block of tokens
TALL_ROWS = 24576  # and up to here every fourth, for narrow weights that still make few waves
# The row counts that settings are chosen for. Any other gets those of the next.
ROW_CLASSES = sorted(
    {*powers(1, 1 << 19), *range(64, 1024, 64), *range(1024, FINE_ROWS, 128), *range(FINE_ROWS, TALL_ROWS + 1, 512)}
)


def row_class(m: int) -> int:
    return ROW_CLASSES[bisect.bisect_left(ROW_CLASSES, m)] if m <= TALL_ROWS else next_power(m)


def blocks(shape: Shape, block_m: int, block_n: int) -> int:
    return -(-shape["m"] // block_m) * -(-shape["n"] // block_n)


@dataclass(frozen=True)
class ElementwiseTiles(Tiles):
    block_m: int = tunable(1, powers(1, 64), "rows per program")
    block_n: int = tunable(1024, powers(128, 4096), "columns per program; 8 or more per thread give 16-byte loads")
    warps: int = tunable(4, (2, 4, 8), "warps per program")

    @classmethod
    def by_rule(cls, shape: Shape) -> Any:
        # In a short call, four elements to a thread finish sooner than eight.
        return cls(warps=4 if blocks(shape, 1, 1024) > 8 * WAVE else 8)

    def fitted(self, shape: Shape, itemsize: int) -> Any:
        # Narrow rows: the same elements per program, from more rows.
        block_n = min(self.block_n, next_power(shape["n"]))
        return replace(self, block_m=self.block_m * self.block_n // block_n, block_n=block_n)


@dataclass(frozen=True)
class TokenTiles(Tiles):
    """For a kernel with one program per token."""

    block: int = tunable(2048, powers(512, 16384), "columns held in registers; a wider row's rest is read twice")
    warps: int = tunable(4, (2, 4, 8, 16), "warps per program; few tokens need many to fill the card")

    @classmethod
    def by_rule(cls, shape: Shape) -> Any:
        block = min(8192, next_power(shape["n"]))
        return cls(block, warps=max(2, min(16, block // 128) if shape["m"] <= 2 * WAVE else min(8, block // 256)))

    def fitted(self, shape: Shape, itemsize: int) -> Any:
        return replace(self, block=min(self.block, next_power(shape["n"])))


@dataclass(frozen=True)
class MatmulTiles(Tiles):
    """For a kernel that multiplies [m, k] tokens by `weights` matrices of [k, n] at once."""

    block_m: int = tunable(128, powers(16, 256), "tokens per block")
    block_n: int = tunable(64, powers(16, 256), "columns of each weight per block; each has its own accumulator")
    block_k: int = tunable(64, powers(32, 512), "depth of one load")
    warps: int = tunable(4, (2, 4, 8), "warps per program; a thread has registers for 128 accumulators")
    stages: int = tunable(3, (2, 3, 4, 5, 6, 8), "loads in flight, which shared memory must hold")
    group: int = tunable(8, powers(1, 32), "row blocks that cross the columns together and share L2")

    weights: ClassVar[int] = 2
    row_class = staticmethod(row_class)

    @classmethod
    def ruled(cls, itemsize: int, m: int, k: int, n: int) -> Any:
        """The rule's settings, for a kernel that has no table."""
        shape = {"m": row_class(m), "k": k, "n": n}
        return cls.by_rule(shape).fitted(shape, itemsize)

    def shared_bytes(self, itemsize: int) -> int:
        """The loads in flight, and a block on its way out."""
        stage = (self.block_m + self.weights * self.block_n) * self.block_k
        return (self.stages * stage + self.block_m * self.block_n) * itemsize

    def starts_early(self) -> bool:
        """Whether to launch while the kernel before runs. That slows tall blocks which share a multiprocessor."""
        return self.block_m < 128

    def broken_rule(self, itemsize: int) -> str | None:
        if (accumulators := self.weights * self.block_m * self.block_n // (32 * self.warps)) > 128:
            return f"a thread would hold {accumulators} accumulators, and has registers for 128"
        return None

    def fitted(self, shape: Shape, itemsize: int) -> Any:
        tiles = replace(self, block_m=min(self.block_m, max(16, next_power(shape["m"]))))
        if itemsize == 4:  # without TF32 the products run on scalar units, whose operands take registers too
            return replace(tiles, block_m=min(tiles.block_m, 64), block_n=64, block_k=32, warps=8, stages=3)
        return tiles

    def within(self, shared_bytes: int, itemsize: int) -> Any:
        """These settings for a card with less shared memory than they were tuned on."""
        tiles = self
        while tiles.shared_bytes(itemsize) > shared_bytes:
            if tiles.stages > 3:
                tiles = replace(tiles, stages=tiles.stages - 1)
            elif tiles.block_k > 64:
                tiles = replace(tiles, block_k=tiles.block_k // 2)
            elif self.weights * tiles.block_n > tiles.block_m:
                tiles = replace(tiles, block_n=tiles.block_n // 2)
            else:
                tiles = replace(tiles, block_m=tiles.block_m // 2)
        return tiles


@dataclass(frozen=True)
class PersistentTiles(MatmulTiles):
    """For such a kernel whose programs each take block after block."""

    programs: int = tunable(2, (0, 1, 2, 3), "per multiprocessor (two overlap dots and epilogue), or 0: one per block")
    store_stages: int = tunable(2, (1, 2), "2 lets a block's store overlap the next block, from a buffer of its own")

    @classmethod
    def by_rule(cls, shape: Shape) -> Any:
        m, k = shape["m"], shape["k"]
        # Small problems: the smallest block of which one wave covers the output, with many loads in flight.
        for block_m, block_n, block_k, stages in (32, 64, 128, 5), (64, 64, 128, 4), (128, 64, 64, 6):
            if blocks(shape, block_m, block_n) <= WAVE:
                return cls(block_m, block_n, block_k, stages=stages, programs=0, store_stages=1)
        if m <= 64:  # reading the weights is all that counts
            return cls(64, 64, 128 if m <= 32 else 64, programs=0, store_stages=1)
        # The widest block loads least, which a card at its power limit turns into speed. But alone on its
        # multiprocessor it hides no epilogue, and its last wave wastes most.
        wide = blocks(shape, 128, 128)
        if (k > 512 and m > 256 and wide > 2.65 * WAVE) or (k > 2048 and 0.75 * WAVE < wide <= WAVE):
            if m > FINE_ROWS and -shape["n"] % 128 >= max(64, shape["n"] // 32):  # a half-empty last block
                return cls(256, 64, 64, warps=8, stages=4, programs=1)
            return cls(128, 128, 64, warps=8, stages=4, group=32, programs=1)
        return cls(128, 64, 64)


@dataclass(frozen=True)
class LinearTiles(MatmulTiles):
    """For one projection."""

    programs: int = tunable(2, (1, 2, 3, 4), "per multiprocessor, which a kernel that may split K splits it to reach")

    weights: ClassVar[int] = 1

    @classmethod
    def by_rule(cls, shape: Shape) -> Any:
        """For INT8 operands."""
        if shape["m"] > 64 and blocks(shape, 128, 128) > 0.7 * WAVE:
            return cls(128, 128, 128, warps=8)
        if shape["m"] > 64 and shape["k"] >= 5120 and blocks(shape, 128, 128) > WAVE // 4:
            return cls(128, 128, 128, warps=8, stages=5, programs=1)
        return cls(64, 64, 256) if shape["m"] <= 64 or blocks(shape, 64, 64) <= WAVE else cls(64, 64, 128, stages=4)


@dataclass(frozen=True)
class ProductTiles(LinearTiles):
    """For 16-bit operands of unaligned widths."""

    @classmethod
    def by_rule(cls, shape: Shape) -> Any:
        k = shape["k"]
        if k <= 128:  # writing is all that counts
            return cls(64, 128, 64, programs=1)
        if k >= 3072 and shape["m"] > 128 and blocks(shape, 256, 128) > 0.85 * WAVE:
            return cls(256, 128, 64, warps=8, programs=1)
        if shape["m"] > 64 and (k >= 4096 or blocks(shape, 128, 128) > WAVE // 2):
            return cls(128, 128, 64, warps=8, stages=5 if k >= 1536 else 3, programs=1)
        return cls(64, 64, 128, programs=1)


@dataclass(frozen=True)
class ShiftedTiles(LinearTiles):
    """For few tokens, and an unaligned weight that is read in place."""

    @classmethod
    def by_rule(cls, shape: Shape) -> Any:
        return cls(64, 64, 128) if shape["m"] <= 64 else cls(128, 64, 64, stages=4)
