"""The torch backend: the FP32 reference, cast once."""

import torch
from torch import Tensor

from swiglu_kit.golden.fused_swiglu import project
from swiglu_kit.golden.swiglu import swiglu, swiglu_backward

from . import Gradients, Operands, Saved, limit_of_saved


def _projections(operands: Operands) -> tuple[Tensor, Tensor]:
    x, w_gate, w_up, b_gate, b_up = operands
    with torch.autocast(x.device.type, enabled=False):
        return project(x, w_gate, b_gate), project(x, w_up, b_up)


def forward(operands: Operands, y: Tensor, saved: Saved | None, variant: str, limit: float | None) -> None:
    gate, up = _projections(operands)
    y.copy_(swiglu(gate, up, limit))
    if saved is not None:
        if limit is not None:  # values past the limit are doubled, so that none rounds back onto it
            gate, up = torch.where(gate > limit, 2 * gate, gate), torch.where(up.abs() > limit, 2 * up, up)
        saved[0].copy_(gate)
        saved[1].copy_(up)


def backward(dy: Tensor, operands: Operands, saved: Saved | None, gradients: Gradients, limit: float | None) -> None:
    x, w_gate, w_up, _, _ = operands
    if saved is None:
        d_gate, d_up = swiglu_backward(dy, *_projections(operands), limit).values()
    else:
        d_gate, d_up = swiglu_backward(dy, *saved, limit_of_saved(limit, x.dtype)).values()
    with torch.autocast(x.device.type, enabled=False):
        if gradients.x is not None:
            gradients.x.copy_(project(d_gate, w_gate.T) + project(d_up, w_up.T))
        for d_out, dw, db in (d_gate, gradients.w_gate, gradients.b_gate), (d_up, gradients.w_up, gradients.b_up):
            if dw is not None:
                dw.copy_(project(x.T, d_out))
            if db is not None:
                db.copy_(d_out.sum(0))
