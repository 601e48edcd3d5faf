"""Records what a launcher does, as a plan."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from swiglu_kit.backends.triton.plans import Call, FP32Sums, Operand, Plan, Step, kernel_binder, movable

_SCRATCH_ALIGNMENT = 512
_READERS = ("__get__", "__getitem__", "__len__")  # any other name that ends in an underscore may write


def _is_view(result: Any, of: Any) -> bool:
    return isinstance(result, Tensor) and isinstance(of, Tensor) and result.untyped_storage() is of.untyped_storage()


class Recorder(TorchFunctionMode):
    """Follows each view back to one of `tensors` or to a temporary. It keeps no temporary alive."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self.tied: tuple[int, ...] = ()  # two of the tensors, whose distance is part of a launch
        self._tensors = tensors
        # A source, and the address that its offsets count from.
        self._origins = WeakIdKeyDictionary({tensor: (i, tensor.data_ptr()) for i, tensor in enumerate(tensors)})
        self._rooms: list[tuple[int, int, StorageWeakRef]] = []  # where in the scratch each temporary starts and ends
        self._scratch_bytes = 0
        self._steps: list[Step] = []
        self._torch_dtype: torch.dtype | None = None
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
        """In the first gap between those that are still alive."""
        self._rooms = sorted((room for room in self._rooms if not room[2].expired()), key=lambda room: room[:2])
        start, size = 0, -(-temporary.nbytes // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
        for taken, end, _ in self._rooms:
            if start + size > taken:
                start = max(start, end)
        self._rooms.append((start, start + size, StorageWeakRef(temporary.untyped_storage())))
        self._scratch_bytes = max(self._scratch_bytes, start + size)
        self._origins[temporary] = len(self._tensors), temporary.data_ptr() - start

    def _locate(self, tensor: Tensor) -> tuple[int, int]:
        self._complete &= tensor in self._origins
        source, start = self._origins.get(tensor, (0, 0))
        return source, tensor.data_ptr() - start

    def _note(self, bind: Callable[..., Call], arguments: Sequence[Any], for_kernel: bool) -> None:
        def kept(argument: Any) -> Any:
            found = movable(argument, for_kernel)
            return argument if found is None else Operand(*self._locate(found[0]), found[1])

        self._steps.append(Step(bind, [kept(argument) for argument in arguments]))

    def plan(self) -> Plan | None:
        """None if torch wrote anything outside a `torch_step`, or made a tensor that a step then got."""
        return Plan(self._steps, self._scratch_bytes, self._torch_dtype) if self._complete else None


class _State(threading.local):
    recorder: Recorder | None = None


state = _State()


def note_launch(compiled: Any, grid: tuple[int, ...], arguments: tuple[Any, ...]) -> None:
    if state.recorder is not None:
        state.recorder._note(kernel_binder(compiled, grid), arguments, True)


def torch_step(function: Callable[..., Any], *arguments: Any) -> None:
    """Has torch write into one of the arguments, in a way that a plan can repeat."""
    if state.recorder is not None:
        state.recorder._note(lambda stream, *placed: functools.partial(function, *placed), arguments, False)
        if arguments[0].dtype in (torch.float16, torch.bfloat16):
            state.recorder._torch_dtype = arguments[0].dtype
    if not arguments[0].is_meta:  # kernels are being compiled ahead
        with torch._C.DisableTorchFunction(), FP32Sums(arguments[0].dtype):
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
