"""Launches the Triton kernels, and gives the backward's plain products to cuBLAS."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from swiglu_kit import outputs
from swiglu_kit.backends.triton.ahead import compiled_ahead
from swiglu_kit.backends.triton.cublas import product, suits_cublas, whole_sums
from swiglu_kit.backends.triton.halves import halves, room_for_two, side_by_side, zero_gaps
from swiglu_kit.backends.triton.launch import card, cdiv, dot_precision, even_chunks, launch
from swiglu_kit.backends.triton.layouts import (
    aligned,
    copy,
    describable,
    descriptor,
    is_transposed,
    padded,
    paired,
    row_major,
    strided,
    weight_descriptors,
    widened,
)
from swiglu_kit.backends.triton.linear import SUMMED_COLUMNS, Sums, reads_shifted, shifted_sums
from swiglu_kit.backends.triton.replay import replayed
from swiglu_kit.backends.triton.tiles import PersistentTiles, row_class
from swiglu_kit.backends.triton.waves import GatedTiles
from swiglu_kit.tiles import TileTable

from . import Gradients, Operands, Saved, kernels_triton, limit_of_saved, tiles

_Targets = tuple[Tensor | None, ...]  # y, gate and up
_Biases = tuple[Tensor | None, Tensor | None]


def _choose(table: TileTable, operands: Operands) -> Any:
    x, itemsize = operands.x, operands.x.itemsize
    chosen = table.choose(itemsize, m=x.shape[0], k=x.shape[1], n=operands.w_gate.shape[1])
    return chosen.within(card(x.device).shared_bytes, itemsize)


def _project(
    kernel: Any, t: PersistentTiles, operands: Operands, matrices: Sequence[Tensor | None], *more: Any
) -> None:
    """Launches a kernel that computes gate and up, and reads or writes these describable [M, N] matrices."""
    x, w_gate, w_up, _, _ = operands
    (m, k), n = x.shape, w_gate.shape[1]
    weights, k_major = weight_descriptors((w_gate, w_up), t.block_k, t.block_n)
    pair = paired(*weights) if kernel is kernels_triton.forward and t.programs and k_major else None
    blocks = cdiv(m, t.block_m) * cdiv(n, t.block_n)
    programs = min(blocks, t.programs * card(x.device).multiprocessors or blocks)
    launch(
        kernel,
        (programs,),
        x.device,
        descriptor(row_major(x), t.block_m, t.block_k),
        *((*weights, None) if pair is None else (pair[0], None, pair[1])),
        *_biases(operands),
        *(m, k, n),
        *(descriptor(matrix, t.block_m, t.block_n) for matrix in matrices),
        *more,
        *(k_major, dot_precision(x.dtype), t.group, t.store_stages),
        num_warps=t.warps,
        num_stages=t.stages,
        launch_pdl=t.programs == 1 or m <= 64,
    )


def _biases(operands: Operands) -> list[Tensor | None]:
    return [None if bias is None else bias.contiguous() for bias in (operands.b_gate, operands.b_up)]


def _activate(sums: list[Sums], operands: Operands, targets: _Targets, *options: Any) -> None:
    m, n = len(operands.x), operands.w_gate.shape[1]
    warps, block = (1, SUMMED_COLUMNS) if sums[0].splits.value > 1 else (4, 8 * SUMMED_COLUMNS)
    arguments = *sums, *_biases(operands), *map(strided, targets), m, n, *options, block
    launch(kernels_triton.activate_sums, (m * cdiv(n, block),), operands.x.device, *arguments, num_warps=warps)


def _forward_fused(t: GatedTiles, operands: Operands, targets: _Targets, *options: Any) -> None:
    x, (k, n) = row_major(operands.x), operands.w_gate.shape
    if t.wants_k_major(len(x), k) and x.itemsize == 2 and not is_transposed(operands.w_gate):
        w_gate, w_up = halves(side_by_side(operands.w_gate, operands.w_up, transposed=True), n)
        operands = operands._replace(w_gate=w_gate, w_up=w_up)
    written = [target if target is None or describable(target) else padded(target, target.shape) for target in targets]

    def project(own: GatedTiles, columns: slice) -> None:
        cut: list[Any] = [None if tensor is None else tensor[..., columns] for tensor in (*operands[1:], *written)]
        _project(kernels_triton.forward, own, Operands(x, *cut[:4]), cut[4:], *options)

    project(t, slice(n - t.tail))
    if t.tail:
        tail = t.for_tail({"m": t.row_class(len(x)), "k": k, "n": t.tail})
        project(tail.within(card(x.device).shared_bytes, x.itemsize), slice(n - t.tail, n))
    for target, values in zip(targets, written, strict=True):
        if target is not None and values is not None and values is not target:
            copy(values, target)


@replayed
@compiled_ahead(lambda operands, y, saved, *_: (operands.x, y, saved))
def forward(operands: Operands, y: Tensor, saved: Saved | None, variant: str, limit: float | None) -> None:
    x, weights, targets = operands.x, (operands.w_gate, operands.w_up), (y, *(saved or (None, None)))
    t = _choose(tiles.TRITON_FORWARD if saved is None else tiles.TRITON_FORWARD_SAVING, operands)
    if all(reads_shifted(x, weight) for weight in weights):
        _activate([shifted_sums(x, weight) for weight in weights], operands, targets, limit, variant)
    elif t.cublas and all(map(suits_cublas, (x, y, *weights))):
        _activate([whole_sums(x, weight) for weight in weights], operands, targets, limit, variant)
    else:
        _forward_fused(t, operands, targets, limit, variant)


def _add_sums(sums: Tensor, db: _Biases) -> None:
    count, _, n = sums.shape
    block_m, block_n = 128, 16  # narrow, since a few thousand columns must fill the card
    launch(kernels_triton.add_sums, (cdiv(n, block_n), 2), sums.device, sums, *db, count, n, block_m, block_n)


def _activation_backward(
    dy: Tensor,
    operands: Operands,
    saved: Saved | None,
    d_out: Saved,
    y: Tensor | None,
    db: _Biases,
    limit: float | None,
) -> None:
    """Writes d_gate and d_up, and those of y and their sums over rows that are not None."""
    m, n = dy.shape
    summed = db[0] is not None or db[1] is not None

    def shares(rows_each: int) -> Tensor | None:
        return outputs.empty(dy, (cdiv(m, rows_each), 2, n), torch.float32) if summed else None

    if saved is None:
        matmul = _choose(tiles.TRITON_RECOMPUTED, operands)
        sums = shares(matmul.block_m)
        _project(kernels_triton.backward_recomputed, matmul, operands, (row_major(dy), *d_out, y), sums, limit)
    else:
        t: Any = (tiles.TRITON_SUMMING if summed else tiles.TRITON_SAVED).choose(dy.itemsize, m=m, n=n)
        steps = t.steps if summed else 1
        sums = shares(steps * t.block_m)
        launch(
            kernels_triton.backward_saved,
            (cdiv(m, steps * t.block_m) * cdiv(n, t.block_n),),
            dy.device,
            *map(strided, (dy, *saved, *d_out, y)),
            sums,
            *(m, n, limit_of_saved(limit, dy.dtype), t.block_m, t.block_n, steps),
            num_warps=t.warps,
        )
    if sums is not None:
        _add_sums(sums, db)


def _weight_gradients(x: Tensor, d_out: Saved, gradients: Gradients) -> None:
    for d_half, dw in zip(d_out, (gradients.w_gate, gradients.w_up), strict=True):
        if dw is not None:
            product(x.T, d_half, dw)


def _backward_apart(
    dy: Tensor, operands: Operands, saved: Saved | None, gradients: Gradients, y: Tensor | None, limit: float | None
) -> None:
    x, w_gate, w_up, _, _ = operands
    d_gate, d_up = padded(dy, dy.shape), padded(dy, dy.shape)
    _activation_backward(dy, operands, saved, (d_gate, d_up), y, (gradients.b_gate, gradients.b_up), limit)
    if gradients.x is not None:
        product(d_gate, w_gate.T, gradients.x)
        product(d_up, w_up.T, gradients.x, add=gradients.x)
    _weight_gradients(x, (d_gate, d_up), gradients)


def _backward_merged(
    dy: Tensor, operands: Operands, saved: Saved | None, gradients: Gradients, y: Tensor | None, limit: float | None
) -> None:
    """One product for dx, which costs a copy of the weights but saves a pass over its rows.

    A recomputing backward goes a chunk of rows at a time, so that d_gate and d_up never exist whole. Then, or to give
    cuBLAS aligned widths, both dw are one product into a temporary.
    """
    x, w_gate, w_up, _, _ = operands
    (m, k), n = x.shape, dy.shape[1]
    # Chunks are deep enough to pay for adding to dw.
    most = m if saved is not None else max(tiles.CHUNK_BYTES // (2 * n * x.itemsize), 4 * k)
    step = even_chunks(m, most)
    room, weights, dw = room_for_two(x, min(step, m), n), None, None
    if gradients.x is not None:
        weights = side_by_side(w_gate, w_up, is_transposed(w_gate))
        zero_gaps(weights, n)
    if gradients.w_gate is not None and (saved is None or (k, n) != (aligned(x, k), aligned(x, n))):
        dw = outputs.empty(x, (room.shape[1], aligned(x, k)), torch.float32 if saved is None else None)
    summed = gradients.b_gate is not None or gradients.b_up is not None
    sums = outputs.empty(x, (cdiv(m, step), 2, n), torch.float32) if summed else None
    for chunk, start in enumerate(range(0, m, step)):
        rows, d_both = slice(start, start + step), room[: m - start]
        own, own_y = operands._replace(x=x[rows]), None if y is None else y[rows]
        own_db = (None, None) if sums is None else (sums[chunk, 0], sums[chunk, 1])
        _activation_backward(dy[rows], own, saved, halves(d_both, n), own_y, own_db, limit)
        if gradients.x is not None and weights is not None:
            zero_gaps(d_both, n)
            product(d_both, weights.T, gradients.x[rows], rows=min(m, most))
        if dw is not None:
            product(d_both.T, widened(own.x), dw, add=dw if start else None)
    if dw is None:
        _weight_gradients(x, halves(room, n), gradients)
    elif gradients.w_gate is not None and gradients.w_up is not None:
        for total, gradient in zip(halves(dw.T[:k], n), (gradients.w_gate, gradients.w_up), strict=True):
            copy(total, gradient)
    if sums is not None:
        _add_sums(sums, (gradients.b_gate, gradients.b_up))


@replayed
@compiled_ahead(lambda dy, operands, saved, gradients, limit, y=None: (dy, operands.x, saved, gradients.x, y))
def backward(
    dy: Tensor,
    operands: Operands,
    saved: Saved | None,
    gradients: Gradients,
    limit: float | None,
    y: Tensor | None = None,
) -> None:
    """Also writes the forward's result again into `y`, if one is given: a describable matrix, which may be dy."""
    m, n = dy.shape
    both_or_neither = (gradients.w_gate is None) == (gradients.w_up is None)
    merged = row_class(m) > 4 * n and both_or_neither  # by class, as kernels are compiled ahead
    (_backward_merged if merged else _backward_apart)(dy, operands, saved, gradients, y, limit)
