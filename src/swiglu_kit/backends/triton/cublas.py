"""Plain products, which accumulate in FP32. cuBLAS is fastest, but only on aligned widths.

A result is cast once, except that cuBLAS also casts a product before it adds a 16-bit matrix to it.
"""

import torch
from torch import Tensor

from swiglu_kit.backends.triton.layouts import aligned, as_stored, copy, describable, is_transposed, padded
from swiglu_kit.backends.triton.linear import Sums, empty_sums, project
from swiglu_kit.backends.triton.recording import torch_step
from swiglu_kit.backends.triton.tiles import ProductTiles

OURS_PAYS = 1 << 24  # multiplications, from which cuBLAS is slower on unaligned widths: up to six times, even if padded
# Above these, `padded_product` beats our own: both widths, and the tokens of each pass. A backward shares its copies.
PADDING_PAYS = {"widths": 256, "forward": 2048, "backward": 512}


def suits_cublas(matrix: Tensor) -> bool:
    lines = as_stored(matrix)
    return describable(lines) and aligned(lines, lines.shape[1]) == lines.shape[1]


def product(a: Tensor, b: Tensor, out: Tensor, add: Tensor | None = None) -> None:
    """out = a @ b + add. `out` has the operands' dtype or is FP32. `add` is `out`, or a bias for a row-major one."""
    if a.itemsize == 4 or a.numel() * b.shape[1] < OURS_PAYS or all(map(suits_cublas, (a, b, out))):
        torch_step(_multiply, a, b, out, add)
    elif is_transposed(out):
        product(b.T, a.T, out.T, None if add is None else add.T)
    else:
        project(ProductTiles.ruled(a.itemsize, len(a), *b.shape), a, b, out, add=add)


def worth_padding(pass_: str, m: int, weight: Tensor) -> bool:
    large = m > PADDING_PAYS[pass_] and min(weight.shape) > PADDING_PAYS["widths"]
    return large and weight.itemsize == 2 and any(aligned(weight, width) != width for width in weight.shape)


def padded_product(a: Tensor, b: Tensor, out: Tensor, add: Tensor | None = None) -> None:
    """`product` in cuBLAS at aligned widths, through copies of the matrices that do not have them.

    A temporary may come at its aligned size, to need no copy. If `a` does, its padding along K is zeroed here.
    """
    if a.shape[1] > len(b):
        torch_step(Tensor.zero_, a[:, len(b) :])

    def size(*sides: tuple[Tensor, int]) -> int:
        """Of an axis that two matrices share. Only one that either is dense along has to be aligned."""
        longest = max(matrix.shape[axis] for matrix, axis in sides)
        return aligned(a, longest) if any(is_transposed(matrix) == (axis == 0) for matrix, axis in sides) else longest

    m, k, n = size((a, 0), (out, 0)), size((a, 1), (b, 0)), size((b, 1), (out, 1))
    if add is not None:
        add = _grown(add, m, n) if add.dim() == 2 else _grown(add[None], 1, n)[0]
    result = _room(out, m, n)
    torch_step(_multiply, _grown(a, m, k), _grown(b, k, n), result, add)
    if result is not out:
        copy(result, out)


def widened(tokens: Tensor) -> Tensor:
    """As `padded_product` takes them, for more than one product to share the copy."""
    return _grown(tokens, len(tokens), aligned(tokens, tokens.shape[1]))


def _room(matrix: Tensor, *shape: int) -> Tensor:
    """The matrix if cuBLAS can take it as one of this shape, and else a temporary in the same order."""
    fits = matrix.shape == shape and suits_cublas(matrix)
    return matrix if fits else padded(matrix, shape, transposed=is_transposed(matrix))


def _grown(matrix: Tensor, *shape: int) -> Tensor:
    room = _room(matrix, *shape)
    return matrix if room is matrix else copy(matrix, room)


def whole_sums(x: Tensor, weight: Tensor) -> Sums:
    """x @ weight in FP32, for a kernel that goes on."""
    sums = empty_sums(x, weight.shape[1], 1)
    product(x, weight, sums.base[:, : weight.shape[1]])
    return sums


def _multiply(a: Tensor, b: Tensor, out: Tensor, add: Tensor | None) -> None:
    if out.dtype != a.dtype and not out.is_cuda:  # Triton's interpreter: only cuBLAS has mixed products
        a, b = a.float(), b.float()
    widened = {} if out.dtype == a.dtype else {"out_dtype": out.dtype}
    if add is None:
        torch.mm(a, b, out=out, **widened)
    else:
        torch.addmm(add, a, b, out=out, **widened)  # type: ignore[call-overload]
