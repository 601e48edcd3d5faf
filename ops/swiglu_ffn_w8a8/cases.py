"""Shapes, inputs, tolerances and peers of `swiglu_ffn_w8a8`."""

import torch
from torch import Tensor

from swiglu_kit import peers
from swiglu_kit.cases import Baseline, Cases, Random, Work
from swiglu_kit.golden import swiglu_ffn_w8a8 as golden
from swiglu_kit.golden.quantize import quantize_int8
from swiglu_kit.tiles import Shape
from swiglu_kit.tolerances import l2_within

from . import swiglu_ffn_w8a8, tiles

_INT_MM_ROWS = 32  # on a GPU, `torch._int_mm` refuses 16 rows or fewer


def _inputs(shape: Shape, random: Random) -> dict[str, Tensor]:
    """Gates are about N(0, 2²) and ups N(0, 1). The weights are K-major, as an nn.Linear's are."""
    m, h, i = shape["m"], shape["h"], shape["i"]
    w13, w13_scale = quantize_int8(torch.cat([random.normal(i, h, std=std * h**-0.5) for std in (2, 1)]))
    w2, w2_scale = quantize_int8(random.normal(h, i, std=i**-0.5))
    return {"x": random.normal(m, h), "w13": w13.T, "w13_scale": w13_scale, "w2": w2.T, "w2_scale": w2_scale}


def _work(shape: Shape, pass_: str, itemsize: int) -> Work:
    m, h, i = shape["m"], shape["h"], shape["i"]
    return Work(6 * m * h * i, 3 * h * i + 4 * (2 * i + h) + 2 * m * h * itemsize, rate=2)


def _linear(x: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
    q, scale = peers.eager_quantize(x)
    padded = q if len(q) >= _INT_MM_ROWS else torch.nn.functional.pad(q, (0, 0, 0, _INT_MM_ROWS - len(q)))
    return torch._int_mm(padded, weight)[: len(q)] * scale[:, None] * weight_scale


def _eager(
    x: Tensor, w13: Tensor, w13_scale: Tensor, w2: Tensor, w2_scale: Tensor, limit: float | None = None
) -> Tensor:
    gate, up = _linear(x, w13, w13_scale).chunk(2, -1)
    return _linear(peers.eager_swiglu(gate, up, limit), w2, w2_scale).to(x.dtype)


def _glm(m: int, i: int) -> Shape:
    """GLM-4.5's shared expert: whole at i=1536, and one of eight tensor-parallel shards at 192."""
    return {"m": m, "h": 5120, "i": i}


SWIGLU_FFN_W8A8 = Cases(
    name="swiglu_ffn_w8a8",
    function=swiglu_ffn_w8a8,
    golden=golden.swiglu_ffn_w8a8,
    inputs=_inputs,
    outputs={"y": l2_within(1e-2)},
    by_row=("x",),
    work=_work,
    reference=_glm(32, 1536),
    quick=_glm(2, 192),
    ragged=[{"m": 1, "h": 128, "i": 64}, {"m": 67, "h": 131, "i": 97}],
    bench={"ascend": [_glm(2, 192), _glm(32, 1536)], "triton": [_glm(32, 1536), _glm(4096, 1536)]},
    from_model=lambda model: {"h": model.hidden, "i": model.shared_expert},
    size_step=8,  # for torch._int_mm
    eager=_eager,
    tables=tiles.TABLES,
    published=tiles.PUBLISHED,
    baselines=[Baseline("forward", _glm(2, 192), 37.6), Baseline("forward", _glm(32, 1536), 74.4)],
)

CASES = (SWIGLU_FFN_W8A8,)
