"""Checks `group_list`, which says how many rows each expert takes."""

import itertools
import numbers
import reprlib
from collections.abc import Sequence

import torch
from torch import Tensor

from swiglu_kit import arguments

_INDEX = (torch.int64, torch.int32)


def as_tensor(group_list: Tensor | Sequence[int], experts: int, device: torch.device) -> Tensor:
    """An int32 or int64 tensor [E], on the CPU or on `device`. Its values are not read."""
    if isinstance(group_list, (list, tuple)):
        for entry in group_list:
            if isinstance(entry, bool) or not isinstance(entry, numbers.Integral):
                raise TypeError(f"group_list holds a {type(entry).__name__}; it must hold integers")
        group_list = torch.tensor(group_list, dtype=torch.int64, device="cpu")
    if not isinstance(group_list, Tensor):
        raise TypeError(f"group_list is a {type(group_list).__name__}; it must be an integer tensor or a list")
    arguments.check_dtype("group_list", group_list, (*_INDEX, torch.int16, torch.int8, torch.uint8))
    if group_list.shape != (experts,):
        offsets = group_list.shape == (experts + 1,)
        raise ValueError(
            f"group_list has shape {list(group_list.shape)} but weight has {experts} experts; it needs one entry each"
            + (" (for offsets, drop the leading 0 and pass group_list_type='cumsum')" if offsets else "")
        )
    if not group_list.is_cpu and group_list.device != device:
        raise ValueError(f"group_list is on {group_list.device} but x is on {device}; it must be there or on the CPU")
    return group_list if group_list.dtype in _INDEX else group_list.long()


def _fault(entries: list[int], cumsum: bool, rows: int) -> str | None:
    if min(entries) < 0:
        return f"has the negative entry {min(entries)}"
    if cumsum:
        for before, after in itertools.pairwise(entries):
            if after < before:
                return f"decreases from {before} to {after}"
    total = entries[-1] if cumsum else sum(entries)
    return f"covers {total} rows, but x has {rows}" if total > rows else None


def check_values(entries: list[int], cumsum: bool, rows: int) -> None:
    if fault := _fault(entries, cumsum, rows):
        reading, other = ("cumsum", "counts") if cumsum else ("counts", "cumsum")
        hint = "" if _fault(entries, not cumsum, rows) else f"; it would fit with group_list_type={other!r}"
        raise ValueError(f"group_list {reprlib.repr(entries)}, read as {reading}, {fault}{hint}")
