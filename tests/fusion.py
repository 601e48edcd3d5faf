"""Sees which of our operators a module runs, for the tests of modules and patched models."""

import collections
import contextlib
import copy

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from swiglu_kit import patch


@contextlib.contextmanager
def operators_run():
    """Yields the count of calls to each of our operators, by name."""
    counts = collections.Counter()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "swiglu_kit":
                counts[operator.name().partition("::")[2]] += 1
            return operator(*args, **(kwargs or {}))

    with Counting():
        yield counts


def patched_copy(module, count=1, backend="torch", **options):
    """The torch backend by name takes the same route as a GPU's kernels do."""
    twin = copy.deepcopy(module)
    assert patch(twin, backend=backend, **options) == count
    return twin


def gradients(module):
    return {name: parameter.grad for name, parameter in module.named_parameters() if parameter.requires_grad}


def assert_same(got, want, x, runs):
    """Both modules give the same output and gradients, and `got`'s forward runs this operator (None: none of ours)."""
    results = []
    for module in want, got:
        torch.manual_seed(0)
        module.zero_grad()
        leaf = x.clone().requires_grad_()
        with operators_run() as counts:
            y = module(leaf)
        y.backward(torch.randn_like(y))
        results.append((y, leaf.grad, gradients(module)))
    assert counts == ({runs: 1} if runs else {})
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-4)
