"""The layout of MXFP8 scales, and the quantiser that produces it."""

import torch
from torch import Tensor

from swiglu_kit import arguments
from swiglu_kit.errors import BackendUnavailableError
from swiglu_kit.golden import quantize as golden

PAIR = 2 * golden.BLOCK  # scales are stored in pairs, so K is a multiple of this
_CHUNK = 1 << 26  # elements widened to FP32 at a time: all of a layer's experts would not fit


def scale_shape(values: Tensor, dim: int) -> tuple[int, ...]:
    return *values.shape[:dim], values.shape[dim] // PAIR, *values.shape[dim + 1 :], 2


def check_scale(name: str, values: Tensor, scale: Tensor, dim: int) -> None:
    arguments.check_dtype(f"{name}_scale", scale, (torch.uint8, torch.float8_e8m0fnu))
    if scale.shape != scale_shape(values, dim):
        raise ValueError(
            f"{name}_scale is {list(scale.shape)} but {name} is {list(values.shape)}; "
            f"it must be {list(scale_shape(values, dim))}"
        )


def quantize_mxfp8(t: Tensor, dim: int, *, backend: str | None = None) -> tuple[Tensor, Tensor]:
    """float8_e4m3fn values in t's shape and memory order, and a float8_e8m0fnu scale for each 32 along `dim`.

    [M, K] with dim=1 gives scales [M, K/64, 2], and [E, K, N] with dim=1 gives [E, K/64, N, 2]. A block's scale is
    2^(floor(log2(amax)) - 8), and its values round to nearest and saturate at 448. It is plain torch on every device.
    """
    arguments.check_options(backend, None)
    if backend not in (None, "torch"):
        raise BackendUnavailableError(f"backend {backend!r} cannot run: quantize_mxfp8 has only the torch backend")
    arguments.check_dtype("t", t, arguments.FLOATS)
    dim = arguments.checked_dim("t", t, dim)
    if t.shape[dim] % PAIR:
        raise ValueError(f"t is {list(t.shape)}; for MXFP8 its size along dim {dim} must be a multiple of {PAIR}")
    values = torch.empty_like(t, dtype=torch.uint8)  # not every device can copy FP8
    scales = t.new_empty(scale_shape(t, dim), dtype=torch.uint8)
    source, value_rows, scale_rows = t.detach().movedim(dim, -1), values.movedim(dim, -1), scales.movedim(dim, -2)
    for part in _parts(source):
        codes, scale_bytes = golden.quantize_mxfp8(source[part])
        value_rows[part] = codes.view(torch.uint8)
        scale_rows[part] = scale_bytes.unflatten(-1, (-1, 2))
    return values.view(torch.float8_e4m3fn), scales.view(torch.float8_e8m0fnu)


def _parts(rows: Tensor) -> list[slice]:
    if rows.dim() == 1 or rows.numel() <= _CHUNK:
        return [slice(None)]
    step = max(1, _CHUNK // rows[0].numel())
    return [slice(start, start + step) for start in range(0, len(rows), step)]
