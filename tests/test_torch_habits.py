"""What PyTorch users do to any operator."""

import functools

import pytest
import torch
from support import (
    assert_right,
    assert_same_bits,
    backends,
    bits,
    differentiable,
    guarded_outputs,
    junk,
    moved,
    operators,
    projects,
    rows_are_free,
    sample,
    small,
    step,
    tensors_of,
)
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from swiglu_kit import quantize_int8, swiglu

pytestmark = pytest.mark.usefixtures("numbers_only")


def resident(target, cases, seed=0):
    """A trial whose routing, if it has any, is on the device too."""
    trial = target.trial(cases, sample(cases, target), seed=seed)
    trial.arguments = {name: torch.as_tensor(value, device=target.device) for name, value in trial.arguments.items()}
    return trial


@operators()
def test_calls_are_pure_and_repeatable(target, cases):
    trial = target.trial(cases, sample(cases, target))
    before = {name: tensor.clone() for name, tensor in tensors_of(trial).items()}
    first = trial.forward(trial.ours())
    if differentiable(cases):
        leaves = {name: tensor.detach().requires_grad_() for name, tensor in tensors_of(trial).items()}
        y = trial.ours()(**leaves)
        dy = trial.dy(y).clone()
        once, again = (torch.autograd.grad(y, list(leaves.values()), dy, retain_graph=True) for _ in range(2))
        assert_same_bits(dict(enumerate(again)), dict(enumerate(once)), "second backward")
        assert_same_bits(dy, trial.dy(y), "grad_output")
    assert_same_bits(trial.forward(trial.ours()), first)
    assert_same_bits(tensors_of(trial), before, "arguments")


@pytest.mark.parametrize(
    ("target", "reentrant"),
    [("ascend", False), ("triton", False), ("torch", False), ("torch", True)],
    indirect=["target"],
)
@operators(differentiable)
def test_checkpointing_and_a_second_branch(target, cases, reentrant):
    trial = target.trial(cases, sample(cases, target))
    want = step(trial)["backward"]
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in trial.arguments.items()}
    shared = leaves[cases.by_row[0]]
    branch = shared * shared  # its backward runs after ours, and reads the same tensor
    y = checkpoint(trial.ours(), *leaves.values(), use_reentrant=reentrant)
    torch.autograd.backward([y, branch], [trial.dy(y), torch.ones_like(branch)])
    want[cases.by_row[0]] = want[cases.by_row[0]] + 2 * shared.detach()
    torch.testing.assert_close({name: leaf.grad for name, leaf in leaves.items()}, want, rtol=2**-6, atol=2**-6)


@pytest.mark.parametrize("which", [slice(1), slice(1, 2), slice(-1, None)], ids=["first", "second", "last"])
@operators(differentiable, lambda cases: cases.name != "silu")
def test_unwanted_gradients_get_no_memory(target, cases, which):
    trial = target.trial(cases, sample(cases, target))
    wanted = list(trial.arguments)[which]
    with guarded_outputs() as allocated:
        results = step(trial, wanted=wanted)
    assert_right(trial, results)
    if projects(cases) and not wanted[0].startswith("w_"):
        assert not {tuple(tensor.shape) for name, tensor in trial.arguments.items() if name[:2] == "w_"} & {*allocated}
    elif not projects(cases):
        assert allocated.count(tuple(results["forward"]["y"].shape)) == 2  # y and one gradient


@backends("ascend")
@operators(projects)
def test_frozen_weights_launch_fewer_kernels(target, cases, numbers_only):
    trial = target.trial(cases, small(cases))
    step(trial, wanted=["x"])
    assert numbers_only
    assert not [launch for launch in numbers_only if any(name.startswith("dw") for name in launch.tensors)]


@operators(differentiable)
def test_second_derivatives_are_an_error_not_zeros(target, cases):
    trial = target.trial(cases, sample(cases, target))
    x = trial.arguments[cases.by_row[0]].requires_grad_()
    y = trial.ours()(**trial.arguments)
    (dx,) = torch.autograd.grad(y, x, trial.dy(y), create_graph=True)
    with pytest.raises(RuntimeError, match="swiglu"):
        (dx.sum() + x.sum()).backward()


@operators(rows_are_free)
def test_forward_mode_is_an_error_not_zeros(target, cases):
    trial = target.trial(cases, sample(cases, target))
    name = cases.by_row[0]

    def function(x):
        return trial.ours()(**(trial.arguments | {name: x}))

    x = trial.arguments[name]
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(function, (x,), (torch.ones_like(x),))
    with forward_ad.dual_level():
        with pytest.raises(NotImplementedError, match="forward-mode"):
            function(forward_ad.make_dual(x, torch.ones_like(x)))
        assert_right(trial, {"forward": trial.forward(trial.ours())})  # no tangent, so nothing is lost


@operators(projects)
def test_autocast_with_fp32_parameters(target, cases):
    trial = target.trial(cases, sample(cases, target))
    want = step(trial)
    trial.arguments = {name: tensor.float() for name, tensor in trial.arguments.items()}
    got = step(trial, torch.autocast(target.device.type, target.half)(trial.ours()))
    assert_same_bits(got["forward"], want["forward"])
    assert_same_bits(got["backward"], {name: gradient.float() for name, gradient in want["backward"].items()})


@operators()
def test_inference_mode_and_autocast_change_nothing(target, cases):
    trial = target.trial(cases, sample(cases, target))
    want = trial.forward(trial.ours())
    with torch.inference_mode(), torch.autocast(target.device.type, target.half):
        trial.arguments |= {name: tensor.clone() for name, tensor in tensors_of(trial).items()}
        assert_same_bits(trial.forward(trial.ours()), want)


@operators()
def test_tensors_updated_in_place_are_read_again(target, cases):
    """Through `.data`, as some optimisers do, which leaves the version counter alone."""
    trial, other = (target.trial(cases, sample(cases, target), seed=seed) for seed in (0, 1))
    trial.forward(trial.ours())
    for name, tensor in tensors_of(trial).items():
        bits(tensor.data).copy_(bits(other.arguments[name]))
    assert_right(trial, {"forward": trial.forward(trial.ours())})


@operators()
def test_compile_with_a_full_graph_and_dynamic_rows(target, cases):
    if target.interpreted:
        pytest.skip("tracing never enters a backend, so the torch backend covers this on the CPU")
    torch.compiler.reset()
    compiler = "inductor" if target.device.type == "cuda" else "aot_eager"
    function = functools.partial(cases.function, backend=target.backend)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=compiler)
    for rows in 45, 53:
        trial = target.trial(cases, {**sample(cases, target), "m": rows})
        with torch._dynamo.config.patch(error_on_recompile=rows == 53 and rows_are_free(cases)):
            assert_same_bits(step(trial, compiled), step(trial))


@backends("torch")
@operators(differentiable)
def test_only_compiled_inference_leaves_out_autograd(target, cases):
    trial, graphs = target.trial(cases, small(cases)), []
    torch.compiler.reset()
    compiled = torch.compile(cases.function, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_same_bits(trial.forward(compiled), trial.forward(trial.ours()))
    assert_same_bits(step(trial, compiled), step(trial))
    assert ["_inference" in graph.code for graph in graphs] == [True, False]

    class Wrapper(torch.nn.Module):
        def forward(self, arguments):
            return cases.function(**arguments)

    with torch.no_grad():
        exported = torch.export.export(Wrapper(), (trial.arguments,)).module()
    assert_right(trial, step(trial, lambda **arguments: exported(arguments)))


def test_compiling_keeps_the_gradient_of_an_input_written_through_a_view():
    def function(part):
        whole = torch.zeros(4, 8)
        whole[:2].copy_(part)
        return swiglu(whole, whole).sum() + part.sum()

    part = torch.ones(2, 8, requires_grad=True)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(each(part), part) for each in (compiled, function)))


@operators()
def test_opcheck(target, cases):
    if target.interpreted:
        pytest.skip("it runs each operator a dozen times, which is left to hardware")
    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            if operator.namespace == "swiglu_kit":
                calls.append((operator, arguments))
            return operator(*arguments, **(keywords or {}))

    with Recorder():
        trial = target.trial(cases, small(cases))
        step(trial)
        if "w13" in trial.arguments:
            quantize_int8(trial.arguments["x"], 1, backend=target.backend)
    assert len(calls) >= len(cases.passes)
    for operator, arguments in calls:
        forward = "backward" not in operator.name()
        leaves = [
            a.detach().requires_grad_(forward and a.requires_grad) if torch.is_tensor(a) else a for a in arguments
        ]
        checks = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
        if not any(torch.is_tensor(a) and a.is_floating_point() and a.itemsize == 1 for a in arguments):
            checks.append("test_schema")  # it does arithmetic on the inputs, which PyTorch lacks for FP8
        torch.library.opcheck(operator, tuple(leaves), test_utils=checks)


@backends("triton")
@operators()
def test_cuda_graphs(accelerator, cases):
    trial, other = resident(accelerator, cases), resident(accelerator, cases, seed=1)
    step(trial)  # compiles, and draws dy
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(trial)
    for name, tensor in trial.arguments.items():
        moved(other.arguments[name], tensor)
    for _ in range(2):  # a counter or a sum that one replay leaves behind would spoil the next
        graph.replay()
    assert_same_bits(captured, step(trial))


@backends("triton")
@operators()
def test_a_side_stream(accelerator, cases):
    """The inputs arrive late on that stream, so a kernel on any other would read NaN."""
    trial = resident(accelerator, cases)
    want, values = step(trial), trial.arguments
    trial.arguments = {name: junk(tensor, *tensor.shape) for name, tensor in values.items()}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        for name, tensor in values.items():
            moved(tensor, trial.arguments[name])
        got = step(trial)
    torch.cuda.synchronize()
    assert_same_bits(got, want)


@backends("ascend", "triton")
@operators()
def test_a_device_that_is_not_the_current_one(accelerator, cases):
    module = torch.get_device_module(accelerator.device)
    if module.device_count() < 2:
        pytest.skip("needs two devices")
    second = type(accelerator)(accelerator.backend, torch.device(accelerator.device.type, 1))
    assert_right(second.trial(cases, sample(cases, second)))
    assert module.current_device() == 0
