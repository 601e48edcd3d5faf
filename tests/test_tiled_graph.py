"""PyPTO's verifier on the graph that its compiler makes. The interpreter's numbers come from the graph before that."""

from dataclasses import replace

import pytest
import torch
from support import CPU, backends, cases_of

from swiglu_kit.backends.ascend import simulator
from swiglu_kit.errors import KernelError
from swiglu_kit.tools import check
from swiglu_kit.tools.trial import Trial

ROWS = 128 + 64 + 8 + 3  # a tail, and every step of the ladder
SHAPES = {
    "silu": {"m": ROWS, "n": 72},
    "swiglu": {"m": ROWS, "n": 72},
    "fused_swiglu": {"m": ROWS, "k": 40, "n": 520},
    "swiglu_mlp": {"m": ROWS, "h": 40, "i": 520},
}


def launches_of(op, pass_="forward", **options):
    trial = Trial(cases_of(op), SHAPES[op], "ascend", CPU, torch.bfloat16)
    return check.recorded(trial, pass_, trial.ours(**options))[1]


def verify(launch, **changes):
    simulator.verify(replace(launch, arguments=launch.arguments | changes))


@backends("ascend")
@pytest.mark.parametrize("op", SHAPES)
def test_variant_b_on_ragged_rows(target, op):
    [launch] = launches_of(op, variant="B")
    verify(launch)


@backends("ascend")
@pytest.mark.parametrize("op", ["fused_swiglu", "swiglu_mlp"])
@pytest.mark.parametrize("limit", [None, 1.5])
def test_saving_on_a_tail(target, op, limit):
    [launch] = launches_of(op)
    saved = {name: torch.zeros(ROWS, 520, dtype=torch.bfloat16) for name in ("saved_gate", "saved_up")}
    largest = replace(launch.tiles, vec_m=128, vec_n=128, vec_nbuffer=4, merge_any=True)
    verify(launch, **saved, save=True, limit=limit, tiles=largest)


@backends("ascend")
def test_the_fused_backward_on_a_tail(target):
    launches = launches_of("fused_swiglu", "backward")
    for launch in launches:
        verify(launch)
    verify(launches[1], tiles=replace(launches[1].tiles, tile_m=128), one_tile=False)  # dw's padded running totals


@backends("ascend")
def test_a_tail_that_spills_is_rejected(target):
    [launch] = launches_of("fused_swiglu")
    spilling = replace(launch.tiles, vec_m=128, vec_n=128, cube_bias=False)
    with pytest.raises(KernelError, match=r"(?s)verifier does not accept.*COPY_IN"):
        verify(launch, tiles=spilling)
