"""`fused_swiglu`'s kernels, with the down projection in Triton for few tokens and in cuBLAS for many."""

from collections.abc import Callable

import torch
from torch import Tensor

from swiglu_kit.backends.triton.ahead import compiled_ahead
from swiglu_kit.backends.triton.cublas import padded_product, product, widened, worth_padding
from swiglu_kit.backends.triton.layouts import aligned, is_transposed, padded
from swiglu_kit.backends.triton.linear import project
from swiglu_kit.backends.triton.recording import torch_step
from swiglu_kit.backends.triton.replay import replayed
from swiglu_kit.ops.fused_swiglu import on_triton as fused
from swiglu_kit.ops.swiglu import on_triton as elementwise

from . import Gradients, Operands, Saved, tiles


def _room_for_hidden(pass_: str, m: int, w_down: Tensor) -> tuple[Tensor, Callable[..., None]]:
    """With the product that takes it, padding and all."""
    if worth_padding(pass_, m, w_down):
        return padded(w_down, (m, aligned(w_down, len(w_down)))), padded_product
    return padded(w_down, (m, len(w_down))), product


@replayed
@compiled_ahead(lambda operands, w_down, b_down, y, saved, *_: (operands.x, y, saved))
def forward(
    operands: Operands,
    w_down: Tensor,
    b_down: Tensor | None,
    y: Tensor,
    saved: Saved | None,
    variant: str,
    limit: float | None,
) -> None:
    m, (i, n) = len(y), w_down.shape
    room, multiply = _room_for_hidden("forward", m, w_down)
    hidden = room[:, :i]
    fused.forward(operands, hidden, saved, variant, limit)
    if m <= tiles.DECODE_ROWS:
        project(tiles.TRITON_DOWN.choose(y.itemsize, m=m, k=i, n=n), hidden, w_down, y, add=b_down)
    else:
        multiply(room, w_down, y, add=b_down)


def _sum_rows(dy: Tensor, db: Tensor) -> None:
    db.copy_(dy.sum(0, dtype=torch.float32))


@replayed
@compiled_ahead(lambda dy, operands, w_down, saved, gradients, *_: (dy, operands.x, saved, gradients.x))
def backward(
    dy: Tensor,
    operands: Operands,
    w_down: Tensor,
    saved: Saved | None,
    gradients: Gradients,
    dw_down: Tensor | None,
    db_down: Tensor | None,
    limit: float | None,
) -> None:
    room, multiply = _room_for_hidden("backward", len(dy), w_down)
    hidden = room[:, : len(w_down)]
    # Two products can share a padded copy. `recompute` is for saving memory, so there none is held between them.
    shared = multiply is padded_product and saved is not None and dw_down is not None and not is_transposed(dy)
    wide_dy = widened(dy) if shared else dy
    if any(gradient is not None for gradient in gradients):
        multiply(wide_dy, w_down.T, room)  # its gradient, which the activation's backward then replaces with itself
        fused.backward(hidden, operands, saved, gradients, limit, None if dw_down is None else hidden)
    elif dw_down is not None:
        if saved is None:
            fused.forward(operands, hidden, None, "A", limit)
        else:
            elementwise.forward(*saved, hidden, "A", limit)
    if dw_down is not None:
        multiply(room.T, wide_dy, dw_down)
    if db_down is not None:
        torch_step(_sum_rows, dy, db_down)
