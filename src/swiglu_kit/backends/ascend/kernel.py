"""A PyPTO kernel as its launcher sees it: by name, since importing pypto writes to the home folder."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from swiglu_kit.backends.ascend.tiles import VectorTiles
from swiglu_kit.tiles import largest_power

MAX_ELEMENTS = 2**31 - 1  # of a tensor that PyPTO takes a view of
MAX_MATMUL_WIDTH = 65535  # of a matmul operand's last axis


@dataclass(frozen=True)
class Kernel:
    """A function in an operator folder's `kernels_pypto.py`. Call it with that function's arguments, by name.

    `by_row` names the tensors whose rows are independent of one another. An output that is not among them is a sum
    over rows, which the kernel must cast to that output's own dtype. `multiplied` names the matmuls' operands.
    With `whole_tiles`, its `tile_m` is never more than the rows that it gets.
    """

    package: str
    name: str
    outputs: tuple[str, ...]
    by_row: tuple[str, ...]
    multiplied: tuple[str, ...] = ()
    chip: str = "910B"
    whole_tiles: bool = False

    def function(self) -> Callable[..., None]:
        return getattr(importlib.import_module(".kernels_pypto", self.package), self.name)

    def __call__(self, **arguments: Any) -> None:
        from swiglu_kit.backends.ascend import npu, simulator

        given = Launch(self, arguments)
        step = self._most_rows(given)
        if given.device.type == "cpu" and (not _recordings or _recordings[-1].compute):
            simulator.check_size(given)
        # PyPTO reads no strides.
        dense = {name: v.detach().contiguous() for name, v in arguments.items() if isinstance(v, torch.Tensor)}
        launch = Launch(self, arguments | dense).within_rows()
        if _recordings:
            _recordings[-1].launches.append(launch)
            if not _recordings[-1].compute:
                return
        run = npu.run if launch.device.type == "npu" else partial(simulator.run, every_pass=not _recordings)
        launch.in_parts(step, run)
        for name in self.outputs:
            if name in dense and not arguments[name].is_contiguous():
                arguments[name].copy_(dense[name])

    def _most_rows(self, launch: "Launch") -> int:
        """How many rows, in whole tiles, PyPTO takes in one launch. Refuses sizes that fewer rows would not mend."""
        tile_m, widest = launch.tiles.tile_m, 1
        for name, tensor in launch.tensors.items():
            width = tensor.shape[1:].numel()
            if name in self.multiplied and tensor.shape[-1] > MAX_MATMUL_WIDTH:
                limit = f"a matmul's operand has at most {MAX_MATMUL_WIDTH} columns"
            elif width * (tile_m if name in self.by_row else len(tensor)) > MAX_ELEMENTS:
                limit = f"a tensor, or a tile of {tile_m} rows, has at most {MAX_ELEMENTS} elements"
            else:
                widest = max(widest, width if name in self.by_row else 1)
                continue
            raise ValueError(f"{name} is {list(tensor.shape)} as stored, but on Ascend {limit}; use backend='torch'")
        return MAX_ELEMENTS // widest // tile_m * tile_m


def as_stored(weight: torch.Tensor) -> tuple[torch.Tensor, bool]:
    """The weight as it lies in memory, and whether that is its transpose: `linear.weight.T` needs no copy."""
    transposed = not weight.is_contiguous() and weight.T.is_contiguous()
    return weight.T if transposed else weight, transposed


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    arguments: dict[str, Any]

    @property
    def tiles(self) -> VectorTiles:
        return self.arguments["tiles"]

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: value for name, value in self.arguments.items() if isinstance(value, torch.Tensor)}

    @property
    def device(self) -> torch.device:
        return next(iter(self.tensors.values())).device

    @property
    def rows(self) -> int:
        return next((len(tensor) for name, tensor in self.tensors.items() if name in self.kernel.by_row), 1)

    def within_rows(self) -> "Launch":
        """With a tile that the rows fill, if the kernel needs one. A power of two, so that few are compiled."""
        if not self.kernel.whole_tiles or self.tiles.tile_m <= self.rows:
            return self
        tiles = replace(self.tiles, tile_m=largest_power(self.rows))
        return Launch(self.kernel, self.arguments | {"tiles": tiles})

    def in_parts(self, step: int, run: Callable[["Launch"], None]) -> None:
        """Runs it `step` rows at a time. Each part's share of a sum stays in FP32, so the total is still cast once."""
        kernel, tensors, rows = self.kernel, self.tensors, self.rows
        by_row = [name for name in kernel.by_row if name in tensors]
        if rows <= step:
            return run(self)
        summed = [name for name in kernel.outputs if name in tensors and name not in by_row]
        totals = {name: torch.zeros_like(tensors[name], dtype=torch.float32) for name in summed}
        for start in range(0, rows, step):
            part = {name: tensors[name][start : start + step] for name in by_row}
            shares = {name: torch.full_like(total, torch.nan) for name, total in totals.items()}
            run(Launch(kernel, self.arguments | part | shares).within_rows())
            for name, share in shares.items():
                totals[name] += share
        for name, total in totals.items():
            tensors[name].copy_(total)


@dataclass
class _Recording:
    compute: bool
    launches: list[Launch] = field(default_factory=list)


_recordings: list[_Recording] = []


@contextlib.contextmanager
def record(*, compute: bool = True) -> Iterator[list[Launch]]:
    """Collects the launches made inside the block, for the caller to time.

    Timing runs every compiler pass, so the simulator skips them here. Without `compute`, outputs are left unwritten.
    """
    _recordings.append(_Recording(compute))
    try:
        yield _recordings[-1].launches
    finally:
        _recordings.pop()
