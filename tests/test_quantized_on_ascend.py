"""What is particular to the quantised PyPTO kernels: the compiler's passes, the Ascend 950, and size limits."""

import json

import pytest
import torch
from support import assert_right, backends
from torch.utils._python_dispatch import TorchDispatchMode
from typer.testing import CliRunner

from swiglu_kit import primitive, quantize_int8
from swiglu_kit.backends import ascend
from swiglu_kit.backends.ascend import simulator
from swiglu_kit.cli import app
from swiglu_kit.errors import KernelError
from swiglu_kit.golden import quantize
from swiglu_kit.ops.gmm_swiglu_quant import on_ascend
from swiglu_kit.ops.gmm_swiglu_quant.cases import GMM_SWIGLU_QUANT as GROUPED
from swiglu_kit.ops.swiglu_ffn_w8a8.cases import SWIGLU_FFN_W8A8 as FFN
from swiglu_kit.tools.trial import Trial

pytestmark = backends("ascend")
RAGGED = {"e": 3, "m": 67, "k": 192, "n": 262}


def in_layout(trial, layout):
    for name in trial.arguments.keys() & {"weight", "w13", "w2"} if layout == "N-major" else ():
        trial.arguments[name] = trial.arguments[name].contiguous()
    return trial


def launches_of(trial):
    with ascend.record(compute=False) as launches:
        trial.forward(trial.ours())
    return launches


@pytest.mark.parametrize("layout", ["K-major", "N-major"])
@pytest.mark.parametrize("cases", [GROUPED, FFN], ids=lambda cases: cases.name)
def test_every_compiler_pass_with_tails_and_a_limit(target, cases, layout):
    trial = in_layout(target.trial(cases, cases.ragged[-1]), layout)
    trial.arguments["limit"] = 2.0
    assert_right(trial)
    (launch,) = launches_of(trial)
    for name in trial.arguments.keys() & {"weight", "w13", "w2"}:
        assert launch.arguments[name].data_ptr() == trial.arguments[name].data_ptr(), f"{name} was copied"


@pytest.mark.parametrize("backend", ["ascend", "torch"])
def test_a_check_only_views_fp8_as_torch_on_a_910b_must(target, numbers_only, monkeypatch, backend):
    class OnlyViews(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            result = operator(*arguments, **keywords or {})
            fp8 = [t for t in (*arguments, result) if torch.is_tensor(t) and t.is_floating_point() and t.itemsize == 1]
            assert not fp8 or operator.is_view or "empty" in operator.name(), operator
            return result

    monkeypatch.setattr(quantize, "_NO_FP8_CASTS", (target.device.type,))
    monkeypatch.setattr(primitive, "_observed", lambda: False)  # so that the mode sees inside the operator
    with OnlyViews():
        trial = Trial(GROUPED, RAGGED, backend, target.device)
        assert_right(trial)
        peer, golden = trial.forward(GROUPED.eager), trial.golden("forward")
    torch.testing.assert_close(peer["scale"], golden["scale"], rtol=2**-5, atol=0)


def test_the_quantiser_through_every_compiler_pass(target):
    t = torch.arange(-9000.0, 9002, device=target.device).view(2, 9001)
    assert all(map(torch.equal, quantize_int8(t, 1, backend="ascend"), quantize_int8(t, 1, backend="torch")))


@pytest.mark.parametrize("layout", ["K-major", "N-major"])
def test_the_950_kernel_with_unit_scales(simulated, layout):
    trial = simulated.trial(GROUPED, RAGGED)
    trial.arguments = GROUPED.other_chips[0].inputs(trial.arguments) | {"group_list": [50, 0, 9], "limit": 2.0}
    with ascend.simulating("950"):
        assert [launch.kernel.name for launch in launches_of(in_layout(trial, layout))] == ["forward_950"]
        assert_right(trial)


def test_the_950_kernel_needs_the_950s_compiler(simulated):
    """So the test above did compile for that chip."""
    with ascend.simulating("950"):
        (launch,) = launches_of(simulated.trial(GROUPED, GROUPED.quick))
    misplaced = ascend.Launch(ascend.Kernel(**vars(launch.kernel) | {"chip": "910B"}), launch.arguments)
    with pytest.raises(KernelError):
        simulator.run(misplaced)


def test_check_says_what_it_cannot_check_of_the_950(simulated):
    result = CliRunner().invoke(app, ["check", "gmm_swiglu_quant", "--backend", "ascend", "--json"])
    default, other = json.loads(result.stdout)
    assert (default["kernel"], default["default"], default["timing"]) == ("forward", True, "simulated")
    assert (other["kernel"], other["default"], other["time_us"], other["timing"]) == ("forward_950", False, None, None)
    assert default["passed"] and other["passed"] and "without the hardware" in other["note"]


def test_routing_is_data_and_idle_experts_cost_nothing(simulated):
    trial = simulated.trial(GROUPED, GROUPED.quick)
    (both,) = launches_of(trial)
    trial.arguments["group_list"] = [0, 16]
    (one,) = launches_of(trial)
    assert simulator._signature(one) == simulator._signature(both)
    cube_tasks = [sum(task.unit == "cube" for task in simulator.timeline(launch)) for launch in (one, both)]
    assert 0 < 2 * cube_tasks[0] == cube_tasks[1]


def test_more_experts_than_one_view_holds(target, numbers_only, monkeypatch):
    monkeypatch.setattr(on_ascend, "MAX_ELEMENTS", 2 * RAGGED["k"] * RAGGED["n"] + 1)
    trial = target.trial(GROUPED, RAGGED)
    trial.arguments["group_list"] = [20, 11, 30]
    assert_right(trial)
    assert len(numbers_only) == 2
