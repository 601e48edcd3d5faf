"""Chooses a matmul's loads and task size for widths that nobody tuned for, from a sketch of the cost model.

A task is one row tile of the left operand, which stays in L1 as far as it fits, and some column tiles of the right,
which stream past it.
"""

from collections.abc import Sequence
from math import ceil, inf
from typing import NamedTuple

from swiglu_kit.backends.ascend import chip

# In cycles.
_LOAD, _LOADED_BYTE = 1400, 1 / 96  # from memory to L1
_LEFT_BYTE, _RIGHT_BYTE = 1 / 185, 1 / 112  # from L1 to L0
_MULTIPLIED_BYTE = 1 / 61  # of a matmul's smaller operand
_TASK = 9000  # the scheduler's delay, and the last store
_DISPATCH = 300  # of each task in the first wave
_FINISHED_ELEMENT = 0.2  # the vector work on the last wave's results, which nothing overlaps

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
        # Narrow tiles take longer to compile, so they serve only to fill the cores.
        narrowest = 96 if ceil(self.m / self.rows) * self._tasks(128, 1) > 4 * chip.CUBE_CORES else 0
        widths = [width for width in widths if width >= narrowest]
        waves = {(width, reuse): self._waves(width, reuse) for width in widths for reuse in _REUSES}

        def cycles(plan: Plan) -> float:
            count = waves[plan.l0_n, plan.l1_reuse]
            first = min(chip.CUBE_CORES, ceil(self.m / self.rows) * self._tasks(plan.l0_n, plan.l1_reuse))
            finish = _FINISHED_ELEMENT * self.rows * plan.l0_n * plan.l1_reuse
            return first * _DISPATCH + count * self._task(*plan) + finish

        plans = (Plan(width, l1_k, reuse) for width in widths for l1_k in self._loads(width) for reuse in _REUSES)
        return min(plans, key=cycles)

    def _loads(self, width: int) -> list[int]:
        """Depths that cut the product evenly, from the deepest that L1 holds to a third of that."""
        steps = ceil(self.depth / self.l0_k)
        fewest = ceil(steps / (chip.L1_BYTES // ((self.l0_m + width) * self.l0_k * self.itemsize)))
        return sorted({ceil(steps / count) * self.l0_k for count in range(fewest, 3 * fewest + 1)}, reverse=True)

    def _tasks(self, width: int, reuse: int) -> int:
        """For each row tile."""
        return self.copies * ceil(self.weights * ceil(self.columns / width) / reuse)

    def _waves(self, width: int, reuse: int) -> float:
        """Rounds of tasks on the cube cores. The settings serve every row count from half of m up, and m most often."""
        tasks, most = self._tasks(width, reuse), ceil(self.m / self.rows)
        served = [ceil(most * sixteenths / 16) for sixteenths in (*range(9, 17), 16)]
        return sum(ceil(tiles * tasks / chip.CUBE_CORES) * most / tiles for tiles in served) / len(served)

    def _task(self, width: int, l1_k: int, reuse: int) -> float:
        count, part = ceil(self.depth / l1_k), min(1.0, l1_k / self.depth)
        left, right = (side * self.depth * self.itemsize for side in (self.l0_m, width))
        load_left, load_right = (count * _LOAD + size * _LOADED_BYTE for size in (left, right))
        stack = self.rows // self.l0_m
        # Loads that do not fit beside one of the right operand are made again for each column tile: of three, all.
        room = chip.L1_BYTES - right * part
        evicted = min(stack, (stack * count - room // (left * part)) / (count - 1)) if count > 3 else stack
        again = evicted if stack * left > room else 0
        # A shorter last load breaks up a nearly full L1, and PyPTO may then load an operand again for every step.
        if again and reuse > 1 and self.depth % l1_k and (left + right + max(left, right)) * part > chip.L1_BYTES:
            return inf
        loads = (stack + (reuse - 1) * again) * load_left + reuse * (load_right + self.biased * _LOAD)
        tile = max(left * _LEFT_BYTE + right * _RIGHT_BYTE, min(left, right) * _MULTIPLIED_BYTE)
        # The model moves a row tile to L0 for all of its matmuls before it starts the first.
        start = load_left + max(load_right * part, reuse * left * _LEFT_BYTE * (1 - again / stack))
        work = reuse * stack * max(right * _RIGHT_BYTE, min(left, right) * _MULTIPLIED_BYTE)
        return _TASK + max(loads + tile * part, start + work)
