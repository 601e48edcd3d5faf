"""Describes tensors to kernels, and copies those that a descriptor cannot address."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.language import constexpr
from triton.tools.tensor_descriptor import TensorDescriptor

from swiglu_kit import outputs
from swiglu_kit.atoms import blocks_triton
from swiglu_kit.backends.triton.launch import cdiv, launch
from swiglu_kit.backends.triton.recording import note_distance, torch_step

ALIGNMENT = 16  # bytes, of the widest load, and of a descriptor's base and strides
_LINE = 128  # bytes, in the cache. Rows that start on one are read fastest
_SECTOR = 32  # bytes, that L2 moves at a time
_LONGEST_STRIDE = 1 << 40  # bytes, in a descriptor


def describable(tensor: Tensor) -> bool:
    """Whether a descriptor can address this matrix, or stack of matrices, where it lies."""
    *outer, row_stride, column_stride = tensor.stride()
    aligned = (tensor.data_ptr() | math.gcd(row_stride, *outer) * tensor.itemsize) % ALIGNMENT == 0
    return aligned and column_stride == 1 and row_stride >= tensor.shape[-1] and all(outer)


def is_transposed(matrix: Tensor) -> bool:
    """Whether it is dense down its columns. For a [K, N] weight, that is K-major."""
    return matrix.stride(0) == 1 and matrix.stride(1) != 1


def as_stored(matrix: Tensor) -> Tensor:
    return matrix.T if is_transposed(matrix) else matrix


def straddles(matrix: Tensor) -> bool:
    """Whether its lines start inside sectors of the cache, which slows a product by a sixth."""
    return as_stored(matrix).stride(0) * matrix.itemsize % _SECTOR != 0


def padded(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None, transposed: bool = False) -> Tensor:
    """An unwritten describable tensor, or the transpose of one."""
    if transposed:
        return padded(like, shape[::-1], dtype).T
    *rows, width = shape
    step = _LINE // (dtype or like.dtype).itemsize
    tensor = outputs.empty(like, (*rows, cdiv(width, step) * step), dtype)
    return tensor[..., :width] if width % step else tensor


def aligned(like: Tensor, width: int) -> int:
    """That many of its elements, rounded up to whole loads."""
    return width + -width % (ALIGNMENT // like.itemsize)


class Strided(NamedTuple):
    """A matrix for `load_block` and `store_block`."""

    base: Tensor
    row_stride: int
    column_stride: int
    width: int
    unit: constexpr  # the elements that one instruction may move. It divides the row stride and the width


def strided(matrix: Tensor | None) -> Strided | None:
    """A describable matrix counts as wide as its last 16 bytes reach, so one that is written must be `padded`."""
    if matrix is None:
        return None
    (row_stride, column_stride), width, unit = matrix.stride(), matrix.shape[1], ALIGNMENT // matrix.itemsize
    if not describable(matrix):
        unit = math.gcd(row_stride, width, unit) if column_stride == 1 else 1
    return Strided(matrix, row_stride, column_stride, cdiv(width, unit) * unit, constexpr(unit))


def copy(source: Tensor, target: Tensor) -> Tensor:
    """Casts into a target that is dense along one axis, and returns that. Torch's copy is half as fast on odd rows.

    A matrix is cut to its target's shape, or filled up to it with zeros.
    """
    if source.dim() != 2:
        torch_step(Tensor.copy_, target, source)
    elif is_transposed(target):
        copy(source.T, target.T)
    else:
        (m, n), (block_m, block_n) = target.shape, (4, 512) if source.stride(1) == 1 else (64, 64)
        arguments = strided(source), *source.shape, strided(target), m, block_m, block_n
        launch(blocks_triton.copy, (cdiv(m, block_m) * cdiv(n, block_n),), source.device, *arguments)
    return target


def row_major(tensor: Tensor) -> Tensor:
    """The tensor, or a describable copy. One copy costs less than reading unaligned rows again for each block."""
    return tensor if describable(tensor) else copy(tensor, padded(tensor, tensor.shape))


def descriptor(tensor: Tensor | None, *block: int) -> TensorDescriptor | None:
    """Loads through it give zeros past the tensor's edges, and stores there are dropped."""
    return None if tensor is None else TensorDescriptor(tensor, list(tensor.shape), list(tensor.stride()), list(block))


def weight_descriptors(weights: Sequence[Tensor], block_k: int, block_n: int) -> tuple[list[Any], bool]:
    """For [K, N] weights of one shape in either order, and whether that is K-major, as [N, K]."""
    k_major = is_transposed(weights[0])
    matrices = [weight.T if k_major else weight for weight in weights]
    if not all(map(describable, matrices)):
        room = padded(matrices[0], (len(matrices), *matrices[0].shape))
        matrices = [copy(matrix, room[index]) for index, matrix in enumerate(matrices)]
    block = (block_n, block_k) if k_major else (block_k, block_n)
    return [descriptor(matrix, *block) for matrix in matrices], k_major


def paired(first: TensorDescriptor, second: TensorDescriptor) -> tuple[TensorDescriptor, int] | None:
    """Two matrices as a stack for `wide_product`, with their distance as its stride, and 1 if `second` comes first."""
    note_distance(first.base, second.base)
    distance = second.base.data_ptr() - first.base.data_ptr()
    if first.strides != second.strides or abs(distance) >= _LONGEST_STRIDE:
        return None
    base = second.base if distance < 0 else first.base
    strides = [abs(distance) // base.itemsize, *first.strides]
    return TensorDescriptor(base, [2, *first.shape], strides, [2, *first.block_shape]), int(distance < 0)
