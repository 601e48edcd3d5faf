"""Spares small calls most of their Python, which otherwise takes many times longer than their kernels.

What a launcher does depends only on its arguments' shapes, strides, dtypes and alignment. So its steps are recorded
once, and later calls with the same signature repeat them with new addresses. No tensor or value is kept.
"""

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from swiglu_kit import outputs
from swiglu_kit.backends.triton import recording
from swiglu_kit.backends.triton.plans import Plan
from swiglu_kit.backends.triton.recording import Recorder
from swiglu_kit.tiles import TileTable

_MAX_SIGNATURES = 4096
_Launcher = TypeVar("_Launcher", bound=Callable[..., None])


class _State(threading.local):
    has_context = False
    inside = False


_state = _State()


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


def _run(launcher: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    _state.inside = True
    try:
        launcher(*arguments)
    finally:
        _state.inside = False


def _record(launcher: Callable[..., None], arguments: tuple[Any, ...]) -> Recorder:
    distinct = tree_map_only(Tensor, Tensor.detach, arguments)  # a tensor passed twice is two the next time
    tensors: list[Tensor] = []
    _describe(distinct, [], tensors, [])
    recording.state.recorder = recorder = Recorder(tensors)
    try:
        with recorder:
            _run(launcher, distinct)
    finally:
        recording.state.recorder = None
    return recorder


def replayed(launcher: _Launcher) -> _Launcher:
    """For a function of tensors, tuples and plain values that allocates with `outputs.empty` and launches kernels."""
    plans: dict[tuple[Any, ...], Plan | None] = {}
    seen: set[tuple[Any, ...]] = set()
    ties: dict[tuple[Any, ...], tuple[int, ...]] = {}  # which two tensors' distance counts

    @functools.wraps(launcher)
    def call(*arguments: Any) -> None:
        if _state.inside:
            return launcher(*arguments)
        signature: list[Any] = [TileTable.changes]
        tensors: list[Tensor] = []
        addresses: list[int] = []
        _describe(arguments, signature, tensors, addresses)
        first = tensors[0]
        if not first.is_cuda:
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
            _run(launcher, arguments)
            return seen.add(key)
        recorder = _record(launcher, arguments)
        if (plan := recorder.plan()) is not None and (tie := recorder.tied):
            ties[plain] = tie
            key = plain, addresses[tie[1]] - addresses[tie[0]]
        plans[key] = plan

    return cast(_Launcher, call)
