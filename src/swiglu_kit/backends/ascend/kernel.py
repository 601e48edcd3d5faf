"""A PyPTO kernel as its launcher sees it: by name, since importing pypto writes to the home folder."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from swiglu_kit.backends.ascend.tiles import VectorTiles


@dataclass(frozen=True)
class Kernel:
    """A function in an operator folder's `kernels_pypto.py`. Call it with that function's arguments, by name.

    `by_row` names the tensors whose rows are independent of one another. An output that is not among them is a sum
    over rows, which the kernel must cast to that output's own dtype.
    """

    package: str
    name: str
    outputs: tuple[str, ...]
    by_row: tuple[str, ...]
    chip: str = "910B"

    def function(self) -> Callable[..., None]:
        return getattr(importlib.import_module(".kernels_pypto", self.package), self.name)

    def __call__(self, **arguments: Any) -> None:
        from swiglu_kit.backends.ascend import npu, simulator

        # PyPTO reads no strides.
        dense = {name: v.detach().contiguous() for name, v in arguments.items() if isinstance(v, torch.Tensor)}
        launch = Launch(self, arguments | dense)
        if _recordings:
            _recordings[-1].launches.append(launch)
            if not _recordings[-1].compute:
                return
        if launch.device.type == "npu":
            npu.run(launch)
        else:
            simulator.run(launch, every_pass=not _recordings)
        for name in self.outputs:
            if name in dense and not arguments[name].is_contiguous():
                arguments[name].copy_(dense[name])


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
