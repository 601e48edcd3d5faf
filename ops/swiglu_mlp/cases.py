"""Shapes, inputs, tolerances and peers of `swiglu_mlp`."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from swiglu_kit import peers
from swiglu_kit.cases import Baseline, Cases, Random, Variant, Work
from swiglu_kit.golden import swiglu_mlp as golden
from swiglu_kit.ops.fused_swiglu import tiles as fused_tiles
from swiglu_kit.ops.fused_swiglu.cases import FUSED_SWIGLU
from swiglu_kit.tiles import Shape
from swiglu_kit.tolerances import Comparison, Verdict, difference, l2_within, largest

from . import swiglu_mlp, tiles


def _inputs(shape: Shape, random: Random) -> dict[str, Tensor]:
    """As in real models, the weights are `linear.weight.T` and there are no biases. Only odd widths get biases."""
    m, h, i = shape["m"], shape["h"], shape["i"]
    inputs = {
        "x": random.normal(m, h),
        "w_gate": random.normal(i, h, std=2 * h**-0.5).T,
        "w_up": random.normal(i, h, std=h**-0.5).T,
        "w_down": random.normal(h, i, std=i**-0.5).T,
    }
    if h % 16 or i % 16:
        inputs["b_gate"], inputs["b_up"] = random.normal(i, std=0.5), random.normal(i, std=0.25)
        inputs["b_down"] = random.normal(h, std=0.5)
    return inputs


def _tolerance(c: Comparison) -> Verdict:
    """Relative L2 within the dtype's epsilon (2^-7 for BF16), and no element off by more than 0.1."""
    worst = Verdict(c.name, "largest difference", largest(difference(c.got, c.want)), 0.1)
    return l2_within(max(torch.finfo(c.got.dtype).eps, 1e-5))(c) if worst.passed else worst


def _work(shape: Shape, pass_: str, itemsize: int) -> Work:
    m, h, i = shape["m"], shape["h"], shape["i"]
    if pass_ == "forward":
        return Work(6 * m * h * i, (2 * m * h + 3 * h * i) * itemsize)
    return Work(12 * m * h * i, (3 * m * h + 6 * h * i + 2 * m * i) * itemsize)


def _eager(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_gate: Tensor | None = None,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    limit: float | None = None,
    activation: peers.Activation | None = None,
) -> Tensor:
    assert FUSED_SWIGLU.eager is not None
    hidden = FUSED_SWIGLU.eager(x, w_gate, w_up, b_gate, b_up, limit, activation)
    return hidden @ w_down if b_down is None else torch.addmm(b_down, hidden, w_down)


def _liger_mlp(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, **biases: Tensor) -> Tensor:
    from liger_kernel.ops.mlp import LigerMLPFunction

    if biases or w_gate.stride(0) != 1 or w_gate.shape[0] % 8 or w_gate.shape[1] % 8:
        raise NotImplementedError("it takes only aligned `linear.weight.T`, and no biases")
    return LigerMLPFunction.apply(x.unsqueeze(0), w_gate.T, w_up.T, w_down.T).squeeze(0)


def _peers(device: torch.device) -> dict[str, Callable[..., Tensor]]:
    activations = peers.activations(device)
    found = {name: functools.partial(_eager, activation=function) for name, function in activations.items()}
    return {**found, "Liger MLP": _liger_mlp} if "Liger" in found else {**found}


def _batch(m: int) -> Shape:
    return {"m": m, "h": 2048, "i": 11008}


SWIGLU_MLP = Cases(
    name="swiglu_mlp",
    function=swiglu_mlp,
    golden=golden.swiglu_mlp,
    golden_backward=golden.swiglu_mlp_backward,
    inputs=_inputs,
    outputs={"y": _tolerance},
    by_row=("x",),
    work=_work,
    reference=_batch(16),
    quick={"m": 16, "h": 128, "i": 256},
    ragged=[{"m": 1, "h": 64, "i": 128}, {"m": 15, "h": 67, "i": 131}, {"m": 129, "h": 96, "i": 200}],
    bench={"ascend": [_batch(1), _batch(16)], "triton": [_batch(1), _batch(16), _batch(4096), _batch(8192)]},
    from_model=lambda model: {"h": model.hidden, "i": model.intermediate},
    variants=[
        Variant("variant B", {"variant": "B"}, backends=("ascend",)),
        Variant("recompute", {"recompute": True}, passes=("backward",), backends=("triton", "torch")),
    ],
    eager=_eager,
    peers=_peers,
    tables=(*tiles.TABLES, *fused_tiles.TABLES),
    published=tiles.PUBLISHED | fused_tiles.PUBLISHED,
    baselines=[Baseline("forward", _batch(1), 228.7), Baseline("forward", _batch(16), 229.8)],
)

CASES = (SWIGLU_MLP,)
