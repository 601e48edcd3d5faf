"""The forward of `fused_swiglu`, on every backend of the host."""

import pytest
import torch
from support import assert_right, backends, cases_of, dtype_for, misses, row_tiles_of, sample, small

from swiglu_kit import fused_swiglu, kernel_registry
from swiglu_kit.ops.fused_swiglu import tiles
from swiglu_kit.tolerances import relative_l2

CASES = cases_of("fused_swiglu")
pytestmark = pytest.mark.usefixtures("numbers_only")


def assert_forward_right(trial, **keywords):
    results = trial.forward(trial.ours(**keywords))
    assert results["y"].dtype == trial.dtype
    assert_right(trial, {"forward": results})


@backends("ascend", "triton")
def test_reference_shape(whole_device):
    assert_forward_right(whole_device.trial(CASES, CASES.reference))


@pytest.mark.parametrize("variant", ["A", "B"])
@pytest.mark.parametrize("shape", CASES.ragged, ids=str)
def test_ragged_shapes(target, shape, variant):
    assert_forward_right(target.trial(CASES, shape), variant=variant)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_other_dtypes(target, dtype):
    assert_forward_right(target.trial(CASES, sample(CASES, target), dtype_for(target, dtype)))


@backends("ascend")
@pytest.mark.parametrize("limit", [None, 1.5])
def test_variant_b_with_a_last_tile_that_overlaps(target, limit):
    trial = target.trial(CASES, {"m": 2 * 128 + 3, "k": 24, "n": 40})
    trial.arguments["limit"] = limit
    with row_tiles_of(CASES, 128):
        assert_forward_right(trial, variant="B")


@backends("ascend")
@pytest.mark.parametrize("m", [3, 95, 96, 96 + 37])
def test_variant_b_with_a_tile_that_is_no_power_of_two(target, m):
    trial = target.trial(CASES, {"m": m, "k": 24, "n": 40})
    with row_tiles_of(CASES, 96):
        assert_forward_right(trial, variant="B")


def test_the_halves_of_a_merged_linear_weight(target):
    trial = target.trial(CASES, sample(CASES, target))
    w13 = torch.cat([trial.arguments["w_gate"].T, trial.arguments["w_up"].T]).contiguous()
    trial.arguments["w_gate"], trial.arguments["w_up"] = w13.T.chunk(2, -1)
    assert_forward_right(trial)


@backends("torch")
def test_forward_fp32_keeps_the_digits_that_the_cast_drops(target):
    trial = target.trial(CASES, small(CASES))
    with torch.autocast("cpu"):
        y = kernel_registry.get_op("fused_swiglu").forward_fp32(**trial.arguments)
    assert relative_l2(y, trial.golden("forward")["y"]) < 1e-6


@backends("triton")
def test_fp32_follows_the_tf32_setting(accelerator):
    trial = accelerator.trial(CASES, CASES.quick, torch.float32)
    want, before = trial.golden("forward")["y"], torch.get_float32_matmul_precision()
    assert relative_l2(trial.forward(trial.ours())["y"], want) < 1e-5
    torch.set_float32_matmul_precision("high")
    try:
        assert 1e-5 < relative_l2(trial.forward(trial.ours())["y"], want) < 1e-2
    finally:
        torch.set_float32_matmul_precision(before)


@backends("torch")
@pytest.mark.parametrize(
    "wrong",
    [
        lambda x, w_gate, w_up, b_gate, b_up: 0 * fused_swiglu(x, w_gate, w_up, b_gate, b_up),
        lambda x, w_gate, w_up, b_gate, b_up: fused_swiglu(x, w_up, w_gate, b_up, b_gate),
        lambda x, w_gate, w_up, b_gate, b_up: fused_swiglu(x, w_gate, w_up, b_gate),
        lambda x, w_gate, w_up, b_gate, b_up: (x @ w_gate + b_gate).relu() * (x @ w_up + b_up),
        CASES.eager,
    ],
    ids=["zeros", "swapped", "no bias", "no sigmoid", "a 16-bit chain"],
)
def test_the_tolerance_refuses(target, wrong):
    trial = target.trial(CASES, small(CASES))
    assert misses(trial, {"forward": trial.forward(wrong)})


def test_a_linear_weight_that_was_not_transposed_gets_a_hint():
    with pytest.raises(ValueError, match=r"w_gate is \[16, 8\] but x has 8 columns.*pass weight\.T"):
        fused_swiglu(torch.ones(2, 8), torch.ones(16, 8), torch.ones(16, 8))


@backends("triton")
@pytest.mark.parametrize("arrangement", ["gate first", "up first", "one tensor", "apart", "other strides"])
def test_wide_blocks_load_both_weights_at_once_wherever_they_lie(target, arrangement):
    trial = target.trial(CASES, {"m": 130, "k": 128, "n": 200})
    gate, up = trial.arguments["w_gate"].T.contiguous(), trial.arguments["w_up"].T.contiguous()
    gate, up = {
        "gate first": torch.stack([gate, up]).unbind(),
        "up first": torch.stack([up, gate]).unbind()[::-1],
        "one tensor": (gate, gate),
        "apart": (gate, up),
        "other strides": (gate, torch.cat([up, up], 1)[:, :128]),
    }[arrangement]
    trial.arguments |= {"w_gate": gate.T, "w_up": up.T}
    wide = tiles.TRITON_FORWARD.kind(128, 128, 64, warps=8, stages=4, programs=1)
    with tiles.TRITON_FORWARD.forced(wide), tiles.TRITON_FORWARD_SAVING.forced(wide):
        assert_right(trial)
