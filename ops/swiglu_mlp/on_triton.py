"""`fused_swiglu`'s kernels, with the down projection in Triton for few tokens and in cuBLAS for many."""

import torch
from torch import Tensor

from swiglu_kit import outputs
from swiglu_kit.backends.triton.ahead import compiled_ahead
from swiglu_kit.backends.triton.cublas import product
from swiglu_kit.backends.triton.launch import padded
from swiglu_kit.backends.triton.linear import add_splits, partial_sums
from swiglu_kit.backends.triton.replay import replayed
from swiglu_kit.ops.fused_swiglu import on_triton as fused

from . import Gradients, Operands, Saved, tiles


@replayed
@compiled_ahead(lambda operands, w_down, b_down, y, saved, limit: (operands.x, y, saved))
def forward(
    operands: Operands, w_down: Tensor, b_down: Tensor | None, y: Tensor, saved: Saved | None, limit: float | None
) -> None:
    m, (i, n) = len(y), w_down.shape
    hidden = padded(y, (m, i))
    fused.forward(operands, hidden, saved, "A", limit)
    if m <= tiles.DECODE_ROWS:
        add_splits(partial_sums(tiles.TRITON_DOWN.choose(y.itemsize, m=m, k=i, n=n), hidden, w_down), b_down, y)
    else:
        product(hidden, w_down, y, add=b_down)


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
    shape = len(dy), len(w_down)
    hidden = None if dw_down is None else padded(dy, shape)
    if any(gradient is not None for gradient in gradients):
        d_hidden = outputs.empty(dy, shape)
        product(dy, w_down.T, d_hidden)
        fused.backward(d_hidden, operands, saved, gradients, limit, hidden)
    elif hidden is not None:
        fused.forward(operands, hidden, None, "A", limit)
    if hidden is not None and dw_down is not None:
        product(hidden.T, dy, dw_down)
    if db_down is not None:
        db_down.copy_(dy.sum(0, dtype=torch.float32))
