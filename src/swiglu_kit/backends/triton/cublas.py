"""Plain products, which cuBLAS does as fast as any kernel of ours. They accumulate in FP32 and are cast once."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from swiglu_kit.backends.triton.launch import aligned, padded, row_major

_PADDING_PAYS = 1 << 26  # multiplications. cuBLAS is many times slower on unaligned rows, which outweighs copying them
_flags = threading.RLock()


@contextlib.contextmanager
def _fp32_partial_sums(dtype: torch.dtype) -> Iterator[None]:
    """By default torch lets cuBLAS add the parts of a split product in 16 bits."""
    name = f"allow_{'fp16' if dtype == torch.float16 else 'bf16'}_reduced_precision_reduction"
    settings = torch.backends.cuda.matmul
    with _flags:
        allowed = getattr(settings, name)
        if allowed:
            setattr(settings, name, False)
        try:
            yield
        finally:
            if allowed:
                setattr(settings, name, True)


def _in_its_order(matrix: Tensor, arrange: Callable[[Tensor], Tensor]) -> Tensor:
    return arrange(matrix.T).T if matrix.stride(0) == 1 else arrange(matrix)


def product(a: Tensor, b: Tensor, out: Tensor, add: Tensor | None = None) -> None:
    """out = a @ b + add. `out` has the operands' dtype or is FP32, and `add` may be `out`."""
    if out.is_meta:  # kernels are being compiled ahead
        return
    if a.numel() * b.shape[1] >= _PADDING_PAYS and not (aligned(a) and aligned(b) and aligned(out)):
        target = out if aligned(out) else _in_its_order(out, lambda matrix: padded(matrix, matrix.shape))
        _multiply(_in_its_order(a, row_major), _in_its_order(b, row_major), target, add)
        if target is not out:
            out.copy_(target)
    else:
        _multiply(a, b, out, add)


def _multiply(a: Tensor, b: Tensor, out: Tensor, add: Tensor | None) -> None:
    if out.dtype != a.dtype and not out.is_cuda:  # Triton's interpreter: only cuBLAS has mixed products
        a, b = a.float(), b.float()
    widened = {} if out.dtype == a.dtype else {"out_dtype": out.dtype}
    with _fp32_partial_sums(a.dtype):
        if add is None:
            torch.mm(a, b, out=out, **widened)
        else:
            torch.addmm(add, a, b, out=out, **widened)  # type: ignore[call-overload]
