"""AT-07, elementwise: `silu` and `swiglu`."""

from typing import Any

import torch
from torch import Tensor

from swiglu_kit import backends, outputs
from swiglu_kit.arguments import as_rows, check_floats, check_options, check_same_shape
from swiglu_kit.primitive import primitive


def silu(x: Tensor, *, variant: str = "A", limit: float | None = None, backend: str | None = None) -> Tensor:
    """x * sigmoid(x), computed in FP32 and cast once. With `limit`, x is first clamped to at most that."""
    check_floats(x=x)
    return _forward(x, None, variant, check_options(backend, limit, variant), backend)


def swiglu(
    gate: Tensor, up: Tensor, *, variant: str = "A", limit: float | None = None, backend: str | None = None
) -> Tensor:
    """silu(gate) * up, computed in FP32 and cast once.

    Variant "A" expands the exponential and "B" uses the sigmoid primitive. With `limit`, gate is first clamped to at
    most that, and up to [-limit, limit].
    """
    check_floats(gate=gate, up=up)
    check_same_shape("gate", gate, "up", up)
    return _forward(gate, up, variant, check_options(backend, limit, variant), backend)


def _rows(tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or tensor.dim() == 2 else as_rows("gate", torch.atleast_1d(tensor))


def _allocate(gate: Tensor, *_: Any) -> Tensor:
    return outputs.empty(gate, gate.shape)


def _compute(gate: Tensor, up: Tensor | None, variant: str, limit: float | None, backend: str | None) -> Tensor:
    kernels, y = backends.load(__name__, backend, gate.device), _allocate(gate)
    if y.numel():
        kernels.forward(_rows(gate), _rows(up), _rows(y), variant, limit)
    return y


def _allocate_gradients(dy: Tensor, gate: Tensor, up: Tensor | None, wanted: list[bool], *_: Any) -> list[Tensor]:
    return [outputs.empty(gate, gate.shape) for want in wanted if want]


def _compute_gradients(
    dy: Tensor, gate: Tensor, up: Tensor | None, wanted: list[bool], limit: float | None, backend: str | None
) -> list[Tensor]:
    gradients = _allocate_gradients(dy, gate, up, wanted)
    if gate.numel():
        d_gate, d_up = map(_rows, outputs.spread(gradients, wanted))
        backends.load(__name__, backend, gate.device).backward(_rows(dy), _rows(gate), _rows(up), d_gate, d_up, limit)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    gate, up, _, ctx.limit, ctx.backend = inputs
    ctx.save_for_backward(gate, up)


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    wanted = list(ctx.needs_input_grad[:2])
    gradients = _backward(dy, *ctx.saved_tensors, wanted, ctx.limit, ctx.backend)
    return *outputs.spread(gradients, wanted), None, None, None


_forward = primitive("swiglu", _compute, _allocate, _save, _differentiate)
_backward = primitive("swiglu_backward", _compute_gradients, _allocate_gradients)
