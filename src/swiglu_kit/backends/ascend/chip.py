"""The Ascend 910B1 as PyPTO's cost model describes it."""

from typing import NamedTuple

NAME = "Ascend 910B1"
CYCLES_PER_US = 1800
CUBE_CORES, VECTOR_CORES = 24, 48

UB_BYTES = 192 * 1024
L1_BYTES = 512 * 1024
L0A_BYTES = L0B_BYTES = 64 * 1024
L0C_BYTES = 128 * 1024

FLOPS_PER_US = 354e6  # 16-bit inputs
BYTES_PER_US = 1.38e6


class Task(NamedTuple):
    """One piece of work on one core."""

    unit: str  # "cube" or "vector"
    core: int
    start_us: float
    end_us: float
