"""Launches the Triton kernels, and gives the backward's plain products to cuBLAS."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from swiglu_kit import outputs
from swiglu_kit.backends.triton.ahead import compiled_ahead
from swiglu_kit.backends.triton.cublas import padded_product, product, suits_cublas, whole_sums, worth_padding
from swiglu_kit.backends.triton.halves import halves, side_by_side, zero_gaps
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
    straddles,
    strided,
    weight_descriptors,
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


def _copy_pays(m: int, weight: Tensor) -> bool:
    """Of the weights, into padded K-major lines."""
    if straddles(weight):
        return m > tiles.STRADDLING_ROWS
    return not is_transposed(weight) and GatedTiles.wants_k_major(m, len(weight))


def _forward_fused(t: GatedTiles, operands: Operands, targets: _Targets, *options: Any) -> None:
    x, (k, n) = operands.x, operands.w_gate.shape
    reread = len(x) > 64 and n > 1024  # enough for a copy to pay, even of rows that a descriptor can address
    x = copy(x, padded(x, x.shape)) if reread and straddles(x) else row_major(x)
    if x.itemsize == 2 and _copy_pays(len(x), operands.w_gate):
        w_gate, w_up = halves(side_by_side(operands.w_gate, operands.w_up, transposed=True)[:k], n)
        operands = operands._replace(w_gate=w_gate, w_up=w_up)
    written = [target if target is None or describable(target) else padded(target, target.shape) for target in targets]

    def project(own: GatedTiles, rows: slice, columns: slice) -> None:
        weights: list[Any] = [None if tensor is None else tensor[..., columns] for tensor in operands[1:]]
        results = [None if tensor is None else tensor[rows, columns] for tensor in written]
        own = own.within(card(x.device).shared_bytes, x.itemsize)
        _project(kernels_triton.forward, own, Operands(x[rows], *weights), results, *options)

    m = len(x) - t.tail_rows if len(x) > t.tail_rows else len(x)
    project(t, slice(m), slice(n - t.tail))
    if t.tail:
        project(t.for_tail({"m": t.row_class(m), "k": k, "n": t.tail}), slice(m), slice(n - t.tail, n))
    if m < len(x):
        project(t.for_tail({"m": t.tail_rows, "k": k, "n": n}), slice(m, None), slice(n))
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


def _shares(like: Tensor, count: int, n: int, db: _Biases) -> Tensor | None:
    """Room for that many shares of db_gate and db_up, in turn, if either is wanted."""
    return None if db[0] is None and db[1] is None else padded(like, (2 * count, n), torch.float32)


def _add_sums(sums: Tensor, db: _Biases) -> None:
    count, n = len(sums) // 2, sums.shape[1]
    block_m, block_n = 128, 16  # narrow, since a few thousand columns must fill the card
    launch(kernels_triton.add_sums, (cdiv(n, block_n), 2), sums.device, strided(sums), *db, count, n, block_m, block_n)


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
    if saved is None:
        matmul = _choose(tiles.TRITON_RECOMPUTED, operands)
        sums, matrices = _shares(dy, cdiv(m, matmul.block_m), n, db), (row_major(dy), *d_out, y)
        _project(kernels_triton.backward_recomputed, matmul, operands, matrices, strided(sums), limit)
    else:
        summed = db[0] is not None or db[1] is not None
        t: Any = (tiles.TRITON_SUMMING if summed else tiles.TRITON_SAVED).choose(dy.itemsize, m=m, n=n)
        steps = t.steps if summed else 1
        sums = _shares(dy, cdiv(m, steps * t.block_m), n, db)
        launch(
            kernels_triton.backward_saved,
            (cdiv(m, steps * t.block_m) * cdiv(n, t.block_n),),
            dy.device,
            *map(strided, (dy, *saved, *d_out, y, sums)),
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
    most = max(tiles.CHUNK_BYTES // (2 * n * x.itemsize), 4 * k)  # deep enough to pay for adding to dw
    chunked = saved is None and row_class(m) > most
    step = even_chunks(m, most) if chunked else m
    room, dw, db = padded(x, (min(step, m), 2 * aligned(x, n))), None, (gradients.b_gate, gradients.b_up)
    weights = None if gradients.x is None else side_by_side(w_gate, w_up, is_transposed(w_gate))
    sums = _shares(x, cdiv(m, step), n, db) if chunked else None
    for chunk, start in enumerate(range(0, m, step)):
        rows, d_both = slice(start, start + step), room[: m - start]
        own, own_y = operands._replace(x=x[rows]), None if y is None else y[rows]
        own_db = db if sums is None else (sums[2 * chunk], sums[2 * chunk + 1])
        _activation_backward(dy[rows], own, saved, halves(d_both, n), own_y, own_db, limit)
        if gradients.x is not None and weights is not None:
            zero_gaps(d_both, n)
            padded_product(d_both, weights.T, gradients.x[rows])
        if not chunked:
            weights = None  # dw takes their memory
        if gradients.w_gate is not None and (chunked or (k, n) != (aligned(x, k), aligned(x, n))):
            if dw is None:
                dw = outputs.empty(x, (room.shape[1], aligned(x, k)), torch.float32 if chunked else None)
            padded_product(d_both.T, own.x, dw, add=dw if start else None)
    if dw is None:
        _weight_gradients(x, halves(room, n), gradients)
    elif gradients.w_gate is not None and gradients.w_up is not None:
        for total, gradient in zip(halves(dw.T[:k], n), (gradients.w_gate, gradients.w_up), strict=True):
            copy(total, gradient)
    if sums is not None:
        _add_sums(sums, db)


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
    tall = row_class(m) > 4 * n  # by class, as kernels are compiled ahead
    merged = both_or_neither and (tall or worth_padding("backward", m, operands.w_gate))
    (_backward_merged if merged else _backward_apart)(dy, operands, saved, gradients, y, limit)
