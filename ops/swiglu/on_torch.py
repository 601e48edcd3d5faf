"""The torch backend: the FP32 reference, cast once."""

from torch import Tensor

from swiglu_kit.golden import swiglu as golden


def forward(gate: Tensor, up: Tensor | None, y: Tensor, variant: str, limit: float | None) -> None:
    y.copy_(golden.silu(gate, limit) if up is None else golden.swiglu(gate, up, limit))


def backward(
    dy: Tensor, gate: Tensor, up: Tensor | None, d_gate: Tensor | None, d_up: Tensor | None, limit: float | None
) -> None:
    gradients = golden.silu_backward(dy, gate, limit) if up is None else golden.swiglu_backward(dy, gate, up, limit)
    for target, gradient in zip((d_gate, d_up), gradients.values(), strict=False):
        if target is not None:
            target.copy_(gradient)
