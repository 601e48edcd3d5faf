"""Finds the faults that a case could not catch, by judging results that are wrong on purpose."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from swiglu_kit.arguments import FLOATS
from swiglu_kit.tolerances import Comparison, relative_l2
from swiglu_kit.tools.trial import Results, Trial

_DERIVATIVE_L2 = 1e-3  # far above FP32's rounding, and far below the gap between two activations' slopes
# What each function of an activation tends to for a large gate, where exp is that of -gate.
_SATURATED: dict[str, Callable[[Tensor], Tensor]] = {
    "exp": torch.zeros_like,
    **dict.fromkeys(("sigmoid", "tanh", "erf"), torch.ones_like),
    **dict.fromkeys(("silu", "gelu", "relu"), torch.clone),
}


class _NoActivation(TorchFunctionMode):
    acted = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and (saturated := _SATURATED.get(getattr(func, "__name__", ""))):
            self.acted = True
            return saturated(args[0])
        return func(*args, **kwargs or {})


def warnings(trial: Trial, pass_: str) -> list[str]:
    """For a pass whose results the trial has judged."""
    stand_ins = {name: torch.empty(0, dtype=dtype) for name, dtype in trial.result_dtypes[pass_].items()}
    comparisons = trial.comparisons(pass_, stand_ins)

    def passes(c: Comparison, wrong: Tensor) -> bool:
        return trial.judge(pass_, replace(c, got=wrong.to(c.got.dtype)), locate=False).passed

    found = []
    for c in comparisons:
        if share := c.want.is_floating_point() and 1 - c.want.to(c.got.dtype).float().isfinite().float().mean().item():
            found.append(f"{share:.2%} of the golden's {c.name} is NaN or too large, and there any such value passes")
        if fault := next((fault for fault, wrong in _wrong_outputs(c) if passes(c, wrong)), None):
            found.append(f"{fault} would pass: tighten its tolerance, or give inputs that vary at a scale near 1")
    if found:
        return found  # all else would pass too
    if pass_ == "backward":
        return _stale_derivative(trial, comparisons)
    with contextlib.suppress(Exception):  # a designer's golden may refuse the made-up inputs
        for fault, results in _wrong_kernels(trial):
            if all(passes(c, results[c.name]) for c in comparisons):
                found.append(f"a kernel that {fault} would pass: give inputs of both signs, at a scale near 1")
    return found


def _wrong_outputs(c: Comparison) -> Iterator[tuple[str, Tensor]]:
    yield f"an all-zero {c.name}", torch.zeros_like(c.want)
    if c.want.is_floating_point():
        yield f"{c.name} times 1.25", c.want.float() * 1.25
    for axis, name in ((0, "rows"), (-1, "columns"))[: c.want.dim()]:
        if c.want.shape[axis] > 1:
            yield f"{c.name} with its {name if c.want.dim() > 1 else 'elements'} shifted by one", c.want.roll(1, axis)


def _changed(trial: Trial, arguments: dict[str, Tensor]) -> Trial:
    other = copy.copy(trial)
    other.arguments = trial.arguments | arguments
    return other


def _floats(trial: Trial) -> dict[str, Tensor]:
    return {name: v for name, v in trial.arguments.items() if isinstance(v, Tensor) and v.dtype in FLOATS}


def _wrong_kernels(trial: Trial) -> Iterator[tuple[str, Results]]:
    """What the golden gives with each of the usual slips."""
    with _NoActivation() as mode:
        linear = trial.golden("forward")
    if mode.acted:
        yield "leaves out the activation", linear
    floats = _floats(trial)
    for name, tensor in floats.items():
        yield f"ignores {name}", _changed(trial, {name: torch.zeros_like(tensor)}).golden("forward")
    for (first, one), (second, other) in itertools.pairwise(floats.items()):
        if one.shape == other.shape and "gate" in first:  # other pairs may commute, as the terms of a sum do
            yield f"swaps {first} and {second}", _changed(trial, {first: other, second: one}).golden("forward")


def _stale_derivative(trial: Trial, comparisons: list[Comparison]) -> list[str]:
    """A backward kernel and its golden that were both left behind by a new forward agree with one another."""
    widened = _changed(trial, {name: tensor.float() for name, tensor in _floats(trial).items()})
    try:
        gradients = widened.run("backward", trial.cases.golden)
    except (RuntimeError, ValueError):  # autograd cannot follow this golden
        return []
    stale = [
        c.name
        for c, gradient in zip(comparisons, gradients.values(), strict=True)
        if gradient.isfinite().all() and relative_l2(c.want.float(), gradient) > _DERIVATIVE_L2
    ]
    message = "golden_backward is not the derivative of golden (autograd gives other {}), so a wrong backward can pass"
    return [message.format(", ".join(stale))] if stale else []
