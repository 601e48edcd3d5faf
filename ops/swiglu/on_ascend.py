"""Launches the PyPTO kernels."""

from torch import Tensor

from swiglu_kit.backends.ascend import Kernel

from . import tiles

_FORWARD = {
    "A": Kernel(__package__, "forward", outputs=("y",), by_row=("gate", "up", "y")),
    "B": Kernel(__package__, "forward_b", outputs=("y",), by_row=("gate", "up", "y"), whole_tiles=True),
}
_BACKWARD = Kernel(__package__, "backward", outputs=("d_gate", "d_up"), by_row=("dy", "gate", "up", "d_gate", "d_up"))


def forward(gate: Tensor, up: Tensor | None, y: Tensor, variant: str, limit: float | None) -> None:
    m, n = gate.shape
    chosen = tiles.ASCEND_FORWARD.choose(gate.itemsize, m=m, n=n)
    _FORWARD[variant](gate=gate, up=up, y=y, tiles=chosen, gated=up is not None, limit=limit)


def backward(
    dy: Tensor, gate: Tensor, up: Tensor | None, d_gate: Tensor | None, d_up: Tensor | None, limit: float | None
) -> None:
    m, n = gate.shape
    _BACKWARD(
        dy=dy,
        gate=gate,
        up=up,
        d_gate=d_gate,
        d_up=d_up,
        tiles=tiles.ASCEND_BACKWARD.choose(gate.itemsize, m=m, n=n),
        gated=up is not None,
        wanted=(d_gate is not None, d_up is not None),
        limit=limit,
    )
