"""Launches the PyPTO kernels."""

import functools

from torch import Tensor

from swiglu_kit import outputs
from swiglu_kit.backends.ascend import Kernel, as_stored
from swiglu_kit.ops.fused_swiglu import on_ascend as fused

from . import Gradients, Operands, Saved, tiles

_WRITTEN = ("y", "saved_gate", "saved_up")
_MULTIPLIED = ("x", "w_gate", "w_up", "w_down")
_DYNAMIC = Kernel(__package__, "forward", outputs=_WRITTEN, by_row=("x", *_WRITTEN), multiplied=_MULTIPLIED)
_STATIC = Kernel(__package__, "forward_static", outputs=_WRITTEN, by_row=("x", *_WRITTEN), multiplied=_MULTIPLIED)
_DOWN = Kernel(
    __package__, "backward_down", outputs=("d_hidden", "hidden"), by_row=("dy", "gate", "up", "d_hidden", "hidden")
)


def _shape(x: Tensor, w_down: Tensor) -> dict[str, int]:
    return {"m": x.shape[0], "h": x.shape[1], "i": w_down.shape[0]}


def forward(
    operands: Operands,
    w_down: Tensor,
    b_down: Tensor | None,
    y: Tensor,
    saved: Saved | None,
    variant: str,
    limit: float | None,
) -> None:
    x, w_gate, w_up, b_gate, b_up = operands
    weights, transposed = zip(*map(as_stored, (w_gate, w_up, w_down)), strict=True)
    biases = [None if bias is None else bias[None] for bias in (b_gate, b_up, b_down)]
    (_DYNAMIC if variant == "A" else _STATIC)(
        x=x,
        **dict(zip(("w_gate", "w_up", "w_down", "b_gate", "b_up", "b_down"), (*weights, *biases), strict=True)),
        **dict(zip(_WRITTEN, (y, *(saved or (None, None))), strict=True)),
        tiles=tiles.ASCEND_FORWARD.choose(x.itemsize, **_shape(x, w_down)),
        transposed=transposed,
        biased=tuple(bias is not None for bias in biases),
        save=saved is not None,
        limit=limit,
    )


def backward(
    dy: Tensor,
    operands: Operands,
    w_down: Tensor,
    saved: Saved | None,
    gradients: Gradients,
    dw_down: Tensor | None,
    db_down: Tensor | None,
    limit: float | None,
) -> None:
    room = functools.partial(outputs.empty, dy, (dy.shape[0], w_down.shape[0]))
    d_hidden = room() if any(gradient is not None for gradient in gradients) else None
    hidden = None if dw_down is None else room()
    gate, up = saved if saved is not None and hidden is not None else (None, None)
    if saved is None and hidden is not None:
        saved = room(), room()
        fused.forward(operands, hidden, saved, "A", limit)
    if d_hidden is not None or gate is not None:
        stored, transposed = as_stored(w_down)
        _DOWN(
            dy=dy,
            w_down=stored,
            gate=gate,
            up=up,
            d_hidden=d_hidden,
            hidden=None if gate is None else hidden,
            tiles=tiles.ASCEND_DOWN.choose(dy.itemsize, **_shape(operands.x, w_down)),
            transposed=transposed,
            wanted=(d_hidden is not None, gate is not None),
            limit=limit,
        )
    if hidden is not None:
        fused.weight_gradients(hidden, (dy, dw_down))
    if db_down is not None:  # a sum over rows is a product with ones
        fused.weight_gradients(dy.new_ones(dy.shape[0], 1), (dy, db_down[None]))
    if d_hidden is not None:
        fused.backward(d_hidden, operands, saved, gradients, limit)
