"""Chooses a matmul's loads and task size for widths that nobody tuned for, from a sketch of the cost model.

A task is one row tile of the left operand, which stays in L1 as far as it fits, and some column tiles of the right,
which stream past it.
"""

import itertools
from collections.abc import Iterator, Sequence
from math import ceil, inf
from statistics import fmean
from typing import NamedTuple

from swiglu_kit.backends.ascend import chip

# In cycles.
_LOAD, _LOADED_BYTE = 1400, 1 / 96  # from memory to L1
_LEFT_BYTE, _RIGHT_BYTE = 1 / 185, 1 / 112  # from L1 to L0
_MULTIPLIED_BYTE = 1 / 61  # of a matmul's smaller operand
_TASK = 9000  # the scheduler's delay, and the last store
_BIASED_TASK = 3000  # more, where the cube loads the bias
_DISPATCH = 300  # of each task in the first wave
_FINISHED_ELEMENT = 0.2  # the last wave's vector work, which nothing overlaps; half if the cube adds the bias

COLUMNS = (128, 96, 64, 48, 32)
EVEN_COLUMNS = (128, 64, 32)  # those that never straddle two vector tiles
_REUSES = range(1, 17)


class Plan(NamedTuple):
    l0_n: int
    l1_k: int
    l1_reuse: int


class Product(NamedTuple):
    """[m, depth] by [depth, columns], in row tiles of `rows`."""

    m: int
    rows: int
    depth: int
    columns: int
    itemsize: int
    weights: int = 1  # right operands that share the left one
    copies: int = 1  # products of this shape that share nothing
    biased: bool = False  # whether the cube loads a bias for each column tile

    @property
    def l0_m(self) -> int:
        return self.rows // ceil(self.rows / 128)

    @property
    def l0_k(self) -> int:
        return min(128, 256 // self.itemsize)

    def plan(self, widths: Sequence[int] = COLUMNS) -> Plan:
        return min(self._plans(widths), key=lambda pair: pair[0])[1]

    def or_shorter(self) -> "Product":
        """This product, or where that is faster one of 96 rows, which stay in L1 at a greater depth."""
        roomy = 96 * self.depth * self.itemsize < 0.66 * chip.L1_BYTES  # any fuller, and gaps evict a part
        options = (self, self._replace(rows=96)) if self.rows == 128 and roomy else (self,)
        return min(options, key=lambda product: min(product._plans(COLUMNS))[0])

    def _plans(self, widths: Sequence[int]) -> Iterator[tuple[float, Plan]]:
        """Each plan with its cycles."""
        row_tiles = ceil(self.m / self.rows)
        # Narrow tiles take longer to compile, so they serve only to fill the cores.
        narrowest = 96 if row_tiles * self._tasks(128, 1) > 4 * chip.CUBE_CORES else 0
        for width, reuse in itertools.product([width for width in widths if width >= narrowest], _REUSES):
            start = _DISPATCH * min(chip.CUBE_CORES, row_tiles * self._tasks(width, reuse))
            finish = _FINISHED_ELEMENT * self.rows * width * reuse / (1 + self.biased)
            # A row tile's last task may be short, and the core that ran it takes the next one sooner.
            mean = self.copies * self.weights * ceil(self.columns / width) / self._tasks(width, reuse)
            waves = self._waves(width, reuse)
            for l1_k in self._loads(width):
                work = max(self._task(width, l1_k, reuse), waves * self._task(width, l1_k, mean))
                yield start + work + finish, Plan(width, l1_k, reuse)

    def _loads(self, width: int) -> list[int]:
        """Depths that cut the product evenly, from the deepest that L1 holds to a third of that."""
        steps = ceil(self.depth / self.l0_k)
        fewest = ceil(steps / (chip.L1_BYTES // ((self.l0_m + width) * self.l0_k * self.itemsize)))
        return sorted({ceil(steps / count) * self.l0_k for count in range(fewest, 3 * fewest + 1)}, reverse=True)

    def _tasks(self, width: int, reuse: int) -> int:
        """For each row tile."""
        return self.copies * ceil(self.weights * ceil(self.columns / width) / reuse)

    def _waves(self, width: int, reuse: int) -> float:
        """Rounds of tasks on the cube cores, scaled to m. The settings serve every row count from half of m up.

        m itself comes most often, and the count that just passes a wave must not fall far behind.
        """
        tasks, most = self._tasks(width, reuse), ceil(self.m / self.rows)
        served = range(self.m // 2 // self.rows + 1, most + 1)[: 4 * chip.CUBE_CORES]  # the rest repeat these
        waves = [ceil(tiles * tasks / chip.CUBE_CORES) * most / tiles for tiles in (*served, most)]
        return 0.8 * fmean(waves) + 0.1 * max(waves) + 0.1 * waves[-1]

    def _reloaded(self, width: int, l1_k: int) -> float:
        """Row tiles that are loaded again for each column tile, since they do not fit beside one load of it."""
        count, stack, depth = ceil(self.depth / l1_k), self.rows // self.l0_m, min(l1_k, self.depth)
        left, right = (side * depth * self.itemsize for side in (self.l0_m, width))
        if self.rows * self.depth * self.itemsize + right <= chip.L1_BYTES:
            return 0
        evicted = stack * count - (chip.L1_BYTES - right) // left
        if self.depth % l1_k == 0:
            return min(stack, evicted / max(1, count - 1))
        # A shorter last load leaves gaps. Where the next may not fit between them, PyPTO reloads at every step.
        if left + right + max(left, right) > chip.L1_BYTES and (count, left) != (2, right):
            return inf
        return min(stack, (evicted + 1) / count) if count > 3 else stack

    def _task(self, width: int, l1_k: int, reuse: float) -> float:
        count, part = ceil(self.depth / l1_k), min(1.0, l1_k / self.depth)
        left, right = (side * self.depth * self.itemsize for side in (self.l0_m, width))
        load_left, load_right = (count * _LOAD + size * _LOADED_BYTE for size in (left, right))
        stack = self.rows // self.l0_m
        again = self._reloaded(width, l1_k) if reuse > 1 else 0
        if again == inf:
            return inf
        loads = (stack + (reuse - 1) * again) * load_left + reuse * (load_right + self.biased * _LOAD)
        tile = max(left * _LEFT_BYTE + right * _RIGHT_BYTE, min(left, right) * _MULTIPLIED_BYTE)
        # The model moves a row tile to L0 for all of its matmuls before it starts the first.
        start = load_left + max(load_right * part, reuse * left * _LEFT_BYTE * (1 - again / stack))
        work = reuse * stack * max(right * _RIGHT_BYTE, min(left, right) * _MULTIPLIED_BYTE)
        return _TASK + self.biased * _BIASED_TASK + max(loads + tile * part, start + work)
