"""Allocates what kernels write, so that checks can poison it first and see what was never written."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_poisoned = False


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """A contiguous tensor on `like`'s device, and of its dtype unless one is given."""
    tensor = like.new_empty(shape, dtype=dtype)
    if _poisoned:
        bits, poison = _poison(tensor)
        bits.fill_(poison)
    return tensor


def _poison(tensor: Tensor) -> tuple[Tensor, int]:
    """The tensor as integers, and the lowest of them or the bits of a NaN that no arithmetic makes."""
    if not tensor.is_floating_point():
        return tensor, torch.iinfo(tensor.dtype).min
    bits = tensor.view(getattr(torch, f"int{8 * tensor.itemsize}"))
    return bits, torch.iinfo(bits.dtype).max - (42 if tensor.itemsize > 1 else 0)


def unwritten(tensor: Tensor) -> Tensor:
    """Which elements still have their poison."""
    bits, poison = _poison(tensor)
    return bits == poison


def gradient_for(tensor: Tensor) -> Tensor:
    """A `linear.weight.T` gets a gradient of the same layout, which autograd can then keep without a copy."""
    if tensor.dim() == 2 and tensor.stride(0) == 1 and tensor.stride(1) != 1:
        return empty(tensor, tensor.shape[::-1]).T
    return empty(tensor, tensor.shape)


def spread(gradients: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    """The wanted gradients, with None in each other place: `torch.library` operators cannot return None."""
    found = iter(gradients)
    return [next(found) if want else None for want in wanted]


def poisoning() -> bool:
    return _poisoned


@contextlib.contextmanager
def poisoned() -> Iterator[None]:
    """Inside the block, outputs start as NaN, or as the lowest integer."""
    global _poisoned
    previous, _poisoned = _poisoned, True
    try:
        yield
    finally:
        _poisoned = previous
