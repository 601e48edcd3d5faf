"""Launches Triton kernels, and describes the card and the operands to them."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from swiglu_kit import outputs
from swiglu_kit.atoms import blocks_triton
from swiglu_kit.backends.triton import ahead
from swiglu_kit.backends.triton.replay import note_distance, note_launch

_ALIGNMENT = 16  # bytes, for a descriptor's base and row stride
_LONGEST_STRIDE = 1 << 40  # bytes, in a descriptor


class Card(NamedTuple):
    multiprocessors: int
    shared_bytes: int  # per program
    capability: int  # 90 for Hopper


def card(device: torch.device) -> Card:
    return _card(ahead.state.device or device)


@functools.cache
def _card(device: torch.device) -> Card:
    if device.type != "cuda":  # the interpreter: few multiprocessors, so that persistent programs take several blocks
        return Card(2, 227 * 1024, 0)
    found: Any = torch.cuda.get_device_properties(device)
    return Card(found.multi_processor_count, found.shared_memory_per_block_optin, 10 * found.major + found.minor)


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *arguments: Any, **options: Any) -> None:
    """On Hopper a kernel starts while the one before still runs. It gets a last argument for `await_previous`."""
    device = ahead.state.device or device
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):  # Triton launches on the current device
            return launch(kernel, grid, device, *arguments, **options)
    chained = card(device).capability >= 90
    if ahead.state.device is not None:
        kernel.run(*arguments, chained, grid=grid, warmup=True, launch_pdl=chained, **options)
    else:
        compiled = kernel[grid](*arguments, chained, launch_pdl=chained, **options)
        note_launch(compiled, grid, (*arguments, chained))


def dot_precision(dtype: torch.dtype) -> str:
    """FP32 inputs follow torch's TF32 setting."""
    return "ieee" if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32" else "tf32"


def describable(tensor: Tensor) -> bool:
    """Whether a descriptor can address this matrix, or stack of matrices, where it lies."""
    *outer, row_stride, column_stride = tensor.stride()
    aligned = (tensor.data_ptr() | math.gcd(row_stride, *outer) * tensor.itemsize) % _ALIGNMENT == 0
    return aligned and column_stride == 1 and row_stride >= tensor.shape[-1] and all(outer)


def aligned(matrix: Tensor) -> bool:
    """Whether it is dense along one axis, and starts each line along that axis on a 16-byte boundary."""
    inner, outer = sorted(matrix.stride())
    return inner == 1 and (matrix.data_ptr() | outer * matrix.itemsize) % _ALIGNMENT == 0


def padded_width(width: int, itemsize: int) -> int:
    return cdiv(width * itemsize, _ALIGNMENT) * _ALIGNMENT // itemsize


def padded(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """An unwritten describable tensor."""
    *rows, width = shape
    full = padded_width(width, (dtype or like.dtype).itemsize)
    tensor = outputs.empty(like, (*rows, full), dtype)
    return tensor if full == width else tensor[..., :width]


def copy(source: Tensor, target: Tensor) -> Tensor:
    """Into a row-major target, which it returns. On unaligned or transposed matrices, torch's copy is half as fast."""
    if source.dim() != 2:
        return target.copy_(source)
    (m, n), (block_m, block_n) = source.shape, (4, 512) if source.stride(1) == 1 else (64, 64)
    grid = (cdiv(m, block_m) * cdiv(n, block_n),)
    launch(
        blocks_triton.copy,
        grid,
        source.device,
        source,
        source.stride(),
        target,
        target.stride(0),
        m,
        n,
        block_m,
        block_n,
    )
    return target


def row_major(tensor: Tensor) -> Tensor:
    """The tensor, or a describable copy. One copy costs less than reading unaligned rows again for each block."""
    return tensor if describable(tensor) else copy(tensor, padded(tensor, tensor.shape))


def descriptor(tensor: Tensor | None, *block: int) -> TensorDescriptor | None:
    """Loads through it give zeros past the tensor's edges, and stores there are dropped."""
    return None if tensor is None else TensorDescriptor(tensor, list(tensor.shape), list(tensor.stride()), list(block))


def weight_descriptors(weights: Sequence[Tensor], block_k: int, block_n: int) -> tuple[list[Any], bool]:
    """For [..., K, N] weights, read in place in either order, and whether that is K-major, as [..., N, K]."""
    *stack, depth_stride, column_stride = weights[0].stride()
    one_each = [1] * len(stack)
    if depth_stride == 1 and column_stride != 1:
        return [descriptor(row_major(weight.mT), *one_each, block_n, block_k) for weight in weights], True
    return [descriptor(row_major(weight), *one_each, block_k, block_n) for weight in weights], False


def paired(first: TensorDescriptor, second: TensorDescriptor) -> tuple[TensorDescriptor, int] | None:
    """Two matrices as one stack of two, whose stride is the distance between them, and 1 if `second` comes first.

    One load then brings a block of each, side by side, and one wide dot does the work of two narrow ones.
    """
    note_distance(first.base, second.base)
    distance = second.base.data_ptr() - first.base.data_ptr()
    if first.strides != second.strides or abs(distance) >= _LONGEST_STRIDE:
        return None
    base = second.base if distance < 0 else first.base
    strides = [abs(distance) // base.itemsize, *first.strides]
    return TensorDescriptor(base, [2, *first.shape], strides, [2, *first.block_shape]), int(distance < 0)
