"""What the tests share: operators chosen by what their tables say, and ways to run, judge and lay out a trial."""

import contextlib
import dataclasses
import inspect

import pytest
import torch

from swiglu_kit import kernel_registry, outputs
from swiglu_kit.cases import Random
from swiglu_kit.tolerances import relative_l2

CPU = torch.device("cpu")


def cases_of(name):
    return kernel_registry.get_op(name).cases


def small(cases):
    """The cheapest ragged shape, with a few rows."""
    shapes = [{**shape, "m": 13} for shape in cases.ragged if shape["m"] > 1] or [cases.quick]
    return min(shapes, key=lambda shape: cases.work(shape, "forward", 2).bytes)


def sample(cases, target):
    """One shape for most tests, since each new one costs a compilation. On hardware it is one for the fast paths."""
    return small(cases) if target.device.type == "cpu" else {**cases.quick, "m": max(cases.quick["m"], 37)}


def example(cases):
    return cases.inputs(small(cases), Random(torch.bfloat16, CPU))


def differentiable(cases):
    return "backward" in cases.passes


def projects(cases):
    """It has floating-point weights."""
    return "w_gate" in example(cases)


def rows_are_free(cases):
    """It takes any floating-point rows: no routing or scales go with them."""
    arguments = example(cases)
    return all(arguments[name].dtype == torch.bfloat16 for name in cases.by_row) and "group_list" not in arguments


def takes_limit(cases):
    return "limit" in inspect.signature(cases.function).parameters


def operators(*conditions):
    """Parametrises `cases` over the operators that meet every condition."""
    chosen = [name for name in kernel_registry.names() if all(holds(cases_of(name)) for holds in conditions)]
    return pytest.mark.parametrize("cases", [cases_of(name) for name in chosen], ids=chosen)


def backends(*names):
    return pytest.mark.parametrize("target", names, indirect=True)


def dtype_for(target, dtype):
    if dtype == torch.bfloat16 and target.half != dtype:
        pytest.skip("Triton's interpreter truncates to BF16, where a GPU rounds")
    return dtype


def tensors_of(trial):
    return {name: value for name, value in trial.arguments.items() if isinstance(value, torch.Tensor)}


def with_biases(trial):
    """Gives each floating-point weight a bias, where the operator's table has none at this shape."""
    random = Random(trial.dtype, trial.device, seed=1)
    for name in sorted(trial.arguments.keys() & {"w_gate", "w_up", "w_down"}):
        trial.arguments.setdefault(f"b_{name[2:]}", random.normal(trial.arguments[name].shape[1], std=0.5))
    return trial


def step(trial, function=None, wanted=None, arrange_dy=lambda dy: dy):
    """Each pass's results from one call: a training step, where the operator has a backward."""
    function = function or trial.ours()
    if not differentiable(trial.cases):
        return {"forward": trial.forward(function)}
    leaves = {name: trial.arguments[name].detach().requires_grad_() for name in wanted or tensors_of(trial)}
    y = function(**(trial.arguments | leaves))
    gradients = torch.autograd.grad(y, list(leaves.values()), arrange_dy(trial.dy(y)))
    return {
        "forward": dict.fromkeys(trial.cases.outputs, y.detach()),
        "backward": dict(zip(leaves, gradients, strict=True)),
    }


def misses(trial, results):
    return [v for pass_, found in results.items() for v in trial.verdicts(pass_, found) if not v.passed]


def assert_right(trial, results=None):
    """The results are within the operator's tolerances. With none given, it runs training and inference."""
    if results is None:
        results = step(trial)
        if differentiable(trial.cases) and trial.backend != "ascend":  # there both are one kernel, and slow
            assert_right(trial, {"forward": trial.forward(trial.ours())})
    assert not (missed := misses(trial, results)), f"{trial.cases.name} at {trial.shape}: {missed}"


def assert_finite_and_near(trial, results):
    """For inputs so large that an absolute tolerance means nothing."""
    for pass_, found in results.items():
        for each in trial.comparisons(pass_, found):
            assert each.got.isfinite().all(), each.name
            assert relative_l2(each.got, each.want) <= 2**-7, each.name


def bits(tensor):
    return tensor.detach().view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize])


def assert_same_bits(got, want, where="result"):
    """Of two tensors, or of dictionaries of them at any depth."""
    if isinstance(want, dict):
        assert got.keys() == want.keys()
        for name in want:
            assert_same_bits(got[name], want[name], f"{where}.{name}")
    else:
        assert (got.dtype, got.shape) == (want.dtype, want.shape), where
        assert torch.equal(bits(got), bits(want)), f"{where}: {(bits(got) != bits(want)).sum()} elements differ"


def junk(like, *shape):
    """Bytes of all ones, which every float type reads as NaN."""
    size = torch.Size(shape).numel() * like.itemsize
    return torch.full((size,), 255, dtype=torch.uint8, device=like.device).view(like.dtype).view(shape)


def moved(tensor, room):
    bits(room).copy_(bits(tensor))
    return room


# The same values in other strides. Whatever lies between them is NaN, so a stray read shows.
LAYOUTS = {
    "transposed": lambda t: moved(t, junk(t, *t.shape[::-1]).permute(*range(t.dim())[::-1])),
    "chunked": lambda t: moved(t, junk(t, *t.shape[:-1], 2 * t.shape[-1]).chunk(2, -1)[1]),
    "sliced": lambda t: moved(t, junk(t, *t.shape[:-1], 2 * t.shape[-1] + 1)[..., 1::2]),
    "misaligned": lambda t: moved(t, junk(t, t.numel() + 2)[1:-1].view(t.shape)),
}


@contextlib.contextmanager
def row_tiles_of(cases, tile_m):
    """Every PyPTO kernel of the operator takes so many rows at a time, whatever it was tuned to."""
    with contextlib.ExitStack() as stack:
        for table in cases.tables:
            if table.backend == "ascend":
                stack.enter_context(table.forced(dataclasses.replace(table.kind(), tile_m=tile_m)))
        yield


@contextlib.contextmanager
def guarded_outputs(band=4096):
    """Puts a band of known bytes on each side of all that operators allocate, and checks them. Yields the shapes."""
    plain, bands, shapes = outputs.empty, [], []

    def empty(like, shape, dtype=None):
        inner = plain(like, shape, dtype)
        whole = inner.new_empty(inner.numel() + 2 * band)
        whole.view(torch.uint8).fill_(0x5A)
        bands.extend([whole[:band], whole[-band:]])
        shapes.append(tuple(shape))
        return moved(inner, inner.new_empty(0).set_(whole.untyped_storage(), band, inner.shape, inner.stride()))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(outputs, "empty", empty)
        yield shapes
    assert bands, "the operator allocated nothing through outputs.empty"
    assert all((each.view(torch.uint8) == 0x5A).all() for each in bands), "a kernel wrote outside its output"
