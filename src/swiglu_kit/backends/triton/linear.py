"""Launches one projection: of few tokens, of INT8, or of widths that cuBLAS is slow at."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.language import constexpr

from swiglu_kit import outputs
from swiglu_kit.atoms import linear_triton, unaligned_triton
from swiglu_kit.backends.triton.launch import card, cdiv, dot_precision, launch
from swiglu_kit.backends.triton.layouts import (
    ALIGNMENT,
    as_stored,
    describable,
    descriptor,
    is_transposed,
    row_major,
    strided,
    weight_descriptors,
)
from swiglu_kit.backends.triton.tiles import LinearTiles, ShiftedTiles, row_class
from swiglu_kit.tiles import largest_power

SUMMED_COLUMNS = 128  # for each warp of a kernel that adds splits
_ARRANGED_COLUMNS = 512
_MOST_SPLITS = 16
_SPLIT_PAYS = 3072  # bytes along K. A shallower product gains less from splitting than adding the splits costs
# An unaligned weight of this many bytes is read in place for up to this many tokens. Else a padded copy is faster.
IN_PLACE = ((1 << 20, 32), (24 << 20, 128))
_Scales = tuple[Tensor, Tensor]  # of x's rows and of the weight's columns


class Sums(NamedTuple):
    """A product in FP32 or INT32, with M rows for each split of K. Kernels read it with `load_sums`."""

    base: Tensor
    width: int
    splits: constexpr
    phases: constexpr  # a row holds columns 0, phases, 2 * phases... first, then those from 1, and so on


def reads_shifted(x: Tensor, weight: Tensor) -> bool:
    """Whether the product is one for `shifted_sums`."""
    lines = as_stored(weight)
    few = any(weight.nbytes >= size and len(x) <= rows for size, rows in IN_PLACE)
    return few and lines.stride(1) == 1 and not describable(lines)


def _splits(t: LinearTiles, x: Tensor, depth: int, columns: int) -> int:
    """Few tokens make too few blocks to fill the card, so K is split."""
    blocks = cdiv(row_class(len(x)), t.block_m) * cdiv(columns, t.block_n)
    room = t.programs * card(x.device).multiprocessors // blocks
    return max(1, min(room, _MOST_SPLITS, largest_power(cdiv(depth, t.block_k))))


def empty_sums(x: Tensor, n: int, splits: int, phases: int = 1) -> Sums:
    width = cdiv(n, 32 * phases) * 32 * phases  # each phase starts on a cache line
    base = outputs.empty(x, (splits * len(x), width), torch.float32 if x.is_floating_point() else torch.int32)
    return Sums(base, width, constexpr(splits), constexpr(phases))


def _fitted(t: LinearTiles, x: Tensor, weight: Tensor) -> LinearTiles:
    if x.itemsize == 1 and not is_transposed(weight):  # transposed in registers, of which a wide block leaves too few
        t = replace(t, block_n=min(t.block_n, 64), warps=min(t.warps, 4))
    return t.within(card(x.device).shared_bytes, x.itemsize)


def _linear(t: LinearTiles, x: Tensor, weight: Tensor, y: Tensor, finish: tuple[Any, ...]) -> None:
    (m, k), n = x.shape, weight.shape[1]
    (tokens,), x_k_major = weight_descriptors((x.T if x.itemsize == 2 else row_major(x).T,), t.block_k, t.block_m)
    (described,), k_major = weight_descriptors((weight,), t.block_k, t.block_n)
    launch(
        linear_triton.linear,
        (cdiv(m, t.block_m) * cdiv(n, t.block_n), len(y) // m),
        x.device,
        *(tokens, described, *finish, strided(y), m, k, n, x_k_major, k_major, dot_precision(x.dtype), t.group),
        num_warps=t.warps,
        num_stages=t.stages,
    )


def shifted_sums(x: Tensor, weight: Tensor) -> Sums:
    """x @ weight, with no copy of an unaligned weight."""
    (m, k), n, k_major = x.shape, weight.shape[1], is_transposed(weight)
    t = _fitted(ShiftedTiles.ruled(x.itemsize, m, k, n), x, weight)
    unit, stride = ALIGNMENT // x.itemsize, as_stored(weight).stride(0)
    start, phases = weight.data_ptr() % ALIGNMENT // x.itemsize, unit // math.gcd(stride, unit)
    depth, columns = (k + unit - 1, cdiv(n, phases)) if k_major else (cdiv(k, phases), n + unit - 1)
    arranged = outputs.empty(x, (phases, m, width := cdiv(depth, 64) * 64))
    arguments = x, x.stride(), arranged, start, stride, k, width, k_major, _ARRANGED_COLUMNS
    launch(unaligned_triton.arrange_tokens, (cdiv(width, _ARRANGED_COLUMNS), m, phases), x.device, *arguments)
    parts = _splits(t, x, depth, phases * columns)
    sums = empty_sums(x, n, parts, phases) if k_major else empty_sums(x, n, parts * phases)
    launch(
        unaligned_triton.shifted_linear,
        (cdiv(m, t.block_m) * cdiv(columns, t.block_n), phases, parts),
        x.device,
        *(descriptor(arranged, 1, t.block_m, t.block_k), weight, sums.base, sums.width, start, stride),
        *(m, k, n, k_major, dot_precision(x.dtype), t.block_n),
        num_warps=t.warps,
        num_stages=t.stages,
    )
    return sums


def _split_sums(t: LinearTiles, x: Tensor, weight: Tensor, splits: int) -> Sums:
    sums = empty_sums(x, weight.shape[1], splits)
    _linear(t, x, weight, sums.base, (None, None, None))
    return sums


def partial_sums(t: LinearTiles, x: Tensor, weight: Tensor) -> Sums:
    """x @ weight, for a kernel that adds the splits and goes on."""
    if reads_shifted(x, weight):
        return shifted_sums(x, weight)
    t = _fitted(t, x, weight)
    return _split_sums(t, x, weight, _splits(t, x, *weight.shape))


def project(
    t: LinearTiles, x: Tensor, weight: Tensor, y: Tensor, scales: _Scales | None = None, add: Tensor | None = None
) -> None:
    """y = (x @ weight) * scales + add, into a row-major y. `add` is a bias, or a matrix, which may be y."""
    (m, n), t = y.shape, _fitted(t, x, weight)
    vectors = (None, None) if scales is None else (scale.contiguous() for scale in scales)
    finish = *vectors, None if add is None else strided(add.as_strided((m, n), (0, *add.stride())[-2:]))
    if reads_shifted(x, weight):
        sums = shifted_sums(x, weight)
    elif len(weight) * x.itemsize >= _SPLIT_PAYS and (splits := _splits(t, x, *weight.shape)) > 1:
        sums = _split_sums(t, x, weight, splits)
    else:
        return _linear(t, x, weight, y, finish)
    arguments = sums, *finish, strided(y), m, n, SUMMED_COLUMNS
    launch(linear_triton.add_splits, (m * cdiv(n, SUMMED_COLUMNS),), y.device, *arguments, num_warps=1)
