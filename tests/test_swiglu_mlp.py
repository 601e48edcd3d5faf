"""`swiglu_mlp` against its golden, on every backend."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import CPU, assert_right, backends, row_tiles_of, step

from swiglu_kit import swiglu_mlp
from swiglu_kit.backends import ascend
from swiglu_kit.backends.ascend import simulator
from swiglu_kit.cases import Random
from swiglu_kit.golden import swiglu_mlp as golden
from swiglu_kit.ops.swiglu_mlp.cases import SWIGLU_MLP
from swiglu_kit.tools.trial import Trial

pytestmark = pytest.mark.usefixtures("numbers_only")

SMALL = {"m": 15, "h": 67, "i": 131}  # with biases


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
    trial = Trial(SWIGLU_MLP, {**SWIGLU_MLP.quick, "m": 128}, "torch", CPU)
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


@pytest.fixture(scope="module")
def reference_weights():
    """Drawn once, since that takes longer than a batch does."""
    return SWIGLU_MLP.inputs(SWIGLU_MLP.reference, Random(torch.float32, CPU))


@pytest.mark.parametrize("m", [1, 4, 8, 16])
@pytest.mark.parametrize(
    ("target", "variant"), [("ascend", "A"), ("ascend", "B"), ("triton", "A"), ("torch", "A")], indirect=["target"]
)
def test_reference_shape(target, variant, m, reference_weights, numbers_only):
    if target.interpreted and target.backend == "triton":
        pytest.skip("too large for Triton's interpreter")
    trial = target.trial(SWIGLU_MLP, SWIGLU_MLP.quick)
    trial.arguments = {name: tensor.to(target.device, target.half) for name, tensor in reference_weights.items()}
    trial.arguments["x"] = trial.arguments["x"][:m]
    assert_right(trial, {"forward": trial.forward(trial.ours(variant=variant))})
    if target.backend == "ascend":
        assert [launch.kernel.name for launch in numbers_only] == [{"A": "forward", "B": "forward_static"}[variant]]


@backends("ascend")
def test_simulated_speed(target, reference_weights):
    if not target.interpreted:
        pytest.skip("the baselines are the cost model's")
    inputs = {name: torch.empty_like(tensor, dtype=torch.bfloat16) for name, tensor in reference_weights.items()}
    with ascend.record(compute=False) as launches:
        for m in 1, 16:
            swiglu_mlp(**inputs | {"x": inputs["x"][:m]}, backend="ascend")
    one, sixteen = launches
    # The model prices whole tiles, so one run serves both. A loop of one iteration has nothing to stitch.
    assert replace(one.tiles, stitch=sixteen.tiles.stitch) == sixteen.tiles
    assert min(baseline.time_us for baseline in SWIGLU_MLP.baselines) / simulator.time_us(sixteen) >= 2.2


@backends("ascend")
@pytest.mark.parametrize("plain", [False, True])
def test_no_weight_or_gradient_is_transposed_outside_the_timed_kernels(target, plain):
    trial = target.trial(SWIGLU_MLP, SWIGLU_MLP.quick)
    if plain:
        trial.arguments = {name: tensor.contiguous() for name, tensor in trial.arguments.items()}
    with ascend.record(compute=False) as launches:
        gradients = step(trial)["backward"]
    ours = {tensor.data_ptr() for tensor in (*trial.arguments.values(), *gradients.values())}
    seen = [t for launch in launches for name, t in launch.tensors.items() if name.startswith(("w_", "dw_"))]
    assert len(seen) == 9 and all(tensor.data_ptr() in ours for tensor in seen)


@backends("ascend")
@pytest.mark.parametrize("m", [32, 37])
def test_static_kernel_over_several_row_tiles(target, m):
    trial = target.trial(SWIGLU_MLP, {**SMALL, "m": m}, torch.float32)
    trial.arguments["limit"] = 1.0
    with row_tiles_of(SWIGLU_MLP, 16):
        assert_right(trial, step(trial, trial.ours(variant="B"), wanted=["w_down"]))


def test_fp32_with_recompute(target):
    trial = target.trial(SWIGLU_MLP, SMALL, torch.float32)
    assert_right(trial, step(trial, trial.ours(recompute=True)))


def test_weights_of_mixed_layouts(target):
    trial = target.trial(SWIGLU_MLP, SMALL)
    trial.arguments |= {name: trial.arguments[name].contiguous() for name in ("w_up", "w_down")}
    assert_right(trial)


def test_halves_of_a_merged_weight_and_another_output_width(target):
    trial = target.trial(SWIGLU_MLP, {"m": 5, "h": 64, "i": 96})
    merged = torch.cat([trial.arguments["w_gate"].T, trial.arguments["w_up"].T])
    trial.arguments["w_gate"], trial.arguments["w_up"] = merged.T.chunk(2, -1)
    trial.arguments["w_down"] = trial.arguments["w_down"][:, :40]
    assert_right(trial)


@pytest.mark.parametrize(("name", "recompute"), [("w_down", True), ("b_down", False), ("x", True)])
def test_one_gradient_alone(target, name, recompute):
    trial = target.trial(SWIGLU_MLP, SMALL)
    assert_right(trial, step(trial, trial.ours(recompute=recompute), wanted=[name]))


@pytest.mark.parametrize(("recompute", "count"), [(False, 2), (True, 0)])
def test_saves_gate_and_up_at_most(recompute, count):
    inputs = {name: tensor.requires_grad_() for name, tensor in small_inputs().items()}
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape) or t, lambda t: t):
        swiglu_mlp(**inputs, recompute=recompute)
    assert shapes.count((SMALL["m"], SMALL["i"])) == count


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
