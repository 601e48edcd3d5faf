"""Where a result that missed its tolerance is wrong."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from swiglu_kit import outputs

_RANGES = 4  # listed for each axis
Ranges = list[tuple[int, int]]  # first and last, both included


@dataclass(frozen=True)
class Element:
    index: list[int]
    got: float
    want: float


@dataclass(frozen=True)
class Fault:
    """Rows are the first axis and columns the last. A vector has rows if it goes row by row, else columns."""

    output: str
    shape: list[int]
    wrong: int  # elements; none, if only their errors' sum is too large
    never_written: int
    not_finite: int  # written as NaN or infinity, where the golden is finite
    rows: Ranges
    columns: Ranges
    worst: Element
    by_row: bool
    tile_m: int | None = None
    only_tail: bool | None = None  # None without a known row tile, or with no whole tile to compare the tail with

    def within_tiles(self, tile_m: int) -> "Fault":
        tail = self.shape[0] // tile_m * tile_m if self.by_row and self.rows else 0
        return replace(self, tile_m=tile_m, only_tail=self.rows[0][0] >= tail) if tail else self

    def lines(self) -> list[str]:
        size = math.prod(self.shape)
        if self.wrong:
            axes = [_axis("rows", self.rows, self.shape[0])] if self.rows else []
            axes += [_axis("columns", self.columns, self.shape[-1])] if self.columns else []
            lines = [f"{self.output} is wrong in {self.wrong:,} of {size:,} elements: {'; '.join(axes)}".rstrip(": ")]
        else:
            lines = [f"{self.output} is slightly off all over: look for a sum or an intermediate kept in 16 bits"]
        if self.only_tail:
            lines.append(f"only in the tail tile (tile_m={self.tile_m}): check the loop's end and valid_shape")
        if self.never_written:
            lines.append(f"{self.never_written:,} elements were never written")
        if self.not_finite:
            lines.append(f"{self.not_finite:,} elements are NaN or infinite, where the golden is finite")
        worst = self.worst
        return [*lines, f"worst: {self.output}{worst.index} is {worst.got:.6g}, and the golden has {worst.want:.6g}"]


def _axis(name: str, ranges: Ranges, size: int) -> str:
    if ranges == [(0, size - 1)]:
        return f"all {size} {name}"
    listed = [str(first) if first == last else f"{first}-{last}" for first, last in ranges[:_RANGES]]
    count = sum(last - first + 1 for first, last in ranges)
    return f"{name} {', '.join(listed)}{', ...' * (len(ranges) > _RANGES)} ({count} of {size})"


def _ranges(marked: Tensor) -> Ranges:
    edges = torch.nn.functional.pad(marked.cpu().to(torch.int8), (1, 1)).diff().nonzero().flatten().tolist()
    return [(first, end - 1) for first, end in zip(edges[::2], edges[1::2], strict=True)]


def locate(name: str, got: Tensor, want: Tensor, shares: Tensor, by_row: bool) -> Fault:
    """`shares` has each element's error over what is allowed for it."""
    wrong = shares > 1
    unwritten = wrong & outputs.unwritten(got)
    not_finite = wrong & ~unwritten & ~got.float().isfinite()
    index = [int(each) for each in torch.unravel_index(shares.argmax().cpu(), got.shape)]
    has_rows, has_columns = got.dim() > 1 or by_row, got.dim() > 1 or (got.dim() == 1 and not by_row)
    return Fault(
        name,
        list(got.shape),
        wrong=int(wrong.count_nonzero()),
        never_written=int(unwritten.count_nonzero()),
        not_finite=int(not_finite.count_nonzero()),
        rows=_ranges(wrong.reshape(len(got), -1).any(1)) if has_rows else [],
        columns=_ranges(wrong.reshape(-1, got.shape[-1]).any(0)) if has_columns else [],
        worst=Element(index, got[tuple(index)].float().item(), want[tuple(index)].float().item()),
        by_row=by_row,
    )
