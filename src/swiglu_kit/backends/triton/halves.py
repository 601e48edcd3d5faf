"""Two matrices side by side in one, for one wide product in place of two. A gap after each keeps both aligned."""

from torch import Tensor

from swiglu_kit.backends.triton.layouts import aligned, copy, padded
from swiglu_kit.backends.triton.recording import torch_step


def halves(both: Tensor, n: int) -> tuple[Tensor, Tensor]:
    half = both.shape[1] // 2
    return both[:, :n], both[:, half : half + n]


def zero_gaps(both: Tensor, n: int) -> None:
    """For a product that sums over the columns."""
    if both.shape[1] > 2 * n:
        torch_step(Tensor.zero_, both.unflatten(1, (2, -1))[..., n:])


def side_by_side(first: Tensor, second: Tensor, transposed: bool) -> Tensor:
    """A copy of both, with zeros in the gaps and in the rows that align its height."""
    rows, half = (aligned(first, size) for size in first.shape)
    both = padded(first, (rows, 2 * half), transposed=transposed)
    for source, target in zip((first, second), halves(both, half), strict=True):
        copy(source, target)
    return both
