"""(silu(x @ w_gate + b_gate) * (x @ w_up + b_up)) @ w_down + b_down, and its gradients. x is [M, H]."""

from torch import Tensor

from .fused_swiglu import fused_swiglu, fused_swiglu_backward, project
from .swiglu import widen


def swiglu_mlp(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_gate: Tensor | None = None,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    limit: float | None = None,
) -> Tensor:
    return project(fused_swiglu(x, w_gate, w_up, b_gate, b_up, limit), w_down, b_down)


def swiglu_mlp_backward(
    dy: Tensor,
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_gate: Tensor | None = None,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    limit: float | None = None,
) -> dict[str, Tensor]:
    """Each input's gradient, by that input's name."""
    gradients = fused_swiglu_backward(project(dy, w_down.T), x, w_gate, w_up, b_gate, b_up, limit)
    gradients["w_down"] = project(fused_swiglu(x, w_gate, w_up, b_gate, b_up, limit).T, dy)
    if b_down is not None:
        gradients["b_down"] = widen(dy).sum(0).reshape(b_down.shape)
    return gradients
