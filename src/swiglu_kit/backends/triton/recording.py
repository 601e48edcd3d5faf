"""Records what a launcher does as a plan, which can be repeated on other tensors of the same layout."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary
from triton.tools.tensor_descriptor import TensorDescriptor

_KEPT = 256  # addresses for each operand, since a model's layers come round again
_SCRATCH_ALIGNMENT = 512
_STREAM = 3  # its position among the arguments of a compiled kernel's `run`
_READERS = ("__get__", "__getitem__", "__len__")  # any other name that ends in an underscore may write


class _Address:
    """All that a compiled kernel asks of a descriptor's tensor."""

    def __init__(self, value: int) -> None:
        self.data_ptr = value.__int__


def _mover(described: TensorDescriptor) -> Callable[[int], TensorDescriptor]:
    """Gives the same descriptor at any address."""
    fields = vars(described) | {"base": None}

    @functools.lru_cache(maxsize=_KEPT)
    def at(address: int) -> TensorDescriptor:
        moved = object.__new__(TensorDescriptor)
        vars(moved).update(fields, base=_Address(address))
        return moved

    return at


def _leading(rest: tuple[Any, ...]) -> Callable[[int], tuple[Any, ...]]:
    return lambda address: (address, *rest)


def _viewer(view: Tensor) -> Callable[[int], Tensor]:
    """Gives the same view at any address. It does not own that memory, so it can be kept too."""
    dtype, device, shape, strides = view.dtype, view.device, view.shape, view.stride()
    span = (1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))) * view.itemsize

    @functools.lru_cache(maxsize=_KEPT)
    def at(address: int) -> Tensor:
        storage = torch._C._construct_storage_from_data_pointer(address, device, span)
        with torch.inference_mode(False):  # it may be written outside that mode
            return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)

    return at


def _is_view(result: Any, of: Any) -> bool:
    return isinstance(result, Tensor) and isinstance(of, Tensor) and result.untyped_storage() is of.untyped_storage()


class _Operand(NamedTuple):
    position: int  # among a step's arguments
    source: int  # which of the launcher's tensors or temporaries it lies in
    offset: int  # bytes
    convert: Callable[[int], Any]  # from its address


class _Step(NamedTuple):
    run: Callable[..., Any]
    arguments: list[Any]
    operands: list[_Operand]
    is_kernel: bool


class Plan(NamedTuple):
    steps: list[_Step]  # their temporaries all lie in one source, after the launcher's tensors
    scratch_bytes: int

    def run(self, like: Tensor, addresses: list[int], device: int) -> None:
        if self.scratch_bytes:
            scratch = like.new_empty(self.scratch_bytes, dtype=torch.uint8)
            addresses.append(scratch.data_ptr())
        stream = torch._C._cuda_getCurrentRawStream(device)
        for run, template, operands, is_kernel in self.steps:
            arguments = template.copy()
            if is_kernel:
                arguments[_STREAM] = stream
            for position, source, offset, convert in operands:
                arguments[position] = convert(addresses[source] + offset)
            run(*arguments)


class Recorder(TorchFunctionMode):
    """Follows each view back to one of `tensors` or to a temporary. It keeps no temporary alive."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self.tied: tuple[int, ...] = ()  # two of the tensors, whose distance is part of a launch
        self._tensors = tensors
        # A source, and the address that its offsets count from.
        self._origins = WeakIdKeyDictionary({tensor: (i, tensor.data_ptr()) for i, tensor in enumerate(tensors)})
        self._slots: dict[int, tuple[int, int]] = {}  # by a temporary's address, its offset in the scratch and its room
        self._scratch_bytes = 0
        self._steps: list[_Step] = []
        self._complete = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.__name__
        if name == "new_empty":
            self._place(result)
        elif (name.endswith("_") and name not in _READERS) or "out" in (kwargs or ()):
            self._complete = False
        elif args and _is_view(result, args[0]) and args[0] in self._origins:
            self._origins[result] = self._origins[args[0]]
        return result

    def _place(self, temporary: Tensor) -> None:
        """One that lies where a freed one did takes over its room."""
        address, size = temporary.data_ptr(), -(-temporary.nbytes // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        if address not in self._slots or self._slots[address][1] < size:
            self._slots[address] = self._scratch_bytes, size
            self._scratch_bytes += size
        self._origins[temporary] = len(self._tensors), address - self._slots[address][0]

    def _locate(self, tensor: Tensor) -> tuple[int, int]:
        self._complete &= tensor in self._origins
        source, start = self._origins.get(tensor, (0, 0))
        return source, tensor.data_ptr() - start

    def _note(self, run: Callable[..., Any], arguments: Sequence[Any], is_kernel: bool) -> None:
        step = _Step(run, list(arguments), [], is_kernel)
        for position, argument in enumerate(arguments):
            convert: Any
            if isinstance(argument, TensorDescriptor):
                tensor, convert = argument.base, _mover(argument)
            elif isinstance(argument, tuple) and isinstance(argument[0], Tensor):
                tensor, convert = argument[0], _leading(argument[1:])
            elif isinstance(argument, Tensor):
                tensor, convert = argument, int if is_kernel else _viewer(argument)
            else:
                continue
            step.arguments[position] = None
            step.operands.append(_Operand(position, *self._locate(tensor), convert))
        self._steps.append(step)

    def plan(self) -> Plan | None:
        """None if torch wrote anything outside a `torch_step`, or made a tensor that a step then got."""
        return Plan(self._steps, self._scratch_bytes) if self._complete else None


class _State(threading.local):
    recorder: Recorder | None = None


state = _State()


def note_launch(compiled: Any, grid: tuple[int, ...], arguments: tuple[Any, ...]) -> None:
    if state.recorder is not None:
        # What `compiled[grid]` passes, less its look-ups and its profiler hooks.
        header = *(*grid, 1, 1)[:3], None, compiled.function, compiled.packed_metadata, None, None, None
        state.recorder._note(compiled.run, (*header, *arguments), True)


def torch_step(function: Callable[..., Any], *arguments: Any) -> None:
    """Has torch write into one of the arguments, in a way that a plan can repeat."""
    if state.recorder is not None:
        state.recorder._note(function, arguments, False)
    if not arguments[0].is_meta:  # kernels are being compiled ahead
        with torch._C.DisableTorchFunction():
            function(*arguments)


def note_distance(first: Tensor, second: Tensor) -> None:
    """For a launcher that depends on how far apart two tensors lie. Each distance then gets a plan of its own."""
    if (recorder := state.recorder) is not None:
        sources = recorder._locate(first)[0], recorder._locate(second)[0]
        if len(recorder._tensors) in sources:
            recorder._complete &= first.untyped_storage() is second.untyped_storage()
        else:
            recorder._complete &= recorder.tied in ((), sources)
            recorder.tied = sources
