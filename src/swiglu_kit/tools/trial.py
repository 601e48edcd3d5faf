"""One operator on one set of inputs: runs its passes, and judges their results against the golden's."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from swiglu_kit import faults, outputs
from swiglu_kit.cases import Cases, Random
from swiglu_kit.tiles import Shape
from swiglu_kit.tolerances import Comparison, Verdict, shares_of

Results = dict[str, Tensor]


def _located(function: Callable[..., Any]) -> str:
    code = getattr(getattr(function, "func", function), "__code__", None)
    return f"{code.co_name} (at {code.co_filename}:{code.co_firstlineno})" if code else repr(function)


def _check_call(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
    """Python's own error for a call that does not fit would name no line of a designer's folder."""
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError as error:
        raise ValueError(f"{_located(function)} does not take the cases' inputs: {error}") from None


class Trial:
    """`arguments` go to the operator, the golden and the peers alike; a test may change them before the first run."""

    def __init__(
        self,
        cases: Cases,
        shape: Shape,
        backend: str,
        device: torch.device,
        dtype: torch.dtype = torch.bfloat16,
        seed: int = 0,
    ) -> None:
        self.cases, self.shape, self.backend, self.device, self.dtype = cases, shape, backend, device, dtype
        self._random = Random(dtype, device, seed)
        self.arguments = cases.inputs(shape, self._random)
        if cases.folder:
            _check_call(cases.function, **self.arguments, backend=backend)
            _check_call(cases.golden, **self.arguments)
            if cases.golden_backward:
                _check_call(cases.golden_backward, None, **self.arguments)
        self._dy: Tensor | None = None
        self.result_dtypes: dict[str, dict[str, torch.dtype]] = {}  # of each pass that has been judged

    def ours(self, **keywords: Any) -> Callable[..., Any]:
        return functools.partial(self.cases.function, backend=self.backend, **keywords)

    def dy(self, y: Tensor) -> Tensor:
        if self._dy is None:
            self._dy = self._random.normal(*y.shape)
        return self._dy

    def forward(self, function: Callable[..., Any]) -> Results:
        with torch.no_grad():
            returned = function(**self.arguments)
        results = returned if isinstance(returned, tuple) else (returned,)
        if len(results) != len(self.cases.outputs) or not all(isinstance(result, Tensor) for result in results):
            kinds, names = ", ".join(type(result).__name__ for result in results), ", ".join(self.cases.outputs)
            raise ValueError(f"{_located(function)} returned {kinds}; the cases ask for a tensor for each of {names}")
        return dict(zip(self.cases.outputs, results, strict=True))

    def _differentiable(self) -> dict[str, Tensor]:
        return {name: v for name, v in self.arguments.items() if isinstance(v, Tensor) and v.is_floating_point()}

    def start_backward(self, function: Callable[..., Any]) -> Callable[[], Results]:
        """Runs the forward with gradients wanted, and returns the backward."""
        leaves = {name: v.detach().requires_grad_() for name, v in self._differentiable().items()}
        y = function(**(self.arguments | leaves))
        if not (isinstance(y, Tensor) and y.requires_grad):
            raise ValueError(
                f"{_located(function)} does not return one tensor that autograd can follow; "
                "give it a backward, or take golden_backward out of the cases"
            )
        dy = self.dy(y)
        return lambda: dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), dy), strict=True))

    def run(self, pass_: str, function: Callable[..., Any]) -> Results:
        """Outputs by name, or gradients by their input's name."""
        return self.forward(function) if pass_ == "forward" else self.start_backward(function)()

    def golden(self, pass_: str) -> Results:
        if pass_ == "forward":
            return self.forward(self.cases.golden)
        assert self.cases.golden_backward is not None and self._dy is not None
        gradients = self.cases.golden_backward(self._dy, **self.arguments)
        names = list(self._differentiable())
        if not isinstance(gradients, Mapping) or not all(name in gradients for name in names):
            where = _located(self.cases.golden_backward)
            raise ValueError(f"{where} must return a dict with the gradients of {', '.join(names)}")
        return gradients

    def comparisons(self, pass_: str, results: Mapping[str, Tensor]) -> list[Comparison]:
        @functools.cache
        def eager() -> Results:
            assert self.cases.eager is not None
            return self.run(pass_, self.cases.eager)

        def rival(name: str) -> Callable[[], Tensor] | None:
            return None if self.cases.eager is None else lambda: eager()[name]

        golden, prefix = self.golden(pass_), "" if pass_ == "forward" else "d"
        return [
            Comparison(prefix + name, got, golden[name], self.arguments, rival(name)) for name, got in results.items()
        ]

    def judge(self, pass_: str, comparison: Comparison, locate: bool = True) -> Verdict:
        got, want = comparison.got, comparison.want
        if got.shape != want.shape:
            return Verdict(comparison.name, f"shape {list(got.shape)}, not {list(want.shape)}", float("inf"), 0)
        tolerance = self.cases.outputs[comparison.name] if pass_ == "forward" else self.cases.gradient_tolerance
        verdict = tolerance(comparison)
        if verdict.passed or not locate or not got.numel():
            return verdict
        ours = pass_ == "forward" or comparison.name.removeprefix("d") in self.cases.by_row
        by_row = ours and got.shape[:1] == (self.shape.get("m"),)
        fault = faults.locate(comparison.name, got, want, shares_of(comparison, verdict), by_row)
        return replace(verdict, shares=None, fault=fault)

    def verdicts(self, pass_: str, results: Mapping[str, Tensor]) -> list[Verdict]:
        self.result_dtypes[pass_] = {name: result.dtype for name, result in results.items()}
        return [self.judge(pass_, comparison) for comparison in self.comparisons(pass_, results)]

    def check(self, pass_: str, **keywords: Any) -> list[Verdict]:
        """Runs our kernels into poisoned outputs, and judges them."""
        with outputs.poisoned():
            results = self.run(pass_, self.ours(**keywords))
        return self.verdicts(pass_, results)
