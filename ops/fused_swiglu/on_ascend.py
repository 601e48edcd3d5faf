"""Launches the PyPTO kernels."""

import torch
from torch import Tensor

from swiglu_kit import outputs
from swiglu_kit.backends.ascend import Kernel, as_stored

from . import Gradients, Operands, Saved, limit_of_saved, tiles

_WRITTEN = ("y", "saved_gate", "saved_up")
_BY_ROW, _MULTIPLIED = ("x", *_WRITTEN), ("x", "w_gate", "w_up")
_FORWARD = {
    "A": Kernel(__package__, "forward", outputs=_WRITTEN, by_row=_BY_ROW, multiplied=_MULTIPLIED),
    "B": Kernel(__package__, "forward_b", outputs=_WRITTEN, by_row=_BY_ROW, multiplied=_MULTIPLIED, whole_tiles=True),
}
_ACTIVATION = Kernel(
    __package__,
    "backward_activation",
    outputs=("d_gate", "d_up", "db_gate", "db_up"),
    by_row=("dy", "gate", "up", "d_gate", "d_up"),
)
_WEIGHTS = Kernel(__package__, "backward_weights", outputs=("dw_gate", "dw_up"), by_row=("x", "d_gate", "d_up"))
_INPUT = Kernel(__package__, "backward_input", outputs=("dx",), by_row=("d_gate", "d_up", "dx"))


def _shape(operands: Operands) -> dict[str, int]:
    return {"m": operands.x.shape[0], "k": operands.x.shape[1], "n": operands.w_gate.shape[1]}


def bias_rows(first: Tensor | None, second: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Two biases, or their gradients, as [1, N]. The kernels take both or neither, so a missing one is zeros."""
    present = first if first is not None else second
    if present is None:
        return None, None
    return (
        (torch.zeros_like(present) if first is None else first)[None],
        (torch.zeros_like(present) if second is None else second)[None],
    )


def forward(operands: Operands, y: Tensor, saved: Saved | None, variant: str, limit: float | None) -> None:
    b_gate, b_up = bias_rows(operands.b_gate, operands.b_up)
    saved_gate, saved_up = saved or (None, None)
    adapt = tiles.ForwardTiles.unbiased if b_gate is None else None
    chosen = tiles.ASCEND_FORWARD.choose(y.itemsize, adapt, **_shape(operands))
    _FORWARD[variant](
        x=operands.x,
        w_gate=operands.w_gate,
        w_up=operands.w_up,
        b_gate=b_gate,
        b_up=b_up,
        y=y,
        saved_gate=saved_gate,
        saved_up=saved_up,
        tiles=chosen,
        biased=b_gate is not None,
        save=saved is not None,
        limit=limit,
    )


def backward(dy: Tensor, operands: Operands, saved: Saved | None, gradients: Gradients, limit: float | None) -> None:
    shape, itemsize = _shape(operands), dy.itemsize
    d_gate, d_up = outputs.empty(dy, dy.shape), outputs.empty(dy, dy.shape)
    if saved is None:
        saved = outputs.empty(dy, dy.shape), outputs.empty(dy, dy.shape)
        forward(operands, outputs.empty(dy, dy.shape), saved, "A", limit)
    db_gate, db_up = bias_rows(gradients.b_gate, gradients.b_up)
    _ACTIVATION(
        dy=dy,
        gate=saved[0],
        up=saved[1],
        d_gate=d_gate,
        d_up=d_up,
        db_gate=db_gate,
        db_up=db_up,
        tiles=tiles.ASCEND_ACTIVATION.choose(itemsize, **shape),
        biased=db_gate is not None,
        limit=limit_of_saved(limit, dy.dtype),
    )
    weight_gradients(operands.x, (d_gate, gradients.w_gate), (d_up, gradients.w_up))
    if gradients.x is not None:
        chosen = tiles.ASCEND_INPUT.choose(itemsize, **shape)
        (w_gate, w_up), transposed = zip(as_stored(operands.w_gate), as_stored(operands.w_up), strict=True)
        _INPUT(d_gate=d_gate, d_up=d_up, w_gate=w_gate, w_up=w_up, dx=gradients.x, tiles=chosen, transposed=transposed)


def weight_gradients(x: Tensor, *pairs: tuple[Tensor, Tensor | None]) -> None:
    """dw = x.T @ d_out for each of one or two (d_out, dw) whose dw is not None, in dw's own layout."""
    wanted: list[tuple] = [(d_out, *as_stored(dw)) for d_out, dw in pairs if dw is not None]
    if wanted:
        (d_gate, d_up), (dw_gate, dw_up), transposed = zip(*[*wanted, (None, None, False)][:2], strict=True)
        chosen = tiles.ASCEND_WEIGHTS.choose(x.itemsize, m=x.shape[0], k=dw_gate.shape[0], n=dw_gate.shape[1])
        _WEIGHTS(
            x=x,
            d_gate=d_gate,
            d_up=d_up,
            dw_gate=dw_gate,
            dw_up=dw_up,
            tiles=chosen,
            both=dw_up is not None,
            transposed=transposed,
            one_tile=x.shape[0] <= chosen.tile_m,
        )
