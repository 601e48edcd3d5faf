"""Shapes, layouts and bad arguments, on every operator and backend that they apply to."""

import itertools

import pytest
import torch
from support import (
    LAYOUTS,
    assert_right,
    backends,
    bits,
    cases_of,
    differentiable,
    example,
    guarded_outputs,
    moved,
    operators,
    projects,
    row_tiles_of,
    rows_are_free,
    sample,
    small,
    step,
    takes_limit,
    tensors_of,
    with_biases,
)

import swiglu_kit.backends

pytestmark = pytest.mark.usefixtures("numbers_only")


def reshape_rows(trial, *leading):
    for name in trial.cases.by_row:
        trial.arguments[name] = trial.arguments[name].unflatten(0, leading)


@pytest.mark.parametrize("leading", [(0,), (2, 0)], ids=str)
@operators()
def test_zero_rows(target, cases, leading):
    trial = target.trial(cases, {**small(cases), "m": 0})
    widths = {name: want.shape[1:] for name, want in trial.golden("forward").items()}
    reshape_rows(trial, *leading)
    results = step(trial)
    assert {name: y.shape for name, y in results["forward"].items()} == {n: leading + w for n, w in widths.items()}
    for name, gradient in results.get("backward", {}).items():
        assert torch.equal(gradient, torch.zeros_like(trial.arguments[name])), name


@operators(rows_are_free)
def test_leading_dimensions_are_free(target, cases):
    """Here they are transposed, so that they cannot be merged in place."""
    trial = target.trial(cases, {**sample(cases, target), "m": 6})

    def batched(**arguments):
        rows = {name: arguments[name].unflatten(0, (2, 3)).transpose(0, 1) for name in cases.by_row}
        y = trial.ours()(**(arguments | rows))
        assert y.shape[:-1] == (3, 2)
        return y.transpose(0, 1).flatten(0, 1)

    assert_right(trial, step(trial, batched))


@backends("triton")
@pytest.mark.parametrize("rows", [1, 15, 17, 63, 65, 127, 129])
@operators()
def test_triton_tails_are_written_and_nothing_beyond(target, cases, rows):
    if target.interpreted and rows in (63, 65):
        pytest.skip("left to a GPU, for time")
    shapes = [small(cases)] if target.interpreted or rows != 129 else [small(cases), sample(cases, target)]
    for shape in shapes:
        with guarded_outputs():
            assert_right(target.trial(cases, {**shape, "m": rows}))


@backends("ascend")
@pytest.mark.parametrize("rows", [31, 33])
@operators()
def test_pypto_tails_are_written_and_nothing_beyond(target, cases, rows):
    with row_tiles_of(cases, 32), guarded_outputs():
        assert_right(target.trial(cases, {**small(cases), "m": rows}))


# PyPTO gets a dense copy of every strided layout from one launcher, so one of them tests it.
@pytest.mark.parametrize(
    ("target", "layout"),
    [("ascend", "transposed"), ("ascend", "misaligned"), *itertools.product(["triton", "torch"], LAYOUTS)],
    indirect=["target"],
)
@operators()
def test_strided_inputs_and_grad_output(target, cases, layout):
    trial = target.trial(cases, sample(cases, target))
    strided = {name: LAYOUTS[layout](tensor) for name, tensor in tensors_of(trial).items()}
    plain, trial.arguments = trial.arguments, trial.arguments | strided
    results = step(trial, arrange_dy=LAYOUTS[layout])
    trial.arguments = plain
    assert_right(trial, results)


@operators()
def test_expanded_inputs_and_grad_output(target, cases):
    trial = target.trial(cases, sample(cases, target))
    for name in {cases.by_row[-1], "w_up", "weight", "w2"} & trial.arguments.keys():
        trial.arguments[name] = trial.arguments[name][:1].expand_as(trial.arguments[name])
    # One value throughout is what y.sum().backward() sends.
    assert_right(trial, step(trial, arrange_dy=lambda dy: dy.fill_(0.5)[:1, :1].expand_as(dy)))


@pytest.mark.parametrize("kept", [(), ("b_gate",), ("b_up",)], ids=["none", "b_gate", "b_up"])
@operators(projects)
def test_biases_are_optional_and_may_be_rows(target, cases, kept):
    trial = with_biases(target.trial(cases, sample(cases, target)))
    biases = {name: trial.arguments.pop(name) for name in list(trial.arguments) if name.startswith("b_")}
    for name in kept:
        trial.arguments[name] = biases[name][None] if name == "b_up" else biases[name]
    assert_right(trial, step(trial))


@backends("ascend", "triton")
@operators(rows_are_free)
def test_more_than_2_to_the_31_elements(whole_device, cases):
    """Each dimension in turn is the wide one. Only the last rows are not zero, so a small golden judges them."""
    rows, total = 130, 2**31 // 1024 + 130

    def last_of_many(tensor):
        big = tensor.new_zeros(total, tensor.shape[1])
        big[-rows:] = tensor
        return big

    def run(trial):
        big = trial.arguments | {name: last_of_many(trial.arguments[name]) for name in cases.by_row}
        leaves = {name: big[name].detach().requires_grad_() for name in tensors_of(trial) if differentiable(cases)}
        y = trial.ours()(**(big | leaves))
        results = {"forward": dict.fromkeys(cases.outputs, y.detach()[-rows:].clone())}
        if leaves:
            dy = trial.dy(y[-rows:])
            y.untyped_storage().resize_(0)  # 4 GB that the backward does not read
            gradients = torch.autograd.grad(y, list(leaves.values()), last_of_many(dy))
            results["backward"] = {
                name: gradient[-rows:].clone() if name in cases.by_row else gradient
                for name, gradient in zip(leaves, gradients, strict=True)
            }
        return results

    for wide in sorted(cases.reference.keys() - {"m"}):
        trial = whole_device.trial(cases, {**dict.fromkeys(cases.reference, 64), wide: 1024, "m": rows})
        assert_right(trial, run(trial))


@backends("triton")
@pytest.mark.parametrize(("k", "n"), [(1024, 64), (64, 2048)], ids=["x", "q"])
def test_more_than_2_to_the_31_elements_in_the_grouped_matmul(whole_device, k, n):
    rows, total = 130, 2**31 // 1024 + 130
    trial = whole_device.trial(cases_of("gmm_swiglu_quant"), {"e": 2, "m": rows, "k": k, "n": n})
    big = dict(trial.arguments)
    for name in trial.cases.by_row:
        big[name] = bits(big[name]).new_zeros(total, *big[name].shape[1:]).view(big[name].dtype)
        moved(trial.arguments[name], big[name][-rows:])
    big["group_list"] = big["group_list"] + big["group_list"].new_tensor([total - rows, 0])
    q, scale = trial.ours()(**big)
    assert_right(trial, {"forward": {"q": q[-rows:], "scale": scale[-rows:]}})


@backends("triton")
@pytest.mark.parametrize("axis", [0, 1], ids=["rows", "columns"])
@operators(rows_are_free)
def test_strides_that_reach_past_2_to_the_31(whole_device, cases, axis):
    trial = whole_device.trial(cases, sample(cases, whole_device))
    plain = dict(trial.arguments)
    for name, tensor in tensors_of(trial).items():
        if tensor.dim() == 2:
            far = (2**31 // (tensor.shape[axis] - 1) // 64 + 1) * 64
            trial.arguments[name] = moved(
                tensor, tensor.new_empty_strided(tensor.shape, (1, far) if axis else (far, 1))
            )
    results = step(trial)
    trial.arguments = plain
    assert_right(trial, results)


@pytest.fixture
def no_kernel_runs(monkeypatch):
    monkeypatch.setattr(swiglu_kit.backends, "load", lambda *_: pytest.fail("a kernel was reached"))


SPOILERS = {
    "integer": lambda tensor: tensor.float().long(),
    "float64": lambda tensor: tensor.double(),
    "list": lambda tensor: [1.0],
    "device": lambda tensor: tensor.to("meta"),
    "width": lambda tensor: torch.cat([tensor, tensor], -1),
}


@pytest.mark.parametrize("fault", SPOILERS)
@operators()
def test_a_bad_tensor_is_refused_by_name(cases, fault, no_kernel_runs):
    arguments = example(cases)
    names = [name for name, value in arguments.items() if isinstance(value, torch.Tensor) and name != "group_list"]
    if len(names) == 1 and fault in ("device", "width"):
        pytest.skip("a lone argument has nothing to disagree with")
    for name in names:
        # A weight's width is free, so there the error names the next argument, which disagrees with it.
        culprit = "|".join(names) if fault == "width" else name
        with pytest.raises((TypeError, ValueError), match=rf"\b({culprit})\b"):
            cases.function(**(arguments | {name: SPOILERS[fault](arguments[name])}))


@operators(differentiable, lambda cases: len(example(cases)) > 1)
def test_mixed_dtypes_are_refused(cases, no_kernel_runs):
    arguments = example(cases)
    for name, tensor in arguments.items():
        with pytest.raises(TypeError, match=rf"\b{name} is torch.float16"):
            cases.function(**(arguments | {name: tensor.half()}))


@operators()
def test_an_unknown_backend_gets_the_known_ones(cases, no_kernel_runs):
    with pytest.raises(ValueError, match="backend is 'cuda'; it must be one of 'ascend', 'triton', 'torch'"):
        cases.function(**example(cases), backend="cuda")


@pytest.mark.parametrize("limit", [0, -7.0, float("nan"), "7", True, torch.tensor(7.0)], ids=repr)
@operators(takes_limit)
def test_a_bad_limit_is_refused(cases, limit, no_kernel_runs):
    with pytest.raises((TypeError, ValueError), match="limit is"):
        cases.function(**example(cases), limit=limit)
