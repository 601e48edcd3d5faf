"""Which modules `patch` takes, and which it leaves alone."""

import pytest
import torch
import torch.nn.functional as F
from fusion import assert_same, patched_copy
from torch import nn

from swiglu_kit import patch
from swiglu_kit.nn import SwiGLUMLP

SEEN = []


class Swish(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(x)


class QuickGelu(nn.SiLU):
    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


class Parts(nn.Module):
    """Children whose names say nothing of their jobs."""

    def __init__(self, act=None):
        super().__init__()
        self.a, self.b, self.both, self.c = nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(8, 24), nn.Linear(12, 8)
        self.act, self.norm, self.drop = act or nn.SiLU(), nn.LayerNorm(12), nn.Dropout(0.0)
        self.limit, self.scale, self.last = 0.5, 1.0, None


def build(forward, act=None):
    torch.manual_seed(0)
    return type("Block", (Parts,), {"forward": forward})(act)


def plain(self, x):
    return self.c(self.act(self.a(x)) * self.b(x))


def merged(self, x):
    gate, up = self.both(x).chunk(2, dim=-1)
    return self.c(up * self.act(gate))


def merged_up_first(self, x):
    up, gate = torch.chunk(self.both(x), 2, -1)
    return self.c(self.act(gate) * up)


def clamped(self, x):
    gate, up = self.a(x), self.b(x)
    if self.limit is not None:
        gate, up = gate.clamp(max=self.limit), torch.clamp(up, -self.limit, self.limit)
    return self.c(self.act(gate) * up)


def stores(self, x):
    self.last = self.act(self.a(x)) * self.b(x)
    return self.c(self.last)


def logs(self, x):
    SEEN.append(x)
    return self.c(self.act(self.a(x)) * self.b(x))


def calls_a_spare(self, x):
    self.both(x)
    return self.c(self.act(self.a(x)) * self.b(x))


def differs_in_eval(self, x):
    return self.c(self.act(self.a(x)) * self.b(x)) if self.training else x


def splits_rows(self, x):
    gate, up = self.a(x).chunk(2)
    return self.c(self.act(gate) * up)


TAKEN = {
    "separate": (plain,),
    "up first": (lambda self, x: self.c(self.a(x) * self.act(self.b(x))),),
    "functional": (lambda self, x: self.c(F.silu(self.a(x)) * self.b(x)),),
    "spelt out": (plain, Swish()),
    "in place": (plain, nn.SiLU(inplace=True)),
    "function as attribute": (plain, F.silu),
    "merged": (merged,),
    "merged, up first": (merged_up_first,),
    "clamped": (clamped,),
}
LEFT = {
    "gelu": (plain, nn.GELU()),
    "gelu function": (plain, F.gelu),
    "sigmoid": (plain, nn.Sigmoid()),
    "subclass of SiLU": (plain, QuickGelu()),
    "not gated": (lambda self, x: self.c(self.act(self.a(x))),),
    "scaled gate": (lambda self, x: self.c(self.act(self.a(x) * self.scale) * self.b(x)),),
    "scaled output": (lambda self, x: self.c(self.act(self.a(x)) * self.b(x)) * self.scale,),
    "dropout": (lambda self, x: self.c(self.drop(self.act(self.a(x)) * self.b(x))),),
    "norm": (lambda self, x: self.c(self.norm(self.act(self.a(x)) * self.b(x))),),
    "residual": (lambda self, x: x + self.c(self.act(self.a(x)) * self.b(x)),),
    "gate alone clamped": (lambda self, x: self.c(self.act(self.a(x).clamp(max=1)) * self.b(x)),),
    "clamp after the activation": (lambda self, x: self.c(self.act(self.a(x)).clamp(max=1) * self.b(x).clamp(-1, 1)),),
    "second argument": (lambda self, x, mask: self.c(self.act(self.a(x)) * self.b(x)),),
    "decorated": (torch.no_grad()(plain),),
    **{forward.__name__: (forward,) for forward in (stores, logs, calls_a_spare, differs_in_eval, splits_rows)},
}


@pytest.mark.parametrize("name", TAKEN)
def test_taken(name):
    module = build(*TAKEN[name])
    assert_same(patched_copy(module), module, 2 * torch.randn(2, 3, 8), runs="swiglu_mlp")


@pytest.mark.parametrize("name", LEFT)
def test_left_alone(name):
    module = build(*LEFT[name])
    kind = type(module)
    assert patch(module) == 0
    assert type(module) is kind and module.last is None and not SEEN


def test_a_setting_changed_after_the_patch_counts():
    module = build(clamped)
    patched = patched_copy(module)
    module.limit = patched.limit = None
    assert_same(patched, module, 2 * torch.randn(5, 8), runs=None)
    assert patch(patched, backend="torch") == 0
    assert_same(patched, module, 2 * torch.randn(5, 8), runs="swiglu_mlp")


def test_an_up_that_broadcasts_still_does():
    module = build(plain)
    module.b = nn.Linear(8, 1)
    assert_same(patched_copy(module), module, torch.randn(5, 8), runs=None)


def test_a_forward_that_someone_else_replaced_is_kept():
    module = build(plain)
    module.forward = lambda x: x
    assert patch(module) == 0


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_our_own_and_scripted_modules_are_left():
    assert patch(nn.Sequential(SwiGLUMLP(8, 12), torch.jit.script(nn.Linear(8, 8)))) == 0


def test_bad_arguments():
    with pytest.raises(TypeError, match="model is a str"):
        patch("meta-llama/Llama-3.2-1B")
    with pytest.raises(ValueError, match="backend is 'cuda'"):
        patch(build(plain), backend="cuda")
