"""Two matrices side by side in one, for one wide product in place of two. A gap after each keeps both aligned."""

from torch import Tensor

from swiglu_kit.backends.triton.layouts import aligned, copy, padded
from swiglu_kit.backends.triton.recording import torch_step


def room_for_two(like: Tensor, rows: int, n: int, transposed: bool = False) -> Tensor:
    width = 2 * aligned(like, n)
    return padded(like, (width, rows)).T if transposed else padded(like, (rows, width))


def halves(both: Tensor, n: int) -> tuple[Tensor, Tensor]:
    half = both.shape[1] // 2
    return both[:, :n], both[:, half : half + n]


def zero_gaps(both: Tensor, n: int) -> None:
    """For a product that sums over the columns."""
    if both.shape[1] > 2 * n:
        torch_step(Tensor.zero_, both.unflatten(1, (2, -1))[..., n:])


def side_by_side(first: Tensor, second: Tensor, transposed: bool) -> Tensor:
    """A copy of both, whose gaps are arbitrary."""
    both = room_for_two(first, len(first), first.shape[1], transposed)
    for source, target in zip((first, second), halves(both, first.shape[1]), strict=True):
        copy(source, target)
    return both
