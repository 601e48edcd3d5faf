"""A whole SwiGLU FFN with INT8 weights and activations (GLM's shared expert), and its per-token quantiser."""

from typing import Any

import torch
from torch import Tensor

from swiglu_kit import arguments, backends, outputs
from swiglu_kit.primitive import primitive

MAX_DEPTH = 1 << 17  # the sum of this many products of ±127 and ±128 still fits INT32


def swiglu_ffn_w8a8(
    x: Tensor,
    w13: Tensor,
    w13_scale: Tensor,
    w2: Tensor,
    w2_scale: Tensor,
    *,
    limit: float | None = None,
    backend: str | None = None,
) -> Tensor:
    """swiglu(x @ w13) @ w2 in x's dtype, where each matmul's input is first quantised to INT8 per token.

    x is [..., H]. w13 is int8 [H, 2I], with the gate in its first I columns, and w2 is int8 [I, H]. Each weight has a
    float scale per column, as `quantize_int8(weight, 0)` gives them.
    """
    limit = arguments.check_options(backend, limit)
    arguments.check_dtype("x", x, arguments.FLOATS)
    rows = arguments.as_rows("x", x)
    _check_weights(rows.shape[1], w13, w2)
    arguments.check_dtype("w13_scale", w13_scale, arguments.FLOATS)
    arguments.check_dtype("w2_scale", w2_scale, arguments.FLOATS)
    arguments.check_same_device(x=x, w13=w13, w13_scale=w13_scale, w2=w2, w2_scale=w2_scale)
    first = arguments.flat_bias("w13_scale", w13_scale, w13.shape[1])
    second = arguments.flat_bias("w2_scale", w2_scale, w2.shape[1])
    y = _forward(rows, w13, first, w2, second, limit, backend)
    return y if x.dim() == 2 else y.view(x.shape)


def _check_weights(h: int, w13: Tensor, w2: Tensor) -> None:
    arguments.check_dtype("w13", w13, (torch.int8,))
    arguments.check_dtype("w2", w2, (torch.int8,))
    arguments.check_weight("w13", w13, "x", h)
    arguments.check_merged("w13", w13)
    i = w13.shape[1] // 2
    if w2.shape != (i, h):
        raise ValueError(
            f"w2 is {list(w2.shape)} but w13 is {list(w13.shape)}; it must be [{i}, {h}]"
            + (" (for an nn.Linear, pass weight.T)" if w2.shape == (h, i) else "")
        )
    for name, depth in ("w13", h), ("w2", i):
        if not 0 < depth <= MAX_DEPTH:
            raise ValueError(f"{name} has {depth} rows; it must have 1 to {MAX_DEPTH}, so that its sums fit INT32")


def _allocate(x: Tensor, *_: Any) -> Tensor:
    return outputs.empty(x, x.shape)


def _compute(
    x: Tensor, w13: Tensor, w13_scale: Tensor, w2: Tensor, w2_scale: Tensor, limit: float | None, backend: str | None
) -> Tensor:
    kernels, y = backends.load(__name__, backend, x.device), _allocate(x)
    if x.shape[0]:
        kernels.forward(x, w13, w13_scale, w2, w2_scale, y, limit)
    return y


def quantize_int8(t: Tensor, dim: int, *, backend: str | None = None) -> tuple[Tensor, Tensor]:
    """int8 q = round(t / scale) in t's shape, and float32 scale = amax over `dim` / 127, with `dim` removed.

    Ties round to even. Zeros give q = 0 and scale = 0, and a NaN or an infinity gives a scale that is not finite.
    In q's memory `dim` is innermost, which is the order that INT8 matmuls read fastest.
    """
    arguments.check_options(backend, None)
    arguments.check_dtype("t", t, arguments.FLOATS)
    dim = arguments.checked_dim("t", t, dim)
    moved = t.detach().movedim(dim, -1)
    q, scale = _quantize(arguments.as_rows("t", moved), backend)
    return q.view(moved.shape).movedim(-1, dim), scale.view(moved.shape[:-1])


def _allocate_quantized(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return outputs.empty(x, x.shape, torch.int8), outputs.empty(x, x.shape[:1], torch.float32)


def _compute_quantized(x: Tensor, backend: str | None) -> tuple[Tensor, Tensor]:
    kernels, (q, scale) = backends.load(__name__, backend, x.device), _allocate_quantized(x)
    if x.shape[0]:
        kernels.quantize(x, q, scale)
    return q, scale


_forward = primitive("swiglu_ffn_w8a8", _compute, _allocate)
_quantize = primitive("quantize_int8", _compute_quantized, _allocate_quantized)
