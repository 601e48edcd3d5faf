"""Plain products, which accumulate in FP32 and are cast once. cuBLAS is fastest, but only on aligned widths."""

import torch
from torch import Tensor

from swiglu_kit.backends.triton.layouts import aligned, as_stored, describable, is_transposed
from swiglu_kit.backends.triton.linear import Sums, empty_sums, project
from swiglu_kit.backends.triton.recording import torch_step
from swiglu_kit.backends.triton.tiles import ProductTiles

OURS_PAYS = 1 << 24  # multiplications, from which cuBLAS is slower on unaligned widths: up to six times, even if padded


def suits_cublas(matrix: Tensor) -> bool:
    lines = as_stored(matrix)
    return describable(lines) and aligned(lines, lines.shape[1]) == lines.shape[1]


def product(a: Tensor, b: Tensor, out: Tensor, add: Tensor | None = None, rows: int | None = None) -> None:
    """out = a @ b + add. `out` has the operands' dtype or is FP32. `add` is `out`, or a bias for a row-major one.

    A chunk gives the `rows` to choose settings for, since its own height was not compiled ahead.
    """
    if a.itemsize == 4 or a.numel() * b.shape[1] < OURS_PAYS or all(map(suits_cublas, (a, b, out))):
        torch_step(_multiply, a, b, out, add)
    elif is_transposed(out):
        product(b.T, a.T, out.T, None if add is None else add.T)
    else:
        project(ProductTiles.ruled(a.itemsize, rows or len(a), *b.shape), a, b, out, add=add, rows=rows)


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
