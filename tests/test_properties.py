"""Any shape, dtype and mix of strides gives the golden's result. The examples are the same on every run."""

import math

import pytest
import torch
from support import LAYOUTS, assert_right, guarded_outputs, operators, step, tensors_of

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies
layouts = st.sampled_from([None, *LAYOUTS]).map(lambda name: LAYOUTS.get(name, lambda tensor: tensor))


def sizes(cases, dimension):
    """Multiples of whatever divides all of the table's own sizes. Over few values a relative error is luck."""
    unit = math.gcd(*(shape[dimension] for shape in [*cases.ragged, cases.quick]))
    low, high = {"m": (4, 140), "e": (1, 5)}.get(dimension, (32, 200))
    return st.integers(-(-low // unit), max(2, high // unit)).map(lambda count: count * unit)


@operators()
def test_any_shape_dtype_and_strides(target, cases, numbers_only):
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
        shape = {name: data.draw(sizes(cases, name), label=name) for name in cases.reference}
        dtype = data.draw(st.sampled_from([target.half, torch.float16, torch.float32]), label="dtype")
        trial = target.trial(cases, shape, dtype)
        plain = dict(trial.arguments)
        trial.arguments |= {name: data.draw(layouts, label=name)(tensor) for name, tensor in tensors_of(trial).items()}
        with guarded_outputs():
            results = step(trial, arrange_dy=data.draw(layouts, label="dy"))
        trial.arguments = plain
        assert_right(trial, results)

    holds()
