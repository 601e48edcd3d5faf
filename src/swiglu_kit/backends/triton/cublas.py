"""Plain products, which cuBLAS does as fast as any kernel of ours. They accumulate in FP32 and are cast once."""

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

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


def product(a: Tensor, b: Tensor, out: Tensor, add: Tensor | None = None) -> None:
    """out = a @ b + add. `out` has the operands' dtype or is FP32, and `add` may be `out`."""
    if out.dtype != a.dtype and not out.is_cuda:  # Triton's interpreter: only cuBLAS has mixed products
        a, b = a.float(), b.float()
    widened = {} if out.dtype == a.dtype else {"out_dtype": out.dtype}
    with _fp32_partial_sums(a.dtype):
        if add is None:
            torch.mm(a, b, out=out, **widened)
        else:
            torch.addmm(add, a, b, out=out, **widened)  # type: ignore[call-overload]
