"""Launches the PyPTO kernels."""

from torch import Tensor

from swiglu_kit.backends.ascend import Kernel, as_stored

from . import tiles

_FORWARD = Kernel(__package__, "forward", outputs=("y",), by_row=("x", "y"), multiplied=("x", "w13", "w2"))
_QUANTIZE = Kernel(__package__, "quantize_rows", outputs=("q", "scale"), by_row=("x", "q", "scale"))


def forward(
    x: Tensor, w13: Tensor, w13_scale: Tensor, w2: Tensor, w2_scale: Tensor, y: Tensor, limit: float | None
) -> None:
    (first, second), transposed = zip(as_stored(w13), as_stored(w2), strict=True)
    _FORWARD(
        x=x,
        w13=first,
        w13_scale=w13_scale[None],
        w2=second,
        w2_scale=w2_scale[None],
        y=y,
        tiles=tiles.ASCEND_FORWARD.choose(1, m=x.shape[0], h=x.shape[1], i=w2.shape[0]),
        transposed=transposed,
        limit=limit,
    )


def quantize(x: Tensor, q: Tensor, scale: Tensor) -> None:
    _QUANTIZE(x=x, q=q, scale=scale[:, None], tiles=tiles.ASCEND_QUANTIZE.choose(1, m=x.shape[0], k=x.shape[1]))
