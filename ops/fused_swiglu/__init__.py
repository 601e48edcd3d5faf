"""Two projections and SwiGLU in one kernel, with its backward."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from swiglu_kit import arguments, backends, outputs
from swiglu_kit.primitive import primitive


class Operands(NamedTuple):
    """x [M, K], weights [K, N] and biases [N], as backends receive them."""

    x: Tensor
    w_gate: Tensor
    w_up: Tensor
    b_gate: Tensor | None
    b_up: Tensor | None


class Gradients(NamedTuple):
    """Where a backend writes each operand's gradient, or None if nobody wants it."""

    x: Tensor | None
    w_gate: Tensor | None
    w_up: Tensor | None
    b_gate: Tensor | None
    b_up: Tensor | None


Saved = tuple[Tensor, Tensor]  # gate and up, [M, N] in the operands' dtype
PADDED_ON = ("cuda",)  # the devices that write and read them faster with their rows aligned


def fused_swiglu(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    b_gate: Tensor | None = None,
    b_up: Tensor | None = None,
    *,
    recompute: bool = False,
    variant: str = "A",
    limit: float | None = None,
    backend: str | None = None,
) -> Tensor:
    """silu(x @ w_gate + b_gate) * (x @ w_up + b_up), in FP32 from the accumulators to one final cast.

    x is [..., K], the weights [K, N] and the biases [N] or [1, N]. When a gradient is wanted, gate and up are saved
    for it, unless `recompute` is set. `variant` and `limit` are as in `swiglu`.
    """
    limit = arguments.check_options(backend, limit, variant)
    operands = checked_operands(*arguments.autocast(x, w_gate, w_up, b_gate, b_up))
    y = _forward(*operands, not recompute and needs_gradient(*operands), variant, limit, backend)[0]
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[1])


def checked_operands(x: Tensor, w_gate: Tensor, w_up: Tensor, b_gate: Tensor | None, b_up: Tensor | None) -> Operands:
    arguments.check_floats(x=x, w_gate=w_gate, w_up=w_up, **arguments.given(b_gate=b_gate, b_up=b_up))
    rows = arguments.as_rows("x", x)
    arguments.check_weight("w_gate", w_gate, "x", rows.shape[1])
    arguments.check_same_shape("w_gate", w_gate, "w_up", w_up)
    if w_gate.shape[0] == 0:
        raise ValueError(f"x is {list(x.shape)}; it must have at least one column")
    n = w_gate.shape[1]
    return Operands(rows, w_gate, w_up, arguments.flat_bias("b_gate", b_gate, n), arguments.flat_bias("b_up", b_up, n))


def needs_gradient(*operands: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in operands)


def limit_of_saved(limit: float | None, dtype: torch.dtype) -> float | None:
    """The limit as it applies to saved gate and up: rounded as they were, so that none of them rounds past it."""
    return None if limit is None else torch.tensor(limit, dtype=dtype, device="cpu").item()


def allocate_saved(x: Tensor, n: int) -> list[Tensor]:
    """Room for gate and up. It is saved whole: a hook that copies a view would change strides that were compiled in."""
    if n % 8 and x.device.type in PADDED_ON:
        n += -n % (64 if n > 512 else 8)  # to a cache line where that wastes little, else to one load
    return [outputs.empty(x, (x.shape[0], n)) for _ in range(2)]


def saved_in(n: int, gate: Any = None, up: Any = None) -> Saved | None:
    """Gate and up without their padding, if they are saved."""
    if gate is None:
        return None
    return (gate, up) if gate.shape[1] == n else (gate[:, :n], up[:, :n])


def clear_padding(n: int, saved: list[Tensor]) -> None:
    """After the kernels, which may write there. Hooks see all that is saved, and may scale it by its largest value."""
    for room in saved:
        if room.shape[1] > n:
            room[:, n:].zero_()


def _allocate(x: Tensor, w_gate: Tensor, w_up: Tensor, b_gate: Any, b_up: Any, save: bool, *_: Any) -> list[Tensor]:
    """y, then gate and up if they are saved."""
    n = w_gate.shape[1]
    return [outputs.empty(x, (x.shape[0], n)), *(allocate_saved(x, n) if save else ())]


def _compute(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    b_gate: Tensor | None,
    b_up: Tensor | None,
    save: bool,
    variant: str,
    limit: float | None,
    backend: str | None,
) -> list[Tensor]:
    kernels, operands = backends.load(__name__, backend, x.device), Operands(x, w_gate, w_up, b_gate, b_up)
    y, *saved = results = _allocate(*operands, save)
    if y.numel():
        kernels.forward(operands, y, saved_in(y.shape[1], *saved), variant, limit)
        clear_padding(y.shape[1], saved)
    return results


def allocate_gradients(dy: Tensor, wanted: list[bool], *operands: Any) -> list[Tensor]:
    return [outputs.gradient_for(operand) for operand, want in zip(operands, wanted, strict=False) if want]


def _compute_gradients(
    dy: Tensor,
    wanted: list[bool],
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    b_gate: Tensor | None,
    b_up: Tensor | None,
    gate: Tensor | None,
    up: Tensor | None,
    limit: float | None,
    backend: str | None,
) -> list[Tensor]:
    operands = Operands(x, w_gate, w_up, b_gate, b_up)
    gradients = allocate_gradients(dy, wanted, *operands)
    if not dy.numel():
        return [gradient.zero_() for gradient in gradients]
    targets = Gradients(*outputs.spread(gradients, wanted))
    backends.load(__name__, backend, x.device).backward(dy, operands, saved_in(dy.shape[1], gate, up), targets, limit)
    return gradients


def save_operands(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    *operands, save, _, ctx.limit, ctx.backend = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    # x too, even if no dw needs it: with no tie to its graph, a second derivative would be a silent zero.
    ctx.save_for_backward(*operands, *(output[1:] if save else (None, None)))


def differentiate_with(backward: Callable[..., list[Tensor]]) -> Callable[..., tuple[Tensor | None, ...]]:
    """Autograd's `backward`, for an operator whose operands are followed by save, variant, limit and backend."""

    def differentiate(ctx: Any, d_results: list[Tensor | None]) -> tuple[Tensor | None, ...]:
        if (dy := d_results[0]) is None:
            return (None,) * len(ctx.needs_input_grad)
        wanted = list(ctx.needs_input_grad[:-4])
        gradients = backward(dy, wanted, *ctx.saved_tensors, ctx.limit, ctx.backend)
        return *outputs.spread(gradients, wanted), None, None, None, None

    return differentiate


_backward = primitive("fused_swiglu_backward", _compute_gradients, allocate_gradients)
_forward = primitive("fused_swiglu", _compute, _allocate, save_operands, differentiate_with(_backward))
