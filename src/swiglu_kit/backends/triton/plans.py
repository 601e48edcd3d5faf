"""A plan is a launcher's steps, to be repeated on any tensors of the same layout."""

import contextlib
import copy
import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.backends.nvidia.driver import wrap_handle_tensordesc
from triton.tools.tensor_descriptor import TensorDescriptor

_KEPT = 4096  # sets of addresses. A model's layers and the allocator's blocks come round again
_SHORT_SUMS = {
    torch.bfloat16: ("allow_bf16_reduced_precision_reduction",),
    torch.float16: ("allow_fp16_reduced_precision_reduction", "allow_fp16_accumulation"),
}
_NO_FLAGS = contextlib.nullcontext()
Call = Callable[[], object]


class FP32Sums:
    """Inside this block cuBLAS sums in FP32. By default torch lets it add the parts of a split product in 16 bits."""

    _lock = threading.RLock()

    def __init__(self, dtype: torch.dtype) -> None:
        self._flags = _SHORT_SUMS.get(dtype, ())

    def __enter__(self) -> None:
        self._lock.acquire()
        self._set = [flag for flag in self._flags if getattr(torch.backends.cuda.matmul, flag)]
        for flag in self._set:
            setattr(torch.backends.cuda.matmul, flag, False)

    def __exit__(self, *_: object) -> None:
        for flag in self._set:
            setattr(torch.backends.cuda.matmul, flag, True)
        self._lock.release()


class _Address:
    """All that a compiled kernel asks of a descriptor's tensor."""

    def __init__(self, value: int) -> None:
        self.data_ptr = value.__int__


def _descriptor_at(fields: dict[str, Any], address: int) -> TensorDescriptor:
    moved = object.__new__(TensorDescriptor)
    vars(moved).update(fields, base=_Address(address))
    return moved


def _tuple_at(rest: tuple[Any, ...], address: int) -> tuple[Any, ...]:
    return address, *rest


@functools.lru_cache(maxsize=_KEPT)
def _view_at(
    dtype: torch.dtype, device: torch.device, shape: torch.Size, strides: Sequence[int], address: int
) -> Tensor:
    """It does not own that memory, and so can be kept."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    storage = torch._C._construct_storage_from_data_pointer(address, device, span * dtype.itemsize)
    with torch.inference_mode(False):  # it may be written outside that mode
        return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)


def movable(argument: Any, for_kernel: bool) -> tuple[Tensor, Callable[[int], Any]] | None:
    """The tensor in an argument, if any, and what makes the same argument from any address."""
    if isinstance(argument, TensorDescriptor):
        return argument.base, functools.partial(_descriptor_at, vars(argument) | {"base": None})
    if isinstance(argument, tuple) and isinstance(argument[0], Tensor):
        return argument[0], functools.partial(_tuple_at, argument[1:])
    if isinstance(argument, Tensor):
        layout = argument.dtype, argument.device, argument.shape, argument.stride()
        return argument, int if for_kernel else functools.partial(_view_at, *layout)
    return None


def kernel_binder(compiled: Any, grid: tuple[int, ...]) -> Callable[..., Call]:
    """Turns a stream and arguments into a call of Triton's C launcher, with the descriptors already encoded."""
    launch, caught = compiled.run.launch, threading.local()
    in_c = inspect.getclosurevars(launch).nonlocals["launcher"] if inspect.isfunction(launch) else launch

    def catch(*arguments: Any) -> None:
        caught.call = functools.partial(in_c, *arguments)

    run = copy.copy(compiled.run)
    run.launch = wrap_handle_tensordesc(
        catch, compiled.src.signature, getattr(compiled.metadata, "tensordesc_meta", None)
    )

    def bind(stream: int, *arguments: Any) -> Call:
        # What `compiled[grid]` passes, less its look-ups and its profiler hooks.
        run(*(*grid, 1, 1)[:3], stream, compiled.function, compiled.packed_metadata, None, None, None, *arguments)
        return caught.call

    return bind


class Operand(NamedTuple):
    source: int  # which of the launcher's tensors it lies in, or one more for the scratch
    offset: int  # bytes
    at: Callable[[int], Any]


class Step(NamedTuple):
    bind: Callable[..., Call]  # of the stream and the arguments
    arguments: list[Any]


@dataclass(eq=False)
class Plan:
    steps: list[Step]
    scratch_bytes: int  # for all temporaries
    torch_dtype: torch.dtype | None  # the 16-bit type that torch's steps take, if any

    def run(self, like: Tensor, addresses: list[int], device: int) -> None:
        if self.scratch_bytes:
            scratch = like.new_empty(self.scratch_bytes, dtype=torch.uint8)
            addresses.append(scratch.data_ptr())
        calls = _bound(self, torch._C._cuda_getCurrentRawStream(device), *addresses)
        with _NO_FLAGS if self.torch_dtype is None else FP32Sums(self.torch_dtype):
            for call in calls:
                call()


@functools.lru_cache(maxsize=_KEPT)
def _bound(plan: Plan, stream: int, *addresses: int) -> list[Call]:
    def placed(argument: Any) -> Any:
        return argument.at(addresses[argument.source] + argument.offset) if type(argument) is Operand else argument

    return [bind(stream, *map(placed, arguments)) for bind, arguments in plan.steps]
