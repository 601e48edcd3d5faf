"""AT-07: silu(gate) * up, and its gradients."""

import torch
from torch import Tensor


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _clamp(gate: Tensor, up: Tensor, limit: float | None) -> tuple[Tensor, Tensor]:
    return (gate, up) if limit is None else (gate.clamp(max=limit), up.clamp(-limit, limit))


def silu(x: Tensor, limit: float | None = None) -> Tensor:
    gate = widen(x) if limit is None else widen(x).clamp(max=limit)
    # Not F.silu or x * sigmoid(x): on the CPU their bits depend on where in the batch a row lies.
    return gate / (1 + torch.exp(-gate))


def swiglu(gate: Tensor, up: Tensor, limit: float | None = None) -> Tensor:
    gate, up = _clamp(widen(gate), widen(up), limit)
    return silu(gate) * up


def silu_backward(dy: Tensor, x: Tensor, limit: float | None = None) -> dict[str, Tensor]:
    # Written out, since autograd's derivative of the formula above is NaN below -88.7.
    gate = widen(x) if limit is None else widen(x).clamp(max=limit)
    sigmoid = 1 / (1 + torch.exp(-gate))
    dx = widen(dy) * sigmoid * (1 + gate * (1 - sigmoid))
    return {"x": dx if limit is None else dx.masked_fill(widen(x) > limit, 0)}


def swiglu_backward(dy: Tensor, gate: Tensor, up: Tensor, limit: float | None = None) -> dict[str, Tensor]:
    """Each input's gradient, by that input's name."""
    clamped_gate, clamped_up = _clamp(widen(gate), widen(up), limit)
    d_up = widen(dy) * silu(clamped_gate)
    return {
        "gate": silu_backward(widen(dy) * clamped_up, gate, limit)["x"],
        "up": d_up if limit is None else d_up.masked_fill(widen(up).abs() > limit, 0),
    }
