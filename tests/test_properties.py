"""Any shape, dtype, routing and mix of strides gives the golden's result. The examples are the same on every run."""

import itertools
import math

import pytest
import torch
from support import LAYOUTS, assert_right, differentiable, guarded_outputs, operators, step, tensors_of

from swiglu_kit.cases import Random

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

layouts = st.sampled_from([None, *LAYOUTS]).map(lambda name: LAYOUTS.get(name, lambda tensor: tensor))
SIZES = {"tiny": {"m": (1, 3), "e": (1, 5), None: (1, 31)}, "small": {"m": (4, 140), "e": (1, 5), None: (32, 200)}}


def sizes(cases, dimension, ranges):
    """Multiples of whatever divides all of the table's own sizes."""
    unit = math.gcd(*(shape[dimension] for shape in [*cases.ragged, cases.quick]))
    low, high = ranges.get(dimension, ranges[None])
    return st.integers(-(-low // unit), max(2, high // unit)).map(lambda count: count * unit)


def routing(data, trial):
    """Any group ends, so groups may be empty and rows left over."""
    m, e = trial.shape["m"], trial.shape["e"]
    ends = sorted(data.draw(st.lists(st.integers(0, m).map(lambda row: m - row), min_size=e, max_size=e), label="ends"))
    kind = data.draw(st.sampled_from(["counts", "cumsum"]), label="group_list_type")
    entries = ends if kind == "cumsum" else [end - start for start, end in itertools.pairwise([0, *ends])]
    dtype = data.draw(st.sampled_from([torch.int64, torch.int32]), label="group_list")
    return {"group_list": torch.tensor(entries, dtype=dtype, device=trial.device), "group_list_type": kind}


def assert_backward_stable(trial, results):
    """Over a few values a relative error is luck, since a sum may cancel. So each element is held to how far the
    golden's own moves when every input is off by the dtype's epsilon (1e-5 in FP32), and its own last place.
    """
    random, eps = Random(torch.float32, trial.device), max(torch.finfo(trial.dtype).eps, 1e-5)

    def golden(noise):
        def nudged(tensor):
            return tensor.float() * (1 + noise * random.normal(*tensor.shape))

        arguments = {name: nudged(tensor) for name, tensor in trial.arguments.items()}
        y = trial.cases.golden(**arguments)
        return {"y": y, **trial.cases.golden_backward(nudged(trial.dy(y)), **arguments)}

    want, others = golden(0), [golden(eps) for _ in range(32)]
    allowed = {}
    for name, got in (results["forward"] | results["backward"]).items():
        spread = torch.stack([other[name] - want[name] for other in others]).square().mean(0).sqrt()
        last_place = eps * want[name].abs().clamp(min=torch.finfo(trial.dtype).tiny)
        allowed[name] = 2 * spread + last_place
        assert ((got - want[name]).abs() <= allowed[name]).all(), f"{name} at {trial.shape}"
    assert any((want[name].abs() > allowed[name]).any() for name in want), "zeros would pass"


@pytest.mark.parametrize("size", SIZES)
@operators()
def test_any_shape_dtype_routing_and_strides(target, cases, size, numbers_only):
    @hypothesis.settings(
        max_examples={"torch": 15, "triton": 4, "ascend": 2}[target.backend],
        derandomize=True,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],  # shrinking would compile a kernel at each step
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.data())
    def holds(data):
        shape = {name: data.draw(sizes(cases, name, SIZES[size]), label=name) for name in cases.reference}
        dtype = data.draw(st.sampled_from([target.half, torch.float16, torch.float32]), label="dtype")
        trial = target.trial(cases, shape, dtype)
        if "group_list" in trial.arguments:
            trial.arguments |= routing(data, trial)
        plain = dict(trial.arguments)
        trial.arguments |= {name: data.draw(layouts, label=name)(tensor) for name, tensor in tensors_of(trial).items()}
        with guarded_outputs():
            results = step(trial, arrange_dy=data.draw(layouts, label="dy"))
        trial.arguments = plain
        (assert_backward_stable if size == "tiny" and differentiable(cases) else assert_right)(trial, results)

    holds()
