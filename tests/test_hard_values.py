"""Values that break other SwiGLU kernels, on every operator and backend that they apply to."""

import contextlib
import dataclasses

import pytest
import torch
from support import (
    assert_finite_and_near,
    assert_right,
    assert_same_bits,
    cases_of,
    differentiable,
    misses,
    operators,
    projects,
    row_tiles_of,
    sample,
    step,
    takes_limit,
    with_biases,
)

from swiglu_kit.ops.fused_swiglu import tiles

pytestmark = pytest.mark.usefixtures("numbers_only")


@operators(differentiable)
def test_saturated_gates(target, cases):
    # In float16 the right gradients would overflow.
    trial = target.trial(cases, sample(cases, target), torch.float32 if target.half == torch.float16 else None)
    gate = with_biases(trial).arguments["b_gate" if projects(cases) else cases.by_row[0]]
    gate[..., :4] = torch.tensor([100, 1e4, -100, -1e4])
    assert_finite_and_near(trial, step(trial))


@operators(lambda cases: not differentiable(cases))
def test_saturated_gates_in_quantised_operators(target, cases):
    trial = target.trial(cases, sample(cases, target), torch.float32)
    if "w13_scale" in trial.arguments:
        scale = trial.arguments["w13_scale"].chunk(2)[0]
        scale[0::2] *= 64
        scale[1::2] *= 8192
    else:
        exponents = trial.arguments["weight_scale"].chunk(2, 2)[0]
        exponents[:, :, 0::2] += 6
        exponents[:, :, 1::2] += 13
    results = step(trial)
    assert all(result.float().isfinite().all() and result.any() for result in results["forward"].values())
    assert_right(trial, results)


def results_by_row(cases, results):
    gradients = results.get("backward", {})
    return results["forward"] | {f"d{name}": gradients[name] for name in cases.by_row if name in gradients}


@pytest.mark.parametrize("limit", [None, 7.0])
@operators(takes_limit)
def test_nan_and_infinity_stay_in_their_rows(target, cases, limit):
    """With a limit too: a minimum or maximum instruction may drop a NaN."""
    trial = target.trial(cases, sample(cases, target))
    trial.arguments["limit"] = limit
    wanted = cases.by_row if target.interpreted else None
    clean = results_by_row(cases, step(trial, wanted=wanted))
    for column, name in enumerate(cases.by_row):
        if (tensor := trial.arguments[name]).is_floating_point() and tensor.dim() == 2:
            values = tensor.float()
            values[1:4, column] = torch.tensor([torch.nan, torch.inf, -torch.inf])
            trial.arguments[name] = values.to(tensor.dtype)

    results = step(trial, wanted=wanted)
    golden = results_by_row(cases, {pass_: trial.golden(pass_) for pass_ in results})
    assert any(not want[1].isfinite().all() for want in golden.values())
    for name, got in results_by_row(cases, results).items():
        assert_same_bits(got[:1], clean[name][:1], name)
        assert_same_bits(got[4:], clean[name][4:], name)
        assert not (got.isfinite() & ~golden[name].isfinite()).any(), f"{name} is finite where the golden is not"


@operators(projects)
def test_a_float16_gate_may_pass_65504_if_the_result_does_not(target, cases):
    trial = target.trial(cases, sample(cases, target), torch.float16)
    arguments = trial.arguments
    arguments["x"][:, 0], arguments["w_gate"][0], arguments["w_up"][0] = 300, 300, 0
    for name in {"w_up", "b_up"} & arguments.keys():
        arguments[name] /= 64
    assert_finite_and_near(trial, {"forward": trial.forward(trial.ours())})


def test_a_float16_gate_may_pass_65504_in_the_int8_ffn(target):
    cases = cases_of("swiglu_ffn_w8a8")
    trial = target.trial(cases, sample(cases, target), torch.float16)
    trial.arguments["w13_scale"].chunk(2)[0].mul_(2**16)
    trial.arguments["w2_scale"] /= 2**16
    assert_finite_and_near(trial, step(trial))


@operators(projects)
def test_sums_over_100000_rows(target, cases):
    """Narrow, and in tall tiles: an interpreter pays for each."""
    widths = (16, 16) if target.device.type == "cpu" else (64, 256)
    trial = with_biases(target.trial(cases, dict(zip(cases.reference, (100_003, *widths), strict=True))))
    with row_tiles_of(cases, 4096), contextlib.ExitStack() as stack:
        for table in (tiles.TRITON_FORWARD_SAVING, tiles.TRITON_SUMMING) if target.interpreted else ():
            stack.enter_context(table.forced(dataclasses.replace(table.kind(), block_m=1024, block_n=16)))
        results = step(trial, wanted=[name for name in trial.arguments if name != "x"])
    assert_right(trial, {"backward": results["backward"]})


@pytest.mark.parametrize("rows", [2, 300], ids=["small batch", "large batch"])
@operators(takes_limit)
def test_limit_is_applied_on_every_path(target, cases, rows):
    if target.interpreted and rows > 2:
        rows = 70
    trial = target.trial(cases, {**sample(cases, target), "m": rows})
    trial.arguments["limit"] = 1.0
    results = step(trial)
    assert_right(trial, results)
    if differentiable(cases) and trial.backend != "ascend":
        assert_right(trial, {"forward": trial.forward(trial.ours())})

        if projects(cases):
            assert_right(trial, step(trial, trial.ours(recompute=True)))
    del trial.arguments["limit"]
    assert misses(trial, {"forward": results["forward"]}), "these inputs never reach the limit"
