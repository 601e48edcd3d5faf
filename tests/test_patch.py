"""What users do to an MLP, before and after `patch`. Ours, `SwiGLUMLP`, has to bear the same."""

import copy
import functools
import inspect
import pickle
import runpy

import pytest
import torch
from fusion import assert_same, operators_run, patched_copy
from torch import nn
from torch.nn.utils import parametrizations, prune

from swiglu_kit import patch
from swiglu_kit.nn import SwiGLUMLP

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class LlamaStyle(nn.Module):
    def __init__(self, hidden=16, intermediate=40, bias=True):
        super().__init__()
        self.gate_proj, self.up_proj = nn.Linear(hidden, intermediate, bias), nn.Linear(hidden, intermediate, bias)
        self.down_proj, self.act_fn = nn.Linear(intermediate, hidden, bias), nn.SiLU()

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


@pytest.fixture
def original():
    torch.manual_seed(0)
    return LlamaStyle()


@pytest.fixture
def x():
    return 3 * torch.randn(2, 5, 16, generator=torch.Generator().manual_seed(1))


@pytest.fixture(params=["patched", "SwiGLUMLP"])
def ours(request, original):
    """Makes the original's twin."""

    def make(backend="torch", **options):
        if request.param == "patched":
            return patched_copy(original, backend=backend, **options)
        module = SwiGLUMLP(16, 40, bias=True, backend=backend, **options)
        module.load_state_dict(original.state_dict())
        return module

    return make


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Halving(torch.Tensor):
    """A weight that brings its own `linear`, as torchao's quantised ones do."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is not nn.functional.linear:
            return super().__torch_function__(function, types, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args) / 2


CHANGES = {
    "forward hook": lambda linear: linear.register_forward_hook(lambda _, args, y: y + 1),
    "pre-hook": lambda linear: linear.register_forward_pre_hook(lambda _, args: args[0] * 2),
    "backward hook": lambda linear: linear.register_full_backward_hook(lambda _, dx, dy: (dx[0] * 2,)),
    "backward pre-hook": lambda linear: linear.register_full_backward_pre_hook(lambda _, dy: (dy[0] * 2,)),
    "own forward": lambda linear: setattr(linear, "forward", lambda x: -nn.Linear.forward(linear, x)),
    "subclass": lambda linear: setattr(linear, "__class__", Doubled),
    "tensor subclass": lambda linear: linear._parameters.update(weight=linear.weight.detach().as_subclass(Halving)),
    "parametrised": parametrizations.weight_norm,
    "pruned": lambda linear: prune.l1_unstructured(linear, "weight", 0.5),
}


@pytest.mark.usefixtures("numbers_only")
def test_every_backend(target, ours, original, x):
    module = ours(target.backend).to(target.device)
    assert_same(module, original.to(target.device), x.to(target.device), runs="swiglu_mlp")


def test_an_accelerator_needs_no_keyword(accelerator, ours, original, x):
    module = ours(None).to(accelerator.device)
    assert_same(module, original.to(accelerator.device), x.to(accelerator.device), runs="swiglu_mlp")


def test_the_cpu_keeps_its_own_arithmetic(ours, original, x):
    assert torch.equal(ours(None).bfloat16()(x.bfloat16()), original.bfloat16()(x.bfloat16()))


@pytest.mark.parametrize("name", PROJECTIONS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_projection_changed_afterwards_is_called(ours, original, x, change, name):
    module = ours()
    module(x)
    for each in original, module:
        CHANGES[change](getattr(each, name))
    assert_same(module, original, x, runs="swiglu")


@pytest.mark.parametrize("change", CHANGES)
def test_a_projection_changed_beforehand_is_called(original, x, change):
    module = copy.deepcopy(original)
    for each in original, module:
        CHANGES[change](each.gate_proj)
    assert patch(module, backend="torch") == 1
    assert_same(module, original, x, runs="swiglu")


def test_a_removed_hook_brings_the_whole_kernel_back(ours, original, x):
    module = ours()
    with CHANGES["forward hook"](module.up_proj):
        module(x)
    assert_same(module, original, x, runs="swiglu_mlp")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("patch_first", [False, True])
def test_int8_projections(original, x, patch_first):
    def quantised(module):
        return torch.ao.quantization.quantize_dynamic(module, {nn.Linear})

    module = quantised(patched_copy(original)) if patch_first else patched_copy(quantised(original))
    with operators_run() as counts:
        y = module(x)
    assert counts == {"swiglu": 1}
    torch.testing.assert_close(y, quantised(original)(x))


@pytest.mark.parametrize("change", ["replaced", "function", "hooked"])
def test_an_activation_changed_afterwards_is_called(original, x, change):
    module = patched_copy(original)
    for each in original, module:
        if change == "hooked":
            CHANGES["forward hook"](each.act_fn)
        else:
            del each.act_fn
            each.act_fn = nn.GELU() if change == "replaced" else torch.tanh
    assert_same(module, original, x, runs=None)


@pytest.mark.parametrize(("kind", "runs"), [(LlamaStyle, None), (nn.SiLU, None), (nn.Linear, "swiglu")])
def test_a_forward_replaced_on_its_class_afterwards_is_called(original, x, kind, runs, monkeypatch):
    module, forward = patched_copy(original), kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, x: forward(self, x) / 2)
    assert_same(module, original, x, runs)
    assert_same(copy.deepcopy(module), original, x, runs)


def test_a_linear_forward_replaced_before_our_import_is_called(original, x, monkeypatch):
    forward = nn.Linear.forward
    monkeypatch.setattr(nn.Linear, "forward", functools.wraps(forward)(lambda self, x: forward(self, x) / 2))
    module = runpy.run_path(inspect.getfile(SwiGLUMLP))["SwiGLUMLP"](16, 40, bias=True, backend="torch")
    module.load_state_dict(original.state_dict())
    assert_same(module, original, x, runs="swiglu")


def test_its_own_forward_left_on_the_instance(original, x):
    """As Accelerate leaves a module whose hook it has removed."""
    original.forward = original.forward
    assert_same(patched_copy(original), original, x, runs="swiglu_mlp")


def test_global_hooks_fire(ours, x):
    module, called = ours(), []
    with nn.modules.module.register_module_forward_hook(lambda each, args, y: called.append(each)):
        module(x)
    assert {getattr(module, name) for name in PROJECTIONS} < set(called)


def test_the_module_stays_itself(original, x):
    before, y = dict(original.state_dict(keep_vars=True)), original(x)
    text, signature = repr(original), inspect.signature(original.forward)
    assert patch(original, backend="torch") == 1
    after = original.state_dict(keep_vars=True)
    assert list(after) == list(before) and all(after[name] is before[name] for name in before)
    assert isinstance(original, LlamaStyle)
    assert (repr(original), inspect.signature(original.forward)) == (text, signature)
    torch.testing.assert_close(original(x=x), y)
    for other in LlamaStyle(), type(original)():
        with operators_run() as counts:
            other(x)
        assert not counts


def test_patching_twice_only_changes_the_options(original, x):
    module = patched_copy(original, backend=None)
    kind = type(module)
    assert patch(module, backend="torch") == 0 and type(module) is kind
    assert_same(module, original, x, runs="swiglu_mlp")


def test_recompute_saves_nothing_of_the_inner_width(ours, x):
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape) or t, lambda t: t):
        ours(recompute=True)(x)
    assert shapes and (10, 40) not in shapes


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_is_fused_and_has_its_own_weights(ours, original, x, clone):
    module = ours()
    twin = clone(module)
    nn.init.zeros_(module.down_proj.weight)
    assert_same(twin, original, x, runs="swiglu_mlp")


def test_built_on_the_meta_device(original, x):
    with torch.device("meta"):
        module = LlamaStyle()
        assert patch(module, backend="torch") == 1
        assert module(torch.empty(3, 16)).shape == (3, 16)
    module.load_state_dict(original.state_dict(), assign=True)
    assert_same(module, original, x, runs="swiglu_mlp")


def test_float64_is_left_to_torch(ours, original, x):
    assert_same(ours().double(), original.double(), x.double(), runs=None)


def test_function_transforms(ours, original, x):
    torch.testing.assert_close(torch.func.jacrev(ours())(x[0, 0]), torch.func.jacrev(original)(x[0, 0]))


@pytest.mark.parametrize(("backend", "hooked", "runs"), [(None, False, 0), ("torch", False, 1), ("torch", True, 1)])
def test_compiles_to_one_graph(ours, original, x, backend, hooked, runs):
    module, graphs = ours(backend), []
    for each in (original, module) if hooked else ():
        CHANGES["forward hook"](each.up_proj)

    def compiler(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    torch.compile(module, fullgraph=True, dynamic=True, backend=compiler)(x).square().sum().backward()
    original(x).square().sum().backward()
    assert [code.count("torch.ops.swiglu_kit") for code in graphs] == [runs]
    torch.testing.assert_close(module.gate_proj.weight.grad, original.gate_proj.weight.grad, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backend", [None, "torch"])
def test_the_modules_limit(original, x, backend):
    module = SwiGLUMLP(16, 40, bias=True, limit=1, backend=backend)
    module.load_state_dict(original.state_dict())
    gate, up = original.gate_proj(x).clamp(max=1), original.up_proj(x).clamp(-1, 1)
    want = original.down_proj(original.act_fn(gate) * up)
    torch.testing.assert_close(module(x), want)
    module.down_proj.register_forward_hook(lambda *_: None)
    torch.testing.assert_close(module(x), want)


def test_generating_under_autocast_leaves_fp32_weights_to_its_cache(original, x):
    module = patched_copy(original)
    with torch.no_grad(), torch.autocast("cpu"), operators_run() as counts:
        got, want = module(x), original(x)
    assert counts == {"swiglu": 1}
    torch.testing.assert_close(got, want, rtol=2**-6, atol=2**-6)
