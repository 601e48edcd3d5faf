"""AT-07, SwiGLU, in PyPTO. Every tensor here is FP32: the caller casts once, at the end.

Where `up` may be None, that means plain SiLU.
"""

import pypto
from pypto import Tensor


def silu(gate: Tensor, variant: str) -> Tensor:
    """gate * sigmoid(gate). Variant B needs a tile with no tail."""
    if variant == "B":
        return gate * pypto.sigmoid(gate)
    # exp(-g), not exp(g): the latter overflows to inf/inf above 88.7
    return gate / (pypto.exp(gate * -1.0) + 1.0)


def clamp_gate(gate: Tensor, limit: float | None) -> Tensor:
    return gate if limit is None else pypto.minimum(gate, limit)


def clamp_up(up: Tensor, limit: float | None) -> Tensor:
    return up if limit is None else pypto.maximum(pypto.minimum(up, limit), -limit)


def swiglu(gate: Tensor, up: Tensor | None, variant: str, limit: float | None) -> Tensor:
    """silu(gate) * up."""
    value = silu(clamp_gate(gate, limit), variant)
    return value if up is None else value * clamp_up(up, limit)


def silu_and_slope(gate: Tensor) -> tuple[Tensor, Tensor]:
    """silu(g), and its derivative σ(g) * (1 + g * (1 - σ(g))) = (g - silu(g) + 1) / (1 + exp(-g))."""
    denominator = pypto.exp(gate * -1.0) + 1.0
    value = gate / denominator
    return value, (gate - value + 1.0) / denominator


def swiglu_backward(dy: Tensor, gate: Tensor, up: Tensor | None, limit: float | None) -> tuple[Tensor, Tensor | None]:
    """The gradients of gate and of up, zero where the clamp acted."""
    value, slope = silu_and_slope(clamp_gate(gate, limit))
    d_gate = dy * slope if up is None else dy * slope * clamp_up(up, limit)
    if limit is not None:
        d_gate = pypto.where(pypto.gt(gate, limit), 0.0, d_gate)
    if up is None:
        return d_gate, None
    return d_gate, dy * value if limit is None else pypto.where(pypto.gt(pypto.abs(up), limit), 0.0, dy * value)


def for_backward(gate: Tensor, up: Tensor, limit: float | None) -> tuple[Tensor, Tensor]:
    """Gate and up to be saved in 16 bits. Values past the limit are doubled, so that none rounds back onto it."""
    # `* 1.0`: PyPTO would take the two casts that follow for one kind of task, and part them from the activation's.
    if limit is None:
        return gate, up * 1.0
    gate_past, up_past = pypto.gt(gate, limit), pypto.gt(pypto.abs(up), limit)
    return pypto.where(gate_past, gate * 2.0, gate), pypto.where(up_past, up * 2.0, up) * 1.0
