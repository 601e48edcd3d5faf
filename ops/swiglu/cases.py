"""Shapes, inputs, tolerances and peers of `silu` and `swiglu`."""

import dataclasses

import torch
from torch import Tensor

from swiglu_kit import peers
from swiglu_kit.cases import Cases, Random, Variant, Work
from swiglu_kit.golden import swiglu as golden
from swiglu_kit.tiles import Shape
from swiglu_kit.tolerances import last_place

from . import silu, swiglu, tiles


def _inputs(shape: Shape, random: Random) -> dict[str, Tensor]:
    return {"gate": random.normal(shape["m"], shape["n"], std=3), "up": random.normal(shape["m"], shape["n"])}


def _passes_over(shape: Shape, itemsize: int, tensors: int) -> Work:
    return Work(0, tensors * shape["m"] * shape["n"] * itemsize)


SWIGLU = Cases(
    name="swiglu",
    function=swiglu,
    golden=golden.swiglu,
    golden_backward=golden.swiglu_backward,
    inputs=_inputs,
    outputs={"y": last_place},
    by_row=("gate", "up"),
    work=lambda shape, pass_, itemsize: _passes_over(shape, itemsize, 3 if pass_ == "forward" else 5),
    reference={"m": 8192, "n": 12288},
    quick={"m": 37, "n": 12288},
    ragged=[{"m": 1, "n": 64}, {"m": 63, "n": 1003}, {"m": 129, "n": 257}],
    bench={"ascend": [{"m": 4096, "n": 12288}], "triton": [{"m": 8192, "n": 12288}, {"m": 1, "n": 12288}]},
    from_model=lambda model: {"n": model.intermediate},
    variants=[Variant("variant B", {"variant": "B"}, backends=("ascend", "triton"))],
    eager=peers.eager_swiglu,
    peers=lambda device: {name: _by_name(function) for name, function in peers.activations(device).items()},
    tables=tiles.TABLES,
    published=tiles.PUBLISHED,
)


def _by_name(activation: peers.Activation) -> peers.Activation:
    return lambda gate, up: activation(gate, up)


SILU = dataclasses.replace(
    SWIGLU,
    name="silu",
    function=silu,
    golden=golden.silu,
    golden_backward=golden.silu_backward,
    inputs=lambda shape, random: {"x": random.normal(shape["m"], shape["n"], std=3)},
    by_row=("x",),
    work=lambda shape, pass_, itemsize: _passes_over(shape, itemsize, 2 if pass_ == "forward" else 3),
    quick={"m": 37, "n": 1003},
    eager=lambda x, limit=None: torch.nn.functional.silu(x if limit is None else x.clamp(max=limit)),
    peers=lambda device: {},
)

CASES = (SWIGLU, SILU)
