"""Compiles at a first call what every other row count will need, so that no later call stalls on the compiler.

Row counts are run-time values in every kernel, but tile settings and even the choice of kernel depend on them. So when
a call meets a new kernel, its launcher is run again for each power of two, on tensors with no memory and no launches.
"""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

import torch
import triton
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from swiglu_kit import outputs
from swiglu_kit.tiles import TileTable, powers

_ROW_COUNTS = powers(1, 1 << 16)
_Launcher = TypeVar("_Launcher", bound=Callable[..., None])


class _State(threading.local):
    device: torch.device | None = None  # set while compiling for it
    inside = False
    met_new = False


state = _State()
_known: set[int] = set()


def note_kernel(compiled: Any) -> None:
    """Triton keeps each compiled kernel for good, so its id names it."""
    if id(compiled) not in _known:
        _known.add(id(compiled))
        state.met_new = True


def _blank(tensor: Tensor, rows: int | None = None) -> Tensor:
    """A meta tensor of the same strides and alignment."""
    shape = tensor.shape if rows is None else (rows, *tensor.shape[1:])
    offset = tensor.data_ptr() % 16 // tensor.itemsize
    size = offset + 1 + sum(max(length - 1, 0) * stride for length, stride in zip(shape, tensor.stride(), strict=True))
    return torch.empty(size, dtype=tensor.dtype, device="meta").as_strided(shape, tensor.stride(), offset)


def compiled_ahead(by_row: Callable[..., Any]) -> Callable[[_Launcher], _Launcher]:
    """For a launcher, given a function of the same arguments that picks out the tensors with a row for each token."""

    def decorate(launcher: _Launcher) -> _Launcher:
        @functools.wraps(launcher)
        def call(*arguments: Any) -> None:
            # Checks and searches try many shapes and settings once each.
            if state.inside or outputs.poisoning() or TileTable.overrides:
                return launcher(*arguments)
            state.inside, state.met_new = True, False
            try:
                launcher(*arguments)
                if state.met_new:
                    _compile(launcher, arguments, tree_flatten(by_row(*arguments))[0])
            finally:
                state.inside, state.device = False, None

        return cast(_Launcher, call)

    return decorate


def _compile(launcher: Callable[..., None], arguments: tuple[Any, ...], by_row: list[Any]) -> None:
    state.device = by_row[0].device

    def with_rows(rows: int) -> Any:
        return tree_map_only(Tensor, lambda t: _blank(t, rows if any(t is r for r in by_row) else None), arguments)

    with ThreadPoolExecutor() as threads, triton.AsyncCompileMode(threads):
        for rows in _ROW_COUNTS:
            launcher(*with_rows(rows))
    for rows in _ROW_COUNTS:  # now that they are compiled, this only notes them
        launcher(*with_rows(rows))
