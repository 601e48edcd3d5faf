"""`swiglu_mlp` against its golden, on every backend."""

import pytest
import torch
import torch.nn.functional as F

from swiglu_kit import swiglu_mlp
from swiglu_kit.cases import Random
from swiglu_kit.golden import swiglu_mlp as golden
from swiglu_kit.ops.swiglu_mlp.cases import SWIGLU_MLP
from swiglu_kit.tools.trial import Trial

pytestmark = pytest.mark.usefixtures("numbers_only")

CPU = torch.device("cpu")
SMALL = {"m": 15, "h": 67, "i": 131}  # with biases
BIASES = ("b_gate", "b_up", "b_down")


def assert_passes(trial, *passes, **keywords):
    for pass_ in passes or ("forward", "backward"):
        assert [verdict for verdict in trial.check(pass_, **keywords) if not verdict.passed] == []


def small_inputs():
    return SWIGLU_MLP.inputs(SMALL, Random(torch.float32, CPU))


@pytest.mark.parametrize("limit", [None, 1.5])
def test_golden_agrees_with_autograd(limit):
    inputs = {name: tensor.double().requires_grad_() for name, tensor in small_inputs().items()}
    gate, up = (F.linear(inputs["x"], inputs[f"w_{name}"].T, inputs[f"b_{name}"]) for name in ("gate", "up"))
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    y = F.linear(F.silu(gate) * up, inputs["w_down"].T, inputs["b_down"])
    dy = torch.randn_like(y)
    y.backward(dy)
    torch.testing.assert_close(golden.swiglu_mlp(**inputs, limit=limit), y)
    gradients = golden.swiglu_mlp_backward(dy, **inputs, limit=limit)
    torch.testing.assert_close(gradients, {name: tensor.grad for name, tensor in inputs.items()})


@pytest.mark.parametrize("fault", ["zeros", "swapped halves", "no sigmoid", "one element"])
def test_tolerance_refuses(fault):
    trial = Trial(SWIGLU_MLP, {**SWIGLU_MLP.quick, "m": 64}, "torch", CPU)
    x, w_gate, w_up, w_down = trial.arguments.values()
    y = swiglu_mlp(x, w_gate, w_up, w_down)
    y[0, 0] += 0.25
    wrong = {
        "zeros": torch.zeros_like(y),
        "swapped halves": swiglu_mlp(x, w_up, w_gate, w_down),
        "no sigmoid": ((x @ w_gate) * (x @ w_up)) @ w_down,
        "one element": y,
    }
    assert not trial.verdicts("forward", {"y": wrong[fault]})[0].passed


@pytest.mark.parametrize("shape", SWIGLU_MLP.ragged, ids=str)
def test_tails(target, shape):
    assert_passes(target.trial(SWIGLU_MLP, shape))


def test_fp32(target):
    assert_passes(target.trial(SWIGLU_MLP, SMALL, torch.float32))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("m", [3, 70])
def test_limit(target, m, recompute):
    trial = target.trial(SWIGLU_MLP, {**SMALL, "m": m}, torch.float32)
    trial.arguments["limit"] = 1.0
    assert_passes(trial, recompute=recompute)


@pytest.mark.parametrize("kept", BIASES)
def test_one_bias_as_a_row(target, kept):
    trial = target.trial(SWIGLU_MLP, SMALL)
    biases = {name: trial.arguments.pop(name) for name in BIASES}
    trial.arguments[kept] = biases[kept][None]
    assert_passes(trial)


@pytest.mark.parametrize("plain", [("w_gate", "w_up", "w_down"), ("w_up",), ("w_down",)], ids="+".join)
def test_weight_layouts(target, plain):
    trial = target.trial(SWIGLU_MLP, SMALL)
    trial.arguments |= {name: trial.arguments[name].contiguous() for name in plain}
    assert_passes(trial)


def test_halves_of_a_merged_weight_and_another_output_width(target):
    trial = target.trial(SWIGLU_MLP, {"m": 5, "h": 64, "i": 96})
    merged = torch.cat([trial.arguments["w_gate"].T, trial.arguments["w_up"].T])
    trial.arguments["w_gate"], trial.arguments["w_up"] = merged.T.chunk(2, -1)
    trial.arguments["w_down"] = trial.arguments["w_down"][:, :40]
    assert_passes(trial)


@pytest.mark.parametrize("name", ["x", "w_up", "w_down", "b_down"])
def test_one_gradient_alone(target, name):
    trial = target.trial(SWIGLU_MLP, SMALL)
    leaf = trial.arguments[name].clone().requires_grad_()
    y = trial.ours()(**trial.arguments | {name: leaf})
    y.backward(trial.dy(y))
    assert trial.verdicts("backward", {name: leaf.grad})[0].passed


@pytest.mark.parametrize(("recompute", "count"), [(False, 2), (True, 0)])
def test_saves_gate_and_up_at_most(recompute, count):
    inputs = {name: tensor.requires_grad_() for name, tensor in small_inputs().items()}
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape) or t, lambda t: t):
        swiglu_mlp(**inputs, recompute=recompute)
    assert shapes.count((SMALL["m"], SMALL["i"])) == count


def test_leading_dimensions():
    inputs = small_inputs()
    y = swiglu_mlp(**inputs | {"x": inputs["x"].view(3, 5, -1)})
    assert torch.equal(y, swiglu_mlp(**inputs).view(3, 5, -1))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"w_down": torch.ones(67, 131)}, ValueError, r"w_down is \[67, 131\].*pass weight.T"),
        ({"w_down": torch.ones(131, 67).half()}, TypeError, "w_down is torch.float16 but x is torch.float32"),
        ({"w_down": None}, TypeError, "w_down is a NoneType"),
        ({"b_down": torch.ones(131)}, ValueError, r"b_down is \[131\]; it must be \[67\]"),
        ({"b_down": torch.ones(67, device="meta")}, ValueError, "b_down is on meta"),
        ({"variant": "C"}, ValueError, "variant is 'C'"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        swiglu_mlp(**small_inputs() | changes)
