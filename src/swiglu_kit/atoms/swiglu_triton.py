"""AT-07, SwiGLU, in Triton. Every value here is FP32: the caller casts once, at the end.

`limit` is a number or None. Where `up` may be None, that means plain SiLU.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor


@triton.jit
def sigmoid(gate: tensor, variant: constexpr) -> tensor:
    if variant == "B":
        return tl.sigmoid(gate)
    else:
        # exp(-g), not exp(g): the latter overflows to inf/inf above 88.7. A squared rsqrt is two instructions where a
        # division is eight, and tanh.approx, which is one, has no correct digit left at g = -16.
        root = tl.rsqrt(1.0 + tl.exp2(gate * -1.4426950408889634))
        return root * root


@triton.jit
def clamp_gate(gate: tensor, limit: tensor) -> tensor:
    if limit is not None:
        gate = tl.minimum(gate, limit, propagate_nan=tl.PropagateNan.ALL)
    return gate


@triton.jit
def clamp_up(up: tensor, limit: tensor) -> tensor:
    if limit is not None:
        up = tl.maximum(clamp_gate(up, limit), -limit, propagate_nan=tl.PropagateNan.ALL)
    return up


@triton.jit
def swiglu(gate: tensor, up: tensor, variant: constexpr, limit: tensor) -> tensor:
    """silu(gate) * up."""
    gate = clamp_gate(gate, limit)
    y = gate * sigmoid(gate, variant)
    if up is not None:
        y *= clamp_up(up, limit)
    return y


@triton.jit
def swiglu_backward(dy: tensor, gate: tensor, up: tensor, limit: tensor) -> tuple[tensor, tensor]:
    """The gradients of gate and of up, zero where the clamp acted."""
    clamped = clamp_gate(gate, limit)
    sigma = sigmoid(clamped, "A")
    d_gate = dy * (sigma * (1.0 + clamped * (1.0 - sigma)))
    d_up = dy * (clamped * sigma)
    if up is not None:
        d_gate *= clamp_up(up, limit)
        if limit is not None:
            d_up = tl.where(tl.abs(up) > limit, 0.0, d_up)
    if limit is not None:
        d_gate = tl.where(gate > limit, 0.0, d_gate)
    return d_gate, d_up


@triton.jit
def for_backward(gate: tensor, up: tensor, limit: tensor) -> tuple[tensor, tensor]:
    """Gate and up to be saved in 16 bits. Values past the limit are doubled, so that none rounds back onto it."""
    if limit is not None:
        gate = tl.where(gate > limit, gate * 2.0, gate)
        up = tl.where(tl.abs(up) > limit, up * 2.0, up)
    return gate, up
