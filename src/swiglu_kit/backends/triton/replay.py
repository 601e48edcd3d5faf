"""Spares small calls most of their Python, which otherwise takes many times longer than their kernels.

What a launcher does depends only on its arguments' shapes, strides, dtypes and alignment. So its launches are recorded
once, and later calls with the same signature repeat them with new addresses. No tensor or value is kept.
"""

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from triton.tools.tensor_descriptor import TensorDescriptor

from swiglu_kit import outputs
from swiglu_kit.tiles import TileTable

_MAX_SIGNATURES = 4096
_SCRATCH_ALIGNMENT = 512
_READERS = ("__get__", "__getitem__", "__len__")  # any other name that ends in an underscore may write
_Launcher = TypeVar("_Launcher", bound=Callable[..., None])


class _Address(NamedTuple):
    """All that a compiled kernel asks of a descriptor's tensor."""

    value: int

    def data_ptr(self) -> int:
        return self.value


class _Launch(NamedTuple):
    run: Callable[..., None]
    arguments: list[Any]
    pointers: list[tuple[int, int]]  # an argument's position, and which address goes there
    descriptors: list[tuple[int, int, dict[str, Any]]]  # the same, with the descriptor's other fields


class _Plan(NamedTuple):
    launches: list[_Launch]
    offsets: list[int]  # of each temporary in one scratch tensor
    scratch_bytes: int

    def run(self, like: Tensor, addresses: list[int]) -> None:
        if self.offsets:
            scratch = like.new_empty(self.scratch_bytes, dtype=torch.uint8)
            start = scratch.data_ptr()
            addresses += [start + offset for offset in self.offsets]
        for run, template, pointers, descriptors in self.launches:
            arguments = template.copy()
            for position, source in pointers:
                arguments[position] = addresses[source]
            for position, source, fields in descriptors:
                arguments[position] = described = object.__new__(TensorDescriptor)
                described.__dict__.update(fields, base=_Address(addresses[source]))
            run(*arguments)


class _Recorder(TorchFunctionMode):
    """Notes a launcher's allocations and launches, and whether it also had torch write anything."""

    def __init__(self) -> None:
        super().__init__()
        self.temporaries: list[Tensor] = []
        self.launches: list[tuple[Callable[..., None], tuple[Any, ...]]] = []
        self.complete = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.__name__
        if name == "new_empty":
            self.temporaries.append(result)
        elif (name.endswith("_") and name not in _READERS) or "out" in (kwargs or ()):
            self.complete = False
        return result

    def plan(self, addresses: list[int]) -> _Plan | None:
        """None unless each tensor that a kernel got starts where exactly one argument or temporary does."""
        known = addresses + [temporary.data_ptr() for temporary in self.temporaries]
        if not self.complete or len(set(known)) != len(known):
            return None
        launches = []
        for run, arguments in self.launches:
            launch = _Launch(run, list(arguments), [], [])
            for position, argument in enumerate(arguments):
                tensor = argument.base if isinstance(argument, TensorDescriptor) else argument
                if not isinstance(tensor, Tensor):
                    continue
                if tensor.data_ptr() not in known:
                    return None
                source, launch.arguments[position] = known.index(tensor.data_ptr()), None
                if tensor is argument:
                    launch.pointers.append((position, source))
                else:
                    launch.descriptors.append((position, source, vars(argument) | {"base": None}))
            launches.append(launch)
        offsets = [0]
        for temporary in self.temporaries:
            offsets.append(offsets[-1] - temporary.nbytes // -_SCRATCH_ALIGNMENT * _SCRATCH_ALIGNMENT)
        return _Plan(launches, offsets[:-1], offsets[-1])


class _State(threading.local):
    recorder: _Recorder | None = None


_state = _State()


def note_launch(compiled: Any, grid: tuple[int, ...], arguments: tuple[Any, ...]) -> None:
    if _state.recorder is not None:
        _state.recorder.launches.append((compiled[(*grid, 1, 1)[:3]], arguments))


def _describe(arguments: Iterable[Any], signature: list[Any], tensors: list[Tensor], addresses: list[int]) -> None:
    for argument in arguments:
        if isinstance(argument, Tensor):
            address = argument.data_ptr()
            signature += argument.shape, argument.stride(), argument.dtype, address % 16
            tensors.append(argument)
            addresses.append(address)
        elif isinstance(argument, tuple):
            _describe(argument, signature, tensors, addresses)
        else:
            signature.append(argument)


def replayed(launcher: _Launcher) -> _Launcher:
    """For a function of tensors, tuples and plain values that allocates with `outputs.empty` and launches kernels."""
    plans: dict[tuple[Any, ...], _Plan | None] = {}
    seen: set[tuple[Any, ...]] = set()

    @functools.wraps(launcher)
    def call(*arguments: Any) -> None:
        signature: list[Any] = [TileTable.changes]
        tensors: list[Tensor] = []
        addresses: list[int] = []
        _describe(arguments, signature, tensors, addresses)
        first = tensors[0]
        if not first.is_cuda or _state.recorder is not None or outputs.poisoning():
            return launcher(*arguments)
        if (device := first.get_device()) != torch.cuda.current_device():
            with torch.cuda.device(device):
                return call(*arguments)
        key = (*signature, device, first.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision)
        if (plan := plans.get(key)) is not None:
            return plan.run(first, addresses)
        if key in plans or key not in seen:  # a signature that comes only once is not worth recording
            if len(seen) == _MAX_SIGNATURES:
                seen.clear()
                plans.clear()
            seen.add(key)
            return launcher(*arguments)
        _state.recorder = recorder = _Recorder()
        try:
            with recorder:
                launcher(*arguments)
        finally:
            _state.recorder = None
        plans[key] = recorder.plan(addresses)

    return cast(_Launcher, call)
