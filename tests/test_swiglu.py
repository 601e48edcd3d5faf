"""`silu` and `swiglu`, forward and backward, on every backend of the host."""

import pytest
import torch
from support import (
    assert_right,
    assert_same_bits,
    backends,
    cases_of,
    dtype_for,
    guarded_outputs,
    row_tiles_of,
    sample,
    step,
)

from swiglu_kit import kernel_registry, silu, swiglu
from swiglu_kit.arguments import FLOATS

SWIGLU, SILU = cases_of("swiglu"), cases_of("silu")
both = pytest.mark.parametrize("cases", [SWIGLU, SILU], ids=["swiglu", "silu"])
variants = pytest.mark.parametrize("variant", ["A", "B"])
pytestmark = pytest.mark.usefixtures("numbers_only")


@backends("ascend", "triton")
@both
def test_reference_shape(whole_device, cases):
    trial = whole_device.trial(cases, cases.reference)
    assert_right(trial)
    assert_right(trial, {"forward": trial.forward(trial.ours(variant="B"))})


@pytest.mark.parametrize(("shape", "dtype"), list(zip(SWIGLU.ragged, FLOATS, strict=True)), ids=str)
@both
def test_ragged_shapes_in_each_dtype(target, cases, shape, dtype):
    trial = target.trial(cases, shape, target.half if dtype == torch.bfloat16 else dtype)
    results = step(trial)
    assert {tensor.dtype for found in results.values() for tensor in found.values()} == {trial.dtype}
    assert_right(trial, results)
    assert_right(trial, {"forward": trial.forward(trial.ours(variant="B"))})


@variants
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_forward_is_forward_fp32_cast_once(target, dtype, variant):
    op, arguments = kernel_registry.get_op("swiglu"), target.trial(SWIGLU, SWIGLU.ragged[1], dtype).arguments
    keywords = {"variant": variant, "backend": target.backend}
    dtype_for(target, dtype)
    wide = op.forward_fp32(**arguments, **keywords)
    assert wide.dtype == torch.float32
    assert_same_bits(op.forward(**arguments, **keywords), wide.to(dtype))


@variants
@both
def test_a_rows_bits_do_not_depend_on_the_batch(target, cases, variant):
    """In FP32, where no final rounding hides a difference."""
    trial = target.trial(cases, {"m": 67, "n": 1003}, torch.float32)
    function = trial.ours(variant=variant)
    whole = function(**trial.arguments)
    for rows in slice(66, 67), slice(3, 20):
        assert_same_bits(
            function(**{name: value[rows].clone() for name, value in trial.arguments.items()}), whole[rows]
        )


def test_a_rows_bits_do_not_depend_on_padding(target):
    trial = target.trial(SWIGLU, {"m": 67, "n": 1003}, torch.float32)
    padded = {name: torch.nn.functional.pad(value, (0, 21, 0, 5)) for name, value in trial.arguments.items()}
    assert_same_bits(trial.ours()(**padded)[:67, :1003], trial.ours()(**trial.arguments))


@variants
def test_saturated_gates_are_the_gate_or_zero(target, variant):
    x = torch.tensor([[100, 1e4, -100, -1e4]], dtype=target.half, device=target.device, requires_grad=True)
    y = silu(x, variant=variant, backend=target.backend)
    y.backward(torch.ones_like(y))
    torch.testing.assert_close(y, x.relu(), rtol=0, atol=1e-30)
    torch.testing.assert_close(x.grad, (x > 0).to(x.dtype), rtol=0, atol=1e-30)


@variants
def test_limit_clamps_and_stops_the_gradient(target, variant):
    """A value on the limit is not clamped, as in `torch.clamp`; a gate has no lower limit."""
    values = [[9, 7, -9, 1, 1, 1], [1, 1, 1, 9, -9, -7]]
    gate, up = (torch.tensor([row], dtype=target.half, device=target.device, requires_grad=True) for row in values)
    y = swiglu(gate, up, limit=7.0, variant=variant, backend=target.backend)
    y.backward(torch.ones_like(y))
    want = torch.nn.functional.silu(torch.tensor([[7.0, 7, -9, 1, 1, 1]])) * torch.tensor([1, 1, 1, 7, -7, -7])
    torch.testing.assert_close(y.float().cpu(), want, rtol=2**-7, atol=0)
    assert (gate.grad == 0).tolist() == [[True, False, False, False, False, False]]
    assert (up.grad == 0).tolist() == [[False, False, False, True, True, False]]


def test_the_first_half_of_a_packed_activation_is_the_gate(target):
    trial = target.trial(SWIGLU, sample(SWIGLU, target))
    gate, up = torch.cat([trial.arguments["gate"], trial.arguments["up"]], -1).chunk(2, -1)
    assert_right(trial, {"forward": {"y": swiglu(gate, up, backend=target.backend)}})


@backends("ascend")
@pytest.mark.parametrize("m", [1, 127, 2 * 128 + 3])
def test_variant_b_with_rows_that_fill_no_last_tile(target, m):
    trial = target.trial(SWIGLU, {"m": m, "n": 40})
    with row_tiles_of(SWIGLU, 128), guarded_outputs():
        assert_right(trial, {"forward": trial.forward(trial.ours(variant="B"))})


@backends("triton", "torch")
@pytest.mark.parametrize("shape", [(), (64,), (3, 0)], ids=str)
def test_any_number_of_dimensions(target, shape):
    gate = torch.full(shape, 2.0, device=target.device, requires_grad=True)
    y = swiglu(gate, torch.full_like(gate, 3.0), backend=target.backend)
    y.sum().backward()
    torch.testing.assert_close(y, torch.full_like(gate, 5.284782))
    torch.testing.assert_close(gate.grad, torch.full_like(gate, 3.272353))


def test_there_is_no_broadcasting():
    with pytest.raises(ValueError, match=r"up is \[1, 8\] but gate is \[4, 8\]"):
        swiglu(torch.ones(4, 8), torch.ones(1, 8))


def test_an_unknown_variant_gets_the_known_ones():
    with pytest.raises(ValueError, match="variant is 'C'; it must be one of 'A', 'B'"):
        silu(torch.ones(4), variant="C")


def test_the_registry():
    op, gate, up = kernel_registry.get_op("swiglu"), torch.tensor([1.0, -2.0]), torch.tensor([3.0, 0.5])
    assert_same_bits(op(gate, up), swiglu(gate, up))
    with pytest.raises(ValueError, match=r"no operator 'geglu'.*fused_swiglu.*silu"):
        kernel_registry.get_op("geglu")
