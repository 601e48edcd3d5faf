"""The settings that PyPTO kernels share, and the buffer budgets that bound them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from swiglu_kit.backends.ascend import chip
from swiglu_kit.backends.ascend.plan import COLUMNS, Product
from swiglu_kit.tiles import Shape, Tiles, fixed, largest_power, next_power, powers, tunable

_MERGES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_ROWS = (*powers(16, 256), 384, 512, 768, *powers(1024, 8192))
WORKSPACE_BYTES = 1 << 30
_SPARE_ITERATIONS = 24  # for tails, and the small loops before and after
VECTOR_TILE = chip.UB_BYTES // (3 * 4)  # elements of a tile that fits UB three times in FP32
_ROOMY = chip.UB_BYTES // (6 * 4)  # elements of a tile that fits UB six times in FP32
_SAVED = chip.UB_BYTES // (2 * 4)  # elements of a saving task: the compiler loads all its gates and ups first
_REDUCIBLE = 14 * 1024  # elements of a tile that fits UB three times in FP32, beside a row reduction's scratch


def cube_rows(m: int) -> int:
    """The height of an L0 tile for m rows."""
    return min(128, max(16, next_power(m)))


@dataclass(frozen=True)
class VectorTiles(Tiles):
    """For a kernel that loops over rows and works on the vector cores."""

    tile_m: int = tunable(512, _ROWS, "rows per loop iteration; a tail costs as much as a full tile")
    vec_m: int = tunable(32, powers(1, 128), "rows of a vector tile, whose FP32 temporaries must fit UB")
    vec_n: int = tunable(256, powers(64, 8192), "columns of a vector tile; long rows make long bursts to memory")
    vec_nbuffer: int = tunable(2, _MERGES, "vector tiles per task: one's load overlaps another's arithmetic")
    merge_any: bool = tunable(False, (False, True), "a task may also hold vector tiles that share no input or output")
    stitch: int = fixed(128, "loop iterations between barriers; each needs workspace, and more crash the cost model")
    schedule: int = fixed(3, "PyPTO's L2-affine and fair dispatch; the cost model has no cache to judge it by")

    columns: ClassVar[str | None] = None  # the dimension that vec_n cuts, if narrow rows should get taller tiles

    def vector(self, crowded: bool = False) -> tuple[int, int]:
        """The arguments of `pypto.set_vec_tile_shapes`: half the tile for a path with more temporaries alive."""
        if not crowded or self.vec_m * self.vec_n <= _ROOMY:
            return self.vec_m, self.vec_n
        return (self.vec_m // 2, self.vec_n) if self.vec_m > 1 else (1, self.vec_n // 2)

    def pass_options(self) -> dict[str, Any]:
        return {"vec_nbuffer_setting": {-1: self.vec_nbuffer} | ({-2: 1} if self.merge_any else {})}

    def task_options(self, crowded: bool, saving: bool) -> dict[str, Any]:
        """The pass options that give halved tiles the same tasks. Saving gets short ones, since long ones spill."""
        tile = self.vector(crowded or saving)
        tiles = self if tile == self.vector() else replace(self, vec_nbuffer=2 * self.vec_nbuffer, merge_any=True)
        most = max(1, _SAVED // math.prod(tile)) if saving else tiles.vec_nbuffer
        return replace(tiles, vec_nbuffer=min(tiles.vec_nbuffer, most)).pass_options()

    def one_wave(self, count: int) -> dict[str, Any]:
        """The pass options of a small loop whose `count` vector tiles should make one task for each core."""
        return replace(self, vec_nbuffer=max(1, math.ceil(count / chip.VECTOR_CORES)), merge_any=True).pass_options()

    def runtime_options(self) -> dict[str, Any]:
        return {"stitch_function_max_num": self.stitch, "device_sched_mode": self.schedule}

    def buffer_use(self, itemsize: int) -> dict[str, tuple[int, int]]:
        """Bytes needed and bytes there, for each buffer."""
        return {"UB (two FP32 operands and a result)": (3 * 4 * self.vec_m * self.vec_n, chip.UB_BYTES)}

    def broken_rule(self, itemsize: int) -> str | None:
        for buffer, (needed, size) in self.buffer_use(itemsize).items():
            if needed > size:
                return f"{buffer} needs {needed / 1024:g} KiB and has {size // 1024} KiB"
        return None

    def fitted(self, shape: Shape, itemsize: int) -> Any:
        tiles = replace(self, tile_m=min(self.tile_m, max(16, next_power(shape["m"]))))
        if self.columns and (narrow := max(64, next_power(shape[self.columns]))) < self.vec_n:
            tiles = replace(tiles, vec_m=min(128, self.vec_m * self.vec_n // narrow), vec_n=narrow)
        if per_iteration := tiles.workspace(shape):
            iterations = shape["m"] // tiles.tile_m + _SPARE_ITERATIONS
            tiles = replace(tiles, stitch=max(1, min(self.stitch, iterations, WORKSPACE_BYTES // per_iteration)))
        return tiles

    def workspace(self, shape: Shape) -> int:
        """Bytes that one loop iteration keeps in global memory. Where a subclass says, `stitch` is cut to suit."""
        return 0

    def leads(self, shape: Shape, itemsize: int) -> list[Any]:
        merged = replace(self, vec_nbuffer=4, merge_any=True)
        return [replace(merged, vec_m=rows, vec_n=columns) for rows, columns in ((16, 1024), (16, 512))] + [
            replace(merged, tile_m=128, vec_m=128, vec_n=64)  # a sum over rows then ends inside its vector tile
        ]


@dataclass(frozen=True)
class CubeTiles(VectorTiles):
    """For a kernel with matmuls of [m, k] by [k, n]. Here m, k and n are the matmul's axes, not the operator's."""

    l0_m: int = tunable(128, powers(16, 128), "L0 tile; past 128 the cost model prices the cube above its real rate")
    l0_k: int = tunable(128, powers(16, 128), "L0 tile; it fits L0A and L0B twice, so that loads overlap the cube")
    l0_n: int = tunable(128, powers(16, 128), "L0 tile; its FP32 accumulator fits L0C twice")
    l1_k: int = tunable(
        256, powers(32, 8192), "depth of an L1 tile; each load has a fixed latency, so few long ones win"
    )
    l1_reuse: int = tunable(2, _MERGES, "cube tiles per task that share an operand in L1")
    cube_nbuffer: int = tunable(1, _MERGES, "such groups per task: one's loads overlap another's matmuls")

    def cube(self) -> tuple[list[int], list[int], list[int]]:
        """The arguments of `pypto.set_cube_tile_shapes`. PyPTO loads L1 by the L0 tile's m and n in any case."""
        return [self.l0_m, self.l0_m], [self.l0_k, self.l1_k], [self.l0_n, self.l0_n]

    def pass_options(self) -> dict[str, Any]:
        merges = {"cube_l1_reuse_setting": {-1: self.l1_reuse}, "cube_nbuffer_setting": {-1: self.cube_nbuffer}}
        return super().pass_options() | merges

    def shares(self, depth: int, itemsize: int, rows: int | None = None) -> bool:
        """Whether L1 holds `rows` of the left operand and a tile of the right, at full depth. Else reuse spills."""
        return ((rows or self.l0_m) + self.l0_n) * depth * itemsize <= chip.L1_BYTES

    def planned(self, product: Product, widths: Sequence[int] = COLUMNS) -> Any:
        """These settings with a loop iteration of the product's rows, and cube and vector tasks that suit it."""
        plan, rows = product.plan(widths), product.l0_m
        stack = product.rows // rows
        # About one vector task for each core, over the results of a wave of cube tasks.
        wave = chip.CUBE_CORES * plan.l0_n * plan.l1_reuse * stack // (product.weights * product.copies)
        share = math.ceil(min(wave, math.ceil(product.m / rows) * product.columns) / chip.VECTOR_CORES)
        vec_n = min(max(128, next_power(share)), VECTOR_TILE // next_power(rows))
        tiles = replace(self, tile_m=product.rows, l0_m=rows, l0_k=product.l0_k, cube_nbuffer=1, **plan._asdict())
        if product.m > self.stitch * product.rows:  # a barrier should come after whole waves
            tiles = replace(tiles, stitch=self.stitch - self.stitch % chip.CUBE_CORES or self.stitch)
        return replace(tiles, vec_m=rows, vec_n=vec_n, vec_nbuffer=math.ceil(share / vec_n), merge_any=True)

    def buffer_use(self, itemsize: int) -> dict[str, tuple[int, int]]:
        # The cost model charges no buffer stalls, so a tile that cannot be double-buffered would look too good.
        return {
            **super().buffer_use(itemsize),
            "L1": ((self.l0_m + self.l0_n) * self.l1_k * itemsize, chip.L1_BYTES),
            "L0A (two tiles)": (2 * self.l0_m * self.l0_k * itemsize, chip.L0A_BYTES),
            "L0B (two tiles)": (2 * self.l0_n * self.l0_k * itemsize, chip.L0B_BYTES),
            "L0C (two tiles)": (2 * self.l0_m * self.l0_n * 4, chip.L0C_BYTES),
        }

    def broken_rule(self, itemsize: int) -> str | None:
        if self.l1_k % self.l0_k:
            return f"l1_k={self.l1_k} is not a multiple of l0_k={self.l0_k}"
        # The model prices a matmul by its two shorter sides, which is the cube's true rate when the longest is 128.
        too_long = max(self.l0_m, self.l0_k, self.l0_n) > 128
        return super().broken_rule(itemsize) or (
            "an L0 tile has a side over 128, which the cost model runs faster than the cube can" if too_long else None
        )

    def fitted(self, shape: Shape, itemsize: int) -> Any:
        tiles = super().fitted(shape, itemsize)
        # Settings made for 16-bit elements: FP32 fills the same buffers at half the depth.
        if itemsize == 4 and tiles.broken_rule(itemsize):
            return replace(tiles, l0_k=max(16, self.l0_k // 2), l1_k=max(16, self.l1_k // 2))
        return tiles

    def leads(self, shape: Shape, itemsize: int) -> list[Any]:
        # A load's latency outweighs its bytes, so deep L1 tiles win, shared by as many cube tiles as the cores allow.
        # Wide vector tiles merge into few tasks, which leaves the scheduler few dependencies to resolve.
        rows = cube_rows(shape["m"])
        deep = replace(self, l0_m=rows, l0_k=min(128, 256 // itemsize), l0_n=128, l1_k=2048 // itemsize)
        if shape["m"] <= 128:
            return [replace(deep, l0_n=n, l1_k=k // itemsize, l1_reuse=1) for n, k in ((128, 2048), (64, 4096))]
        wide = replace(deep, vec_m=16, vec_n=1024, vec_nbuffer=4)
        return [replace(wide, tile_m=m, l1_reuse=reuse) for m, reuse in ((256, 16), (1024, 8), (128, 4))] + [
            replace(wide, l1_reuse=1, cube_nbuffer=1)  # for operands too deep to stay in L1
        ]


@dataclass(frozen=True)
class QuantizingTiles(CubeTiles):
    """For a kernel that quantises per token. A row that one vector tile holds is finished in one task."""

    tile_m: int = fixed(128, "rows per loop iteration, set from the row count: each iteration reads the weights")
    l0_m: int = fixed(128, "L0 tile, set from tile_m")
    vec_m: int = tunable(1, powers(1, 16), "rows of a vector tile at its full width; narrower rows give it more")
    vec_n: int = tunable(8192, powers(1024, 8192), "a vector tile's full width; longer rows are reduced in parts")
    l1_k: int = tunable(512, (*powers(128, 2048), 2560, 4096, 5120), "depth of an L1 tile; few long loads win")
    l1_reuse: int = tunable(2, (1, 2, 3, 4, 5, 6, 7, 8, 12, 16), "cube tiles per task that share an operand in L1")

    def row_vector(self, width: int, crowded: bool = False) -> tuple[int, int]:
        """The arguments of `pypto.set_vec_tile_shapes` for rows of this width."""
        rows, columns = self.vector(crowded)
        aligned = min(columns, -(-width // 32) * 32)  # to the 32 bytes that a reduction and an INT8 store need
        return min(128, largest_power(min(rows * columns, _REDUCIBLE) // aligned)), aligned

    def with_rows(self, tile_m: int, itemsize: int) -> Any:
        """These settings for another row tile, with no deeper loads than L1 holds."""
        tiles = replace(self, tile_m=tile_m, l0_m=cube_rows(tile_m))
        while not tiles.shares(tiles.l1_k, itemsize):
            tiles = replace(tiles, l1_k=next_power(tiles.l1_k) // 2)
        return tiles

    def fitted(self, shape: Shape, itemsize: int) -> Any:
        return replace(self, tile_m=cube_rows(shape["m"]))

    def leads(self, shape: Shape, itemsize: int) -> list[Any]:
        return [replace(self, vec_m=2)]
