"""Shapes, inputs, tolerances and peers of `fused_swiglu`."""

import functools

import torch
from torch import Tensor

from swiglu_kit import peers
from swiglu_kit.cases import Baseline, Cases, Random, Variant, Work
from swiglu_kit.golden import fused_swiglu as golden
from swiglu_kit.tiles import Shape
from swiglu_kit.tolerances import close

from . import fused_swiglu, tiles


def _inputs(shape: Shape, random: Random) -> dict[str, Tensor]:
    """Gates are about N(0, 2²) and ups N(0, 1), whatever the shape."""
    m, k, n = shape["m"], shape["k"], shape["n"]
    return {
        "x": random.normal(m, k),
        "w_gate": random.normal(k, n, std=2 * k**-0.5),
        "w_up": random.normal(k, n, std=k**-0.5),
        "b_gate": random.normal(n, std=0.5),
        "b_up": random.normal(n, std=0.25),
    }


def _work(shape: Shape, pass_: str, itemsize: int) -> Work:
    m, k, n = shape["m"], shape["k"], shape["n"]
    if pass_ == "forward":
        return Work(4 * m * k * n, (m * k + 2 * k * n + m * n) * itemsize)
    return Work(8 * m * k * n, (2 * m * k + 4 * k * n + 3 * m * n) * itemsize)


def _eager(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    b_gate: Tensor | None = None,
    b_up: Tensor | None = None,
    limit: float | None = None,
    activation: peers.Activation | None = None,
) -> Tensor:
    gate = x @ w_gate if b_gate is None else torch.addmm(b_gate, x, w_gate)
    up = x @ w_up if b_up is None else torch.addmm(b_up, x, w_up)
    return activation(gate, up) if activation else peers.eager_swiglu(gate, up, limit)


def _rows(m: int) -> Shape:
    return {"m": m, "k": 512, "n": 1024}


FUSED_SWIGLU = Cases(
    name="fused_swiglu",
    function=fused_swiglu,
    golden=golden.fused_swiglu,
    golden_backward=golden.fused_swiglu_backward,
    inputs=_inputs,
    outputs={"y": close(rtol=None, atol=1e-4)},
    by_row=("x",),
    work=_work,
    reference=_rows(220000),
    quick=_rows(700),
    ragged=[{"m": 1, "k": 64, "n": 128}, {"m": 127, "k": 67, "n": 131}, {"m": 257, "k": 96, "n": 200}],
    bench={"ascend": [_rows(16384), _rows(700)], "triton": [_rows(220000)]},
    from_model=lambda model: {"k": model.hidden, "n": model.intermediate},
    variants=[
        Variant("variant B", {"variant": "B"}, backends=("ascend",)),
        Variant("recompute", {"recompute": True}, passes=("backward",), backends=("triton", "torch")),
    ],
    eager=_eager,
    peers=lambda device: {
        name: functools.partial(_eager, activation=function) for name, function in peers.activations(device).items()
    },
    tables=tiles.TABLES,
    published=tiles.PUBLISHED,
    baselines=[
        Baseline("forward", _rows(700), 40.6),
        Baseline("forward", _rows(4096), 94.6),
        Baseline("forward", _rows(16384), 318.6),
        Baseline("forward", _rows(220000), 3734),
        Baseline("backward", _rows(700), 71.6 + 73.5 + 29.5),
        Baseline("backward", _rows(4096), 137.0 + 107.6 + 76.5),
        Baseline("backward", _rows(16384), 484.5 + 382.3 + 255.6),
        Baseline("backward", _rows(220000), 6745 + 4940 + 3229),
    ],
)

CASES = (FUSED_SWIGLU,)
