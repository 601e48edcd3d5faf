"""Compiles at a first call what every other row count will need, so that no later call stalls on the compiler.

Row counts are run-time values in every kernel, but tile settings and even the choice of kernel depend on them. So when
a call has new widths, its launcher first runs for each class of them, on tensors with no memory and with no launches.
"""

import contextvars
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

import torch
import triton
from torch import Tensor
from torch.utils._pytree import tree_map_only
from triton.runtime.cache import triton_key

from swiglu_kit import outputs
from swiglu_kit.backends.triton import recording
from swiglu_kit.backends.triton.tiles import ROW_CLASSES
from swiglu_kit.tiles import TileTable

_MAX_SIGNATURES = 4096
_Launcher = TypeVar("_Launcher", bound=Callable[..., None])


class _State(threading.local):
    device: torch.device | None = None  # set while compiling for it
    kernels: set[Any]
    inside = False


state = _State()


def _leaves(values: tuple[Any, ...]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, tuple):
            yield from _leaves(value)
        else:
            yield value


def _without_rows(value: Any, by_row: set[int]) -> Any:
    if not isinstance(value, Tensor):
        return value
    if id(value) in by_row:  # the strides of a transposed tensor grow with its rows
        return value.dtype, value.shape[1:], value.stride(-1) == 1 and (value.stride(0) % 16,), value.data_ptr() % 16
    return value.dtype, value.shape, value.stride(), value.data_ptr() % 16


def _blank(tensor: Tensor, rows: int | None) -> Tensor:
    """A meta tensor of the same strides and alignment."""
    shape = tensor.shape if rows is None else (rows, *tensor.shape[1:])
    offset = tensor.data_ptr() % 16 // tensor.itemsize
    size = offset + 1 + sum(max(length - 1, 0) * stride for length, stride in zip(shape, tensor.stride(), strict=True))
    return torch.empty(size, dtype=tensor.dtype, device="meta").as_strided(shape, tensor.stride(), offset)


def by_row_tensors(pick_by_row: Callable[..., tuple[Any, ...]], arguments: tuple[Any, ...]) -> list[Tensor]:
    return [leaf for leaf in _leaves(pick_by_row(*arguments)) if isinstance(leaf, Tensor)]


def rehearse(launcher: Callable[..., None], arguments: tuple[Any, ...], by_row: set[int], counts: list[int]) -> None:
    """Runs it on blank tensors for each row count. `by_row` has the ids of those with a row for each token."""

    def with_rows(rows: int) -> Any:
        return tree_map_only(Tensor, lambda tensor: _blank(tensor, rows if id(tensor) in by_row else None), arguments)

    for rows in counts:
        launcher(*with_rows(rows))


def _build_launcher(kernel: Any) -> None:
    """Triton 3.6 also builds one in C for each list of argument types."""
    compiled = kernel.future.result()
    triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)


def _compile(launcher: Callable[..., None], arguments: tuple[Any, ...], by_row: set[int], device: torch.device) -> None:
    state.device, state.kernels = device, set()
    try:
        with ThreadPoolExecutor() as threads, triton.AsyncCompileMode(threads):
            hashed = threads.submit(triton_key)  # Triton hashes its own files, while this thread builds its driver
            triton.runtime.driver.active.get_current_device()
            hashed.result()
            rehearse(launcher, arguments, by_row, ROW_CLASSES)
            new = [kernel for kernel in state.kernels if isinstance(kernel, triton.FutureKernel)]
            list(threads.map(_build_launcher, new))
    finally:
        state.device = None


def compiled_ahead(pick_by_row: Callable[..., tuple[Any, ...]]) -> Callable[[_Launcher], _Launcher]:
    """For a launcher, given a function of the same arguments that picks out the tensors with a row for each token."""

    def decorate(launcher: _Launcher) -> _Launcher:
        ready: set[tuple[Any, ...]] = set()

        @functools.wraps(launcher)
        def call(*arguments: Any) -> None:
            # Checks and searches try many shapes and settings once each. A plan must hold the real call alone.
            if state.inside or outputs.poisoning() or TileTable.overrides or recording.state.recorder:
                return launcher(*arguments)
            tensors = by_row_tensors(pick_by_row, arguments)
            by_row, device = set(map(id, tensors)), tensors[0].device
            signature = device, *(_without_rows(leaf, by_row) for leaf in _leaves(arguments))
            state.inside = True
            try:
                if signature not in ready and device.type == "cuda":
                    # In a context of its own: after an error, Triton leaves its compile mode set.
                    contextvars.Context().run(_compile, launcher, arguments, by_row, device)
                    if len(ready) == _MAX_SIGNATURES:
                        ready.clear()
                    ready.add(signature)
                launcher(*arguments)
            finally:
                state.inside = False

        return cast(_Launcher, call)

    return decorate
