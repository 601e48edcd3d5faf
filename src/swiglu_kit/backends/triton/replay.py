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
_STREAM = 3  # its position among the arguments of a compiled kernel's `run`
_READERS = ("__get__", "__getitem__", "__len__")  # any other name that ends in an underscore may write
_Launcher = TypeVar("_Launcher", bound=Callable[..., None])


class _Address:
    """All that a compiled kernel asks of a descriptor's tensor."""

    def __init__(self, value: int) -> None:
        self.data_ptr = value.__int__


def _mover(described: TensorDescriptor) -> Callable[[int], TensorDescriptor]:
    """Gives the same descriptor at any address. A model's layers come round again, so the results are kept."""
    fields = vars(described) | {"base": None}

    @functools.lru_cache(maxsize=256)
    def at(address: int) -> TensorDescriptor:
        moved = object.__new__(TensorDescriptor)
        vars(moved).update(fields, base=_Address(address))
        return moved

    return at


class _Launch(NamedTuple):
    run: Callable[..., None]
    arguments: list[Any]
    # An argument's position, which address goes there, and what the address becomes.
    tensors: list[tuple[int, int, Callable[[int], Any]]]


class _Plan(NamedTuple):
    launches: list[_Launch]
    offsets: list[int]  # of each temporary in one scratch tensor
    scratch_bytes: int

    def run(self, like: Tensor, addresses: list[int], device: int) -> None:
        if self.offsets:
            scratch = like.new_empty(self.scratch_bytes, dtype=torch.uint8)
            start = scratch.data_ptr()
            addresses += [start + offset for offset in self.offsets]
        stream = torch._C._cuda_getCurrentRawStream(device)
        for run, template, tensors in self.launches:
            arguments = template.copy()
            arguments[_STREAM] = stream
            for position, source, convert in tensors:
                arguments[position] = convert(addresses[source])
            run(*arguments)


class _Recorder(TorchFunctionMode):
    """Notes a launcher's allocations and launches, and whether it also had torch write anything."""

    def __init__(self) -> None:
        super().__init__()
        self.temporaries: list[Tensor] = []
        self.launches: list[tuple[Callable[..., None], tuple[Any, ...]]] = []
        self.complete = True
        self.tied: tuple[int, ...] = ()  # addresses whose distance is part of a launch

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
        if not self.complete or len(set(known)) != len(known) or not set(self.tied) <= set(addresses):
            return None
        launches = []
        for run, arguments in self.launches:
            launch = _Launch(run, list(arguments), [])
            for position, argument in enumerate(arguments):
                tensor = argument.base if isinstance(argument, TensorDescriptor) else argument
                if not isinstance(tensor, Tensor):
                    continue
                if tensor.data_ptr() not in known:
                    return None
                source, launch.arguments[position] = known.index(tensor.data_ptr()), None
                launch.tensors.append((position, source, int if tensor is argument else _mover(argument)))
            launches.append(launch)
        offsets = [0]
        for temporary in self.temporaries:
            offsets.append(offsets[-1] - temporary.nbytes // -_SCRATCH_ALIGNMENT * _SCRATCH_ALIGNMENT)
        return _Plan(launches, offsets[:-1], offsets[-1])


class _State(threading.local):
    recorder: _Recorder | None = None
    has_context = False


_state = _State()


def note_launch(compiled: Any, grid: tuple[int, ...], arguments: tuple[Any, ...]) -> None:
    if _state.recorder is not None:
        # What `compiled[grid]` passes, less its look-ups and its profiler hooks.
        header = *(*grid, 1, 1)[:3], None, compiled.function, compiled.packed_metadata, None, None, None
        _state.recorder.launches.append((compiled.run, (*header, *arguments)))


def note_distance(first: Tensor, second: Tensor) -> None:
    """For a launcher that depends on how far apart two tensors lie. Each distance then gets a plan of its own."""
    if _state.recorder is not None:
        _state.recorder.complete &= not _state.recorder.tied
        _state.recorder.tied = first.data_ptr(), second.data_ptr()


def _describe(arguments: Iterable[Any], signature: list[Any], tensors: list[Tensor], addresses: list[int]) -> None:
    for argument in arguments:
        if argument is None:
            signature.append(None)
        elif isinstance(argument, Tensor):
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
    ties: dict[tuple[Any, ...], list[int]] = {}  # which two tensors' distance counts

    @functools.wraps(launcher)
    def call(*arguments: Any) -> None:
        signature: list[Any] = [TileTable.changes]
        tensors: list[Tensor] = []
        addresses: list[int] = []
        _describe(arguments, signature, tensors, addresses)
        first = tensors[0]
        if not first.is_cuda or _state.recorder is not None:
            return launcher(*arguments)
        if (device := first.get_device()) != torch._C._cuda_getDevice():
            with torch.cuda.device(device):
                return call(*arguments)
        if not _state.has_context:  # descriptors need a CUDA context, which a new thread lacks until it asks the card
            torch.cuda.mem_get_info()
            _state.has_context = True
        if outputs.poisoning():
            return launcher(*arguments)
        key = plain = (*signature, device, first.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision)
        if ties and (tie := ties.get(plain)):
            key = plain, addresses[tie[1]] - addresses[tie[0]]
        if (plan := plans.get(key)) is not None:
            return plan.run(first, addresses, device)
        if key in plans or key not in seen:  # a signature that comes only once is not worth recording
            if len(seen) == _MAX_SIGNATURES:
                seen.clear()
                plans.clear()
                ties.clear()
            seen.add(key)
            return launcher(*arguments)
        _state.recorder = recorder = _Recorder()
        try:
            with recorder:
                launcher(*arguments)
        finally:
            _state.recorder = None
        if (plan := recorder.plan(addresses)) is not None and recorder.tied:
            ties[plain] = [addresses.index(address) for address in recorder.tied]
            key = plain, recorder.tied[1] - recorder.tied[0]
        plans[key] = plan

    return cast(_Launcher, call)
