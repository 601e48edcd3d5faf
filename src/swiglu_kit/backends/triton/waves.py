"""Chooses how to compute gate and up, from an estimate of each way's time on an H100.

Blocks run in waves of one to a multiprocessor. Between a hundred and a few thousand tokens there are only a few waves,
so which block size is best turns on how full the last one is. The constants are fitted to measurements.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from swiglu_kit.backends.triton.tiles import FINE_ROWS, TALL_ROWS, WAVE, PersistentTiles, blocks
from swiglu_kit.tiles import Shape, next_power, tunable

_BYTES_PER_US = 3e6
_LAUNCH_US = 3.0
_FEW_WAVES = 6  # of the widest block. With more, how full the last one is matters little
_TAIL_US = 2.0  # for a second launch, beyond the first one's cost


class _Block(NamedTuple):
    settings: tuple[Any, ...]  # PersistentTiles' fields, in order
    # Microseconds for 1024 of K, in the only wave and in one of several, and to finish the block.
    alone: float
    shared: float
    epilogue: float


_BLOCKS = (
    _Block((32, 64, 128, 4, 5, 8, 0, 1), 2.6, 2.81, 1.63),
    _Block((64, 64, 128, 4, 4, 8, 1, 1), 3.07, 3.98, 1.95),
    _Block((64, 64, 64, 4, 3, 8, 0, 1), 7.68, 3.8, 0.77),
    _Block((128, 64, 64, 4, 6, 8, 1, 1), 5.31, 6.52, 2.91),
    _Block((128, 64, 64, 4, 3, 8, 2, 2), 8.15, 6.55, 1.0),
    _Block((64, 128, 64, 4, 5, 8, 1, 1), 5.45, 5.98, 3.05),
    _Block((128, 128, 64, 8, 4, 32, 1, 2), 11.0, 10.24, 4.08),
)


@dataclass(frozen=True)
class GatedTiles(PersistentTiles):
    """For the fused forward."""

    tail: int = tunable(0, (0,), "last columns, left to a launch of smaller blocks in place of a part-empty wave")
    tail_rows: int = tunable(0, (0,), "the same for the last rows, where the weights are too narrow for a `tail`")
    cublas: bool = tunable(False, (False, True), "cuBLAS writes both products in FP32, and a kernel activates them")

    written: ClassVar[int] = 1  # [m, n] matrices

    @classmethod
    def by_rule(cls, shape: Shape) -> Any:
        if shape["m"] > (FINE_ROWS if blocks(shape, 128, 128) > _FEW_WAVES * WAVE else TALL_ROWS):
            tiles = super().by_rule(shape)
            # Where L2 holds the weights, programs that go along a row of blocks share their tokens.
            return replace(tiles, group=1) if tiles.programs == 2 and 4 * shape["k"] * shape["n"] < 8 << 20 else tiles
        time_us, tiles = cls._ways(shape)[0]
        if cls._cublas_us(shape) < time_us:
            return replace(tiles, cublas=True)
        return super().by_rule(shape) if shape["m"] <= 32 else tiles

    @classmethod
    def wants_k_major(cls, m: int, k: int) -> bool:
        """Whether a transposed copy of [K, N] weights pays. Only K-major ones can be paired into one wide dot."""
        return m > FINE_ROWS and next_power(m) >= 16 * k

    def leads(self, shape: Shape, itemsize: int) -> list[Any]:
        return [tiles for _, tiles in self._ways(shape)[:6]]

    @classmethod
    def _ways(cls, shape: Shape) -> list[tuple[float, Any]]:
        """With their estimates, fastest first."""
        ways = [(cls._us(block, shape), cls(*block.settings)) for block in _BLOCKS]
        sides = "nm" if shape["m"] > max(2048, 2 * shape["n"]) else "n"
        ways += filter(None, (cls._with_tail(block, shape, side) for side in sides for block in _BLOCKS))
        return sorted(ways, key=lambda way: way[0])

    @classmethod
    def for_tail(cls, shape: Shape) -> Any:
        return cls(*min(_BLOCKS, key=lambda block: cls._us(block, shape)).settings)

    @classmethod
    def _us(cls, block: _Block, shape: Shape) -> float:
        m, k, n = shape["m"], shape["k"], shape["n"]
        load = blocks(shape, *block.settings[:2]) / WAVE
        waves = math.ceil(load)
        dots = (block.alone if waves == 1 else block.shared) * k / 1024 * (0.8 * waves + 0.2 * load)
        busy = dots + block.epilogue * waves * (0.7 + 0.3 * cls.written)
        memory = (4 * k * n + 2 * m * (k + n)) / _BYTES_PER_US
        return _LAUNCH_US + (busy**3 + memory**3) ** (1 / 3)  # the longer of the two, and more where they are close

    @classmethod
    def _with_tail(cls, block: _Block, shape: Shape, side: str) -> tuple[float, Any] | None:
        """With "m" or "n" cut where the whole waves end."""
        sizes = block.settings[:2]
        step = sizes["mn".index(side)]
        head = blocks(shape, *sizes) // WAVE * WAVE // blocks({**shape, side: step}, *sizes) * step
        if not 0 < head < shape[side]:
            return None
        tail = {**shape, side: shape[side] - head}
        time_us = _TAIL_US + cls._us(block, {**shape, side: head}) + min(cls._us(other, tail) for other in _BLOCKS)
        return time_us, cls(*block.settings, **{"tail" if side == "n" else "tail_rows": tail[side]})

    @classmethod
    def _cublas_us(cls, shape: Shape) -> float:
        m, k, n = shape["m"], shape["k"], shape["n"]
        dots = 4 * m * k * (n + k / 10) / 7.25e8  # narrow weights leave cuBLAS part-empty waves too
        products = (dots**4 + (4 * k * n / _BYTES_PER_US) ** 4) ** (1 / 4)
        return 11.4 + products + m * n * (10 + 2 * cls.written) / _BYTES_PER_US

    def fitted(self, shape: Shape, itemsize: int) -> Any:
        tiles = super().fitted(shape, itemsize)
        if itemsize != 2:
            return replace(tiles, tail=0, tail_rows=0, cublas=False)
        return tiles if (head := shape["n"] - tiles.tail) > 0 and head % 64 == 0 else replace(tiles, tail=0)


@dataclass(frozen=True)
class SavingTiles(GatedTiles):
    """For the fused forward that also writes gate and up."""

    written: ClassVar[int] = 3

    @classmethod
    def by_rule(cls, shape: Shape) -> Any:
        # Paired, one program's three stores overlap the other's dots. With a deeper K, wider blocks gain more.
        if cls.wants_k_major(shape["m"], shape["k"]) and shape["k"] <= 1024:
            return cls(128, 64, 64, group=16 if shape["k"] <= 512 else 8)
        # With a short K the three stores weigh most, and programs that start in order write in order.
        tiles = super().by_rule(shape)
        return replace(tiles, programs=0, store_stages=1) if shape["k"] <= 512 and tiles.programs == 2 else tiles
