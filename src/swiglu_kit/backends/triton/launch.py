"""Launches Triton kernels, and describes the card and the operands to them."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from swiglu_kit import outputs

_ALIGNMENT = 16  # bytes, for a descriptor's base and row stride


class Card(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # per program
    capability: int  # 90 for Hopper


@functools.cache
def card(device: torch.device) -> Card:
    if device.type != "cuda":  # the interpreter: few multiprocessors, so that persistent programs take several blocks
        return Card(2, 227 * 1024, 0)
    found = torch.cuda.get_device_properties(device)
    return Card(found.multi_processor_count, found.shared_memory_per_block_optin, 10 * found.major + found.minor)


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *arguments: Any, **options: Any) -> None:
    """Triton launches on the current device, which need not be the tensors'."""
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            kernel[grid](*arguments, **options)
    else:
        kernel[grid](*arguments, **options)


def dot_precision(dtype: torch.dtype) -> str:
    """FP32 inputs follow torch's TF32 setting."""
    return "ieee" if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32" else "tf32"


def describable(matrix: Tensor) -> bool:
    """Whether a descriptor can address this matrix where it lies."""
    row_stride, column_stride = matrix.stride()
    aligned = (matrix.data_ptr() | row_stride * matrix.itemsize) % _ALIGNMENT == 0
    return aligned and column_stride == 1 and row_stride >= matrix.shape[1]


def padded_width(width: int, itemsize: int) -> int:
    return cdiv(width * itemsize, _ALIGNMENT) * _ALIGNMENT // itemsize


def padded_like(matrix: Tensor) -> Tensor:
    """An unwritten describable matrix of the same shape."""
    rows, width = matrix.shape
    return outputs.empty(matrix, (rows, padded_width(width, matrix.itemsize)))[:, :width]


def row_major(matrix: Tensor) -> Tensor:
    """The matrix, or a describable copy. One copy costs less than reading unaligned rows again for each block."""
    return matrix if describable(matrix) else padded_like(matrix).copy_(matrix)


def descriptor(matrix: Tensor | None, block_rows: int, block_columns: int) -> TensorDescriptor | None:
    """Loads through it give zeros past the matrix's edges, and stores there are dropped."""
    if matrix is None:
        return None
    return TensorDescriptor(matrix, list(matrix.shape), list(matrix.stride()), [block_rows, block_columns])


def weight_descriptors(weights: tuple[Tensor, ...], block_k: int, block_n: int) -> tuple[list[Any], bool]:
    """For [K, N] weights, read in place in either order, and whether they describe [N, K] as `nn.Linear` stores it."""
    if weights[0].stride(0) == 1 and weights[0].stride(1) != 1:
        return [descriptor(row_major(weight.T), block_n, block_k) for weight in weights], True
    return [descriptor(row_major(weight), block_k, block_n) for weight in weights], False
