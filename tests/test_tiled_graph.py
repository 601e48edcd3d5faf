"""PyPTO's verifier on the graph that its compiler makes. The interpreter's numbers come from the graph before that."""

from dataclasses import replace

import faulty
import pytest
import torch
from support import CPU, backends, cases_of

from swiglu_kit.backends import ascend
from swiglu_kit.backends.ascend import simulator
from swiglu_kit.errors import KernelError
from swiglu_kit.tools import check
from swiglu_kit.tools.trial import Trial

pytestmark = [backends("ascend"), pytest.mark.usefixtures("target")]

ROWS = 203  # a tail
SHAPES = {
    "silu": {"m": ROWS, "n": 72},
    "swiglu": {"m": ROWS, "n": 72},
    "fused_swiglu": {"m": ROWS, "k": 40, "n": 520},
    "swiglu_mlp": {"m": ROWS, "h": 40, "i": 520},
    "swiglu_ffn_w8a8": {"m": ROWS, "h": 131, "i": 97},
    "gmm_swiglu_quant": {"e": 2, "m": 16, "k": 128, "n": 512},  # groups with tails, and two tiles of scales
}


def trial_of(op):
    return Trial(cases_of(op), SHAPES[op], "ascend", CPU, torch.bfloat16)


def launches_of(trial, pass_="forward", **options):
    return check.recorded(trial, pass_, trial.ours(**options))[1]


def verify(launch, scheduled=True, **changes):
    simulator.verify(replace(launch, arguments=launch.arguments | changes), scheduled)


@pytest.mark.parametrize("op", ["swiglu", "fused_swiglu", "swiglu_mlp", "swiglu_ffn_w8a8"])
def test_each_forward_with_a_limit(op):
    [launch] = launches_of(trial_of(op), limit=1.5)
    verify(launch)


@pytest.mark.parametrize("k_major", [True, False])
def test_the_grouped_matmul(k_major):
    trial = trial_of("gmm_swiglu_quant")
    if not k_major:
        trial.arguments["weight"] = trial.arguments["weight"].contiguous()
    [launch] = launches_of(trial, limit=1.5)
    assert launch.arguments["k_major"] == k_major
    verify(launch, scheduled=False)


@pytest.mark.parametrize("op", ["silu", "swiglu", "fused_swiglu", "swiglu_mlp"])
def test_variant_b(op):
    [launch] = launches_of(trial_of(op), variant="B")
    verify(launch)


@pytest.mark.parametrize("op", ["fused_swiglu", "swiglu_mlp"])
@pytest.mark.parametrize("limit", [None, 1.5])
def test_saving_spills_no_tail(op, limit):
    [launch] = launches_of(trial_of(op))
    saved = {name: torch.zeros(ROWS, 520, dtype=torch.bfloat16) for name in ("saved_gate", "saved_up")}
    largest = replace(launch.tiles, vec_m=128, vec_n=128, vec_nbuffer=4, merge_any=True)
    verify(launch, **saved, save=True, limit=limit, tiles=largest)


@pytest.mark.parametrize(
    ("op", "limit"), [("swiglu", 1.5), ("fused_swiglu", None), ("fused_swiglu", 1.5), ("swiglu_mlp", None)]
)
def test_each_backward(op, limit):
    for launch in launches_of(trial_of(op), "backward", limit=limit):
        verify(launch, scheduled=launch.arguments.get("limit") is None)  # the clamp's masks spill


def test_the_padded_running_totals_of_dw():
    _, weights, _ = launches_of(trial_of("fused_swiglu"), "backward")
    verify(weights, tiles=replace(weights.tiles, tile_m=128), one_tile=False)


def test_a_tail_that_spills_is_followed_only_up_to_the_scheduler():
    [launch] = launches_of(trial_of("fused_swiglu"))
    spilling = replace(launch.tiles, vec_m=128, vec_n=128, cube_bias=False)
    verify(launch, scheduled=False, tiles=spilling)
    with pytest.raises(KernelError, match=r"(?s)verifier does not accept.*COPY_IN"):
        verify(launch, tiles=spilling)


def test_a_narrowing_view_that_the_compiler_drops_is_caught():
    x = torch.randn(21, 64)
    with ascend.record() as launches:
        assert torch.equal(faulty.double(x, "narrowed"), 2 * x)
    with pytest.raises(KernelError, match="verifier does not accept"):
        verify(*launches, scheduled=False)
