"""The settings that Triton kernels share."""

from dataclasses import dataclass, replace
from typing import Any

from swiglu_kit.tiles import Shape, Tiles, next_power, powers, tunable


@dataclass(frozen=True)
class ElementwiseTiles(Tiles):
    block_m: int = tunable(1, powers(1, 64), "rows per program")
    block_n: int = tunable(1024, powers(128, 4096), "columns per program; 8 or more per thread give 16-byte loads")
    warps: int = tunable(4, (2, 4, 8), "warps per program")

    def fitted(self, shape: Shape, itemsize: int) -> Any:
        # Narrow rows: the same elements per program, from more rows.
        block_n = min(self.block_n, next_power(shape["n"]))
        return replace(self, block_m=self.block_m * self.block_n // block_n, block_n=block_n)
