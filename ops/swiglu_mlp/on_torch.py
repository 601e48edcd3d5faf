"""The torch backend: the FP32 reference, cast once."""

import torch
from torch import Tensor

from swiglu_kit import outputs
from swiglu_kit.golden.fused_swiglu import project
from swiglu_kit.golden.swiglu import swiglu, widen
from swiglu_kit.ops.fused_swiglu import on_torch as fused

from . import Gradients, Operands, Saved


def _hidden(operands: Operands, saved: Saved | None, limit: float | None) -> Tensor:
    hidden = outputs.empty(operands.x, (operands.x.shape[0], operands.w_gate.shape[1]), torch.float32)
    fused.forward(operands, hidden, saved, "A", limit)
    return hidden


def forward(
    operands: Operands,
    w_down: Tensor,
    b_down: Tensor | None,
    y: Tensor,
    saved: Saved | None,
    variant: str,
    limit: float | None,
) -> None:
    with torch.autocast(y.device.type, enabled=False):
        y.copy_(project(_hidden(operands, saved, limit), w_down, b_down))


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
    with torch.autocast(dy.device.type, enabled=False):
        if dw_down is not None:
            hidden = _hidden(operands, None, limit) if saved is None else swiglu(*saved, limit)
            dw_down.copy_(project(hidden.T, dy))
        if db_down is not None:
            db_down.copy_(widen(dy).sum(0))
        if any(gradient is not None for gradient in gradients):
            fused.backward(project(dy, w_down.T), operands, saved, gradients, limit)
