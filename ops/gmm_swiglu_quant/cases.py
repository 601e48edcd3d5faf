"""Shapes, inputs, tolerances and peers of `gmm_swiglu_quant`."""

import itertools
import math

import torch
from torch import Tensor

from swiglu_kit import peers
from swiglu_kit.cases import Baseline, Cases, OtherChip, Random, Work
from swiglu_kit.golden import gmm_swiglu_quant as golden
from swiglu_kit.golden.quantize import BLOCK, decode_e4m3, dequantize_mxfp8
from swiglu_kit.tiles import Shape
from swiglu_kit.tolerances import Comparison, Verdict, difference, largest

from . import gmm_swiglu_quant, quantize_mxfp8, tiles

_SHARES = (7, 9, 5, 12, 8, 6, 11)  # of the rows, expert by expert: uneven, and [7, 9] at the reference shape
_SPREAD_RMS = 1.58  # of the factors in `_blocks`
_SCALE_RTOL = 1e-4


def _blocks(rows: int, k: int, random: Random) -> Tensor:
    """[rows, k] of variance 1, whose blocks differ in size by powers of two."""
    spread = random.normal(rows, -(-k // BLOCK), dtype=torch.float32).round().clamp(-2, 2).exp2()
    return random.normal(rows, k, std=1 / _SPREAD_RMS, dtype=torch.float32) * spread.repeat_interleave(BLOCK, 1)[:, :k]


def _inputs(shape: Shape, random: Random) -> dict[str, Tensor]:
    """Gates are about N(0, 2²) and ups N(0, 1). The weights are K-major, as a checkpoint's [E, N, K] are."""
    e, m, k, n = shape["e"], shape["m"], shape["k"], shape["n"]
    x, x_scale = quantize_mxfp8(_blocks(m, k, random), 1)
    std = torch.where(torch.arange(n, device=random.device) < n // 2, 2.0, 1.0) * k**-0.5
    weight = x.new_empty(e, n, k, dtype=torch.uint8).transpose(1, 2)
    weight_scale = x.new_empty(e, x_scale.shape[1], n, 2, dtype=torch.uint8)
    for i in range(e):
        weight[i], weight_scale[i] = (t.view(torch.uint8) for t in quantize_mxfp8(_blocks(n, k, random).T * std, 0))
    shares = [0, *itertools.accumulate(itertools.islice(itertools.cycle(_SHARES), e))]
    offsets = torch.tensor([m * share // shares[-1] for share in shares], device=random.device)
    return {
        "x": x,
        "weight": weight.view(x.dtype),
        "x_scale": x_scale.view(torch.uint8),
        "weight_scale": weight_scale,
        "group_list": offsets.diff(),
    }


def _unit_scales(arguments: dict[str, Tensor]) -> dict[str, Tensor]:
    """About the same numbers, held by the E4M3 values alone."""
    x, weight, x_scale, weight_scale = (arguments[name] for name in ("x", "weight", "x_scale", "weight_scale"))
    unscaled = dequantize_mxfp8(weight.mT, weight_scale.transpose(1, 2)).mT
    return arguments | {
        "x": dequantize_mxfp8(x, x_scale).to(x.dtype),
        "weight": torch.empty_like(weight).copy_(unscaled),
        "x_scale": torch.full_like(x_scale, 127),
        "weight_scale": torch.full_like(weight_scale, 127),
    }


def _exact_amax(c: Comparison) -> Tensor:
    return golden.gmm_swiglu(**c.arguments).abs().amax(-1)


def _q_tolerance(c: Comparison) -> Verdict:
    """Within 1 everywhere and equal in 99% of places. A row that is not finite says so by its scale alone."""
    gap = difference(c.got, c.want)[_exact_amax(c).bfloat16().isfinite()]
    if largest(gap) > 1:
        return Verdict(c.name, "largest difference", largest(gap), 1)
    return Verdict(c.name, "share off by 1", gap.count_nonzero().item() / max(gap.numel(), 1), 0.01)


def _scale_tolerance(c: Comparison) -> Verdict:
    """Within rtol of the golden. A maximum that lies within rtol of a BF16 rounding boundary may round either way."""
    amax = _exact_amax(c)
    roundings = [(amax * (1 + side * _SCALE_RTOL)).bfloat16().float() / 127 for side in (-1, 1)]
    errors = [(difference(c.got, want) / want).nan_to_num(0, math.inf) for want in (c.want, *roundings)]
    missed = c.got.isfinite() != c.want.isfinite()
    error = torch.stack(errors).amin(0).masked_fill(missed, math.inf)
    return Verdict(c.name, "relative error", largest(error), _SCALE_RTOL)


def _work(shape: Shape, pass_: str, itemsize: int) -> Work:
    e, m, k, n = shape["e"], shape["m"], shape["k"], shape["n"]
    values = m * k + min(e, m) * k * n
    # At the 16-bit rate: neither Hopper nor the 910B has a matrix unit that takes block scales.
    return Work(2 * m * k * n, values + values // BLOCK + m * n // 2 + 4 * m)


def _to_bf16(values: Tensor, scale: Tensor) -> Tensor:
    factor = (scale.view(torch.uint8).float() - 127).exp2().bfloat16()
    wide = values.bfloat16() if values.is_cuda else decode_e4m3(values).bfloat16()
    return (wide.unflatten(-1, (-1, 2, BLOCK)) * factor[..., None]).flatten(-3)


def _grouped_product(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    if x.is_cuda:  # an NPU host's torch may lack it
        return torch._grouped_mm(x, weight, offs=ends.int())
    return torch.cat([rows @ each for rows, each in zip(x.tensor_split(ends[:-1].tolist()), weight, strict=True)])


def _eager(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    group_list: Tensor,
    group_list_type: str = "counts",
    limit: float | None = None,
) -> tuple[Tensor, Tensor]:
    ends = group_list if group_list_type == "cumsum" else group_list.cumsum(0)
    decoded = _to_bf16(weight.transpose(1, 2), weight_scale.transpose(1, 2)).transpose(1, 2)
    gate, up = _grouped_product(_to_bf16(x, x_scale), decoded, ends).chunk(2, -1)
    return peers.eager_quantize(peers.eager_swiglu(gate, up, limit))


_REFERENCE = {"e": 2, "m": 16, "k": 512, "n": 7168}

GMM_SWIGLU_QUANT = Cases(
    name="gmm_swiglu_quant",
    function=gmm_swiglu_quant,
    golden=golden.gmm_swiglu_quant,
    inputs=_inputs,
    outputs={"q": _q_tolerance, "scale": _scale_tolerance},
    by_row=("x", "x_scale"),
    work=_work,
    reference=_REFERENCE,
    quick={"e": 2, "m": 16, "k": 128, "n": 512},
    ragged=[{"e": 3, "m": 1, "k": 64, "n": 256}, {"e": 3, "m": 67, "k": 192, "n": 262}],
    bench={
        "ascend": [_REFERENCE],
        "triton": [_REFERENCE, {"e": 32, "m": 256, "k": 7168, "n": 4096}, {"e": 8, "m": 8192, "k": 7168, "n": 4096}],
    },
    from_model=lambda model: {"e": model.experts, "k": model.hidden, "n": 2 * model.expert},
    other_chips=[
        OtherChip(
            "950",
            _unit_scales,
            "checked with unit scales only. PyPTO's interpreter ignores scaled_mm's scales and its cost model has no "
            "Ascend 950, so this kernel's scales and its time cannot be checked without the hardware.",
        )
    ],
    size_step=2 * BLOCK,
    eager=_eager,
    tables=tiles.TABLES,
    published=tiles.PUBLISHED,
    baselines=[Baseline("forward", _REFERENCE, 103.1)],  # a plain first decode: no published kernel runs on the 910B
)

CASES = (GMM_SWIGLU_QUANT,)
