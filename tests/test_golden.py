"""The goldens against float64 autograd of PyTorch's own SiLU, which shares no code with them."""

import math

import pytest
import torch
from support import cases_of
from torch.nn import functional

from swiglu_kit.cases import Random
from swiglu_kit.golden import swiglu as golden


def silu(x, limit):
    return functional.silu(x if limit is None else torch.where(x > limit, limit, x))


def swiglu(gate, up, limit):
    return silu(gate, limit) * (up if limit is None else torch.where(up.abs() > limit, limit * up.sign().detach(), up))


def fused_swiglu(x, w_gate, w_up, b_gate, b_up, limit):
    return swiglu(functional.linear(x, w_gate.T, b_gate), functional.linear(x, w_up.T, b_up), limit)


@pytest.mark.parametrize("limit", [None, 1.5])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 2e-5)], ids=str)
@pytest.mark.parametrize("formula", [silu, swiglu, fused_swiglu], ids=lambda formula: formula.__name__)
def test_golden_and_its_backward(formula, dtype, tolerance, limit):
    cases, random = cases_of(formula.__name__), Random(dtype, torch.device("cpu"))
    arguments = cases.inputs({"m": 19, "k": 23, "n": 29}, random)
    leaves = {name: value.detach().double().requires_grad_() for name, value in arguments.items()}
    y, dy = formula(**leaves, limit=limit), random.normal(19, 29)
    want = {"y": y, **dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), dy.double()), strict=True))}

    got = {"y": cases.golden(**arguments, limit=limit), **cases.golden_backward(dy, **arguments, limit=limit)}

    assert {value.dtype for value in got.values()} == {torch.promote_types(dtype, torch.float32)}
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, check_dtype=False)


def test_known_values():
    gate, up = torch.tensor([0.0, math.log(3), -math.log(3)]), torch.tensor([5.0, 2.0, 4.0])
    torch.testing.assert_close(golden.swiglu(gate, up), torch.tensor([0, 1.5, -1]) * math.log(3))


def test_saturated_gates():
    x = torch.tensor([100, 1e4, -100, -1e4])
    torch.testing.assert_close(golden.silu(x), x.relu(), rtol=0, atol=1e-30)
    torch.testing.assert_close(golden.silu_backward(torch.ones(4), x)["x"], (x > 0).float(), rtol=0, atol=1e-30)
