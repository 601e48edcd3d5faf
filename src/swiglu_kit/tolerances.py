"""How a result is judged against its golden."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from swiglu_kit.faults import Fault


@dataclass(frozen=True)
class Comparison:
    """One output or gradient, with all that a tolerance may need."""

    name: str
    got: Tensor
    want: Tensor
    arguments: Mapping[str, Any]  # what the golden was called with
    eager: Callable[[], Tensor] | None  # the same result from plain PyTorch in the inputs' dtype, if the cases have it


@dataclass(frozen=True)
class Verdict:
    name: str
    metric: str
    error: float
    allowed: float
    shares: Tensor | None = field(default=None, repr=False, compare=False)  # each element's error over its allowance
    fault: Fault | None = None  # where it is wrong, which a trial adds

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed  # false for NaN


Tolerance = Callable[[Comparison], Verdict]


def difference(got: Tensor, want: Tensor) -> Tensor:
    """|got - want|. Where the golden is not finite in got's dtype, any value that is not finite counts as equal."""
    want_finite = want.to(got.dtype).isfinite() if got.is_floating_point() else want.isfinite()
    gap = (got.float() - want.float()).abs().nan_to_num(math.inf, math.inf)
    return gap.masked_fill(~want_finite & ~got.isfinite(), 0)


def _finite(tensor: Tensor) -> Tensor:
    return tensor.float().nan_to_num(0, 0, 0)


def largest(tensor: Tensor) -> float:
    return tensor.max().item() if tensor.numel() else 0.0


def relative_l2(got: Tensor, want: Tensor) -> float:
    def norm(tensor: Tensor) -> float:
        # Row by row first: one FP32 sum of 10^8 squares drifts.
        return torch.linalg.vector_norm(torch.atleast_2d(tensor), dim=-1).cpu().double().norm().item()

    error, size = norm(difference(got, want)), norm(_finite(want))
    return error / size if size else (math.inf if error else 0.0)


def _elementwise(name: str, metric: str, shares: Tensor) -> Verdict:
    error = largest(shares)
    return Verdict(name, metric, error, 1.0, None if error <= 1 else shares)


def shares_of(c: Comparison, verdict: Verdict) -> Tensor:
    """Above 1 for the elements to blame. Where the tolerance does not say, those far beyond rounding are."""
    if verdict.shares is not None:
        return verdict.shares
    gap, size = difference(c.got, c.want), _finite(c.want).abs()
    if not c.got.is_floating_point():
        return gap if largest(gap) > 1 else 2 * gap
    relative = max(torch.finfo(c.got.dtype).eps, verdict.allowed if "relative" in verdict.metric else 1e-5)
    return gap / (4 * relative * (size + size.mean())).clamp(min=torch.finfo(torch.float32).tiny)


def close(rtol: float | None, atol: float) -> Tolerance:
    """Every element is within atol + rtol * |golden|. With rtol None it is the dtype's epsilon: 2^-7 for BF16."""

    def judge(c: Comparison) -> Verdict:
        relative = max(torch.finfo(c.got.dtype).eps, 1e-5) if rtol is None else rtol
        share = difference(c.got, c.want) / (atol + relative * _finite(c.want).abs())
        return _elementwise(c.name, "share of tolerance", share)

    return judge


def last_place(c: Comparison) -> Verdict:
    """Every element is within one unit in the last place of a 16-bit output; in FP32, rtol = atol = 1e-5."""
    if c.got.dtype == torch.float32:
        return close(1e-5, 1e-5)(c)
    info = torch.finfo(c.got.dtype)
    # FP32's exp overflows near gate = -88, so results below 2^-100 have no agreed digits in BF16.
    size = _finite(c.want).abs().clamp(min=max(info.tiny, 2.0**-100))
    unit = torch.exp2(size.log2().floor()) * info.eps
    return _elementwise(c.name, "last-place units", difference(c.got, c.want) / unit)


def l2_within(bound: float) -> Tolerance:
    return lambda c: Verdict(c.name, "relative L2", relative_l2(c.got, c.want), bound)


def gradient_l2(c: Comparison) -> Verdict:
    """Relative L2 within the dtype's epsilon and, in 16 bits, within twice the error of PyTorch's own autograd."""
    bound = max(torch.finfo(c.got.dtype).eps, 1e-5)
    if c.eager and c.got.dtype != torch.float32 and c.got.numel() >= 256:  # over fewer, PyTorch's error is luck
        bound = min(bound, 2 * relative_l2(c.eager(), c.want))
    return l2_within(bound)(c)
