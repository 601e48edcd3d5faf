"""silu(x @ w_gate + b_gate) * (x @ w_up + b_up), and its gradients. x is [M, K]."""

from torch import Tensor

from .swiglu import swiglu, swiglu_backward, widen


def project(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = widen(x) @ widen(weight)
    return product if bias is None else product + widen(bias)


def fused_swiglu(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    b_gate: Tensor | None = None,
    b_up: Tensor | None = None,
    limit: float | None = None,
) -> Tensor:
    return swiglu(project(x, w_gate, b_gate), project(x, w_up, b_up), limit)


def fused_swiglu_backward(
    dy: Tensor,
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    b_gate: Tensor | None = None,
    b_up: Tensor | None = None,
    limit: float | None = None,
) -> dict[str, Tensor]:
    """Each input's gradient, by that input's name."""
    inner = swiglu_backward(dy, project(x, w_gate, b_gate), project(x, w_up, b_up), limit)
    d_gate, d_up = inner["gate"], inner["up"]
    gradients = {
        "x": d_gate @ widen(w_gate).T + d_up @ widen(w_up).T,
        "w_gate": widen(x).T @ d_gate,
        "w_up": widen(x).T @ d_up,
    }
    for name, bias, d_out in ("b_gate", b_gate, d_gate), ("b_up", b_up, d_up):
        if bias is not None:
            gradients[name] = d_out.sum(0).reshape(bias.shape)
    return gradients
