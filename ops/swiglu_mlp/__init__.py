"""The whole three-projection MLP, with its backward."""

from typing import Any

from torch import Tensor

from swiglu_kit import arguments, backends, outputs
from swiglu_kit.ops import fused_swiglu as fused
from swiglu_kit.ops.fused_swiglu import Gradients, Operands, Saved
from swiglu_kit.primitive import primitive

__all__ = ["Gradients", "Operands", "Saved", "swiglu_mlp"]


def swiglu_mlp(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_gate: Tensor | None = None,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    *,
    recompute: bool = False,
    variant: str = "A",
    limit: float | None = None,
    backend: str | None = None,
) -> Tensor:
    """fused_swiglu(x, w_gate, w_up, b_gate, b_up) @ w_down + b_down.

    x is [..., H], w_gate and w_up [H, I], and w_down [I, N]. When a gradient is wanted, gate and up are saved for it,
    unless `recompute` is set; their product never is. On Ascend, variant "A" takes the batch size at run time, and
    "B" is compiled for each. `limit` is as in `swiglu`.
    """
    limit = arguments.check_options(backend, limit, variant)
    x, w_gate, w_up, w_down, b_gate, b_up, b_down = arguments.autocast(x, w_gate, w_up, w_down, b_gate, b_up, b_down)
    operands = fused.checked_operands(x, w_gate, w_up, b_gate, b_up)
    arguments.check_floats(x=x, w_down=w_down, **arguments.given(b_down=b_down))
    arguments.check_weight("w_down", w_down, "w_gate", w_gate.shape[1])
    if w_gate.shape[1] == 0:
        raise ValueError(f"w_gate is {list(w_gate.shape)}; it must have at least one column")
    b_down = arguments.flat_bias("b_down", b_down, w_down.shape[1])
    save = not recompute and fused.needs_gradient(*operands, w_down)
    y = _forward(*operands, w_down, b_down, save, variant, limit, backend)[0]
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[1])


def _allocate(
    x: Tensor, w_gate: Any, w_up: Any, b_gate: Any, b_up: Any, w_down: Tensor, b_down: Any, save: bool, *_: Any
) -> list[Tensor]:
    """y, then gate and up if they are saved."""
    i, n = w_down.shape
    return [outputs.empty(x, (x.shape[0], n)), *(fused.allocate_saved(x, i) if save else ())]


def _compute(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    b_gate: Tensor | None,
    b_up: Tensor | None,
    w_down: Tensor,
    b_down: Tensor | None,
    save: bool,
    variant: str,
    limit: float | None,
    backend: str | None,
) -> list[Tensor]:
    kernels, operands = backends.load(__name__, backend, x.device), Operands(x, w_gate, w_up, b_gate, b_up)
    y, *saved = results = _allocate(*operands, w_down, b_down, save)
    if y.numel():
        kernels.forward(operands, w_down, b_down, y, fused.saved_in(w_down.shape[0], *saved), variant, limit)
    fused.clear_padding(w_down.shape[0] if y.numel() else 0, saved)
    return results


def _compute_gradients(
    dy: Tensor,
    wanted: list[bool],
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    b_gate: Tensor | None,
    b_up: Tensor | None,
    w_down: Tensor,
    b_down: Tensor | None,
    gate: Tensor | None,
    up: Tensor | None,
    limit: float | None,
    backend: str | None,
) -> list[Tensor]:
    operands = Operands(x, w_gate, w_up, b_gate, b_up)
    gradients = fused.allocate_gradients(dy, wanted, *operands, w_down, b_down)
    if not dy.numel():
        return [gradient.zero_() for gradient in gradients]
    *inner, dw_down, db_down = outputs.spread(gradients, wanted)
    backends.load(__name__, backend, x.device).backward(
        dy, operands, w_down, fused.saved_in(w_down.shape[0], gate, up), Gradients(*inner), dw_down, db_down, limit
    )
    return gradients


_backward = primitive("swiglu_mlp_backward", _compute_gradients, fused.allocate_gradients)
_forward = primitive("swiglu_mlp", _compute, _allocate, fused.save_operands, fused.differentiate_with(_backward))
