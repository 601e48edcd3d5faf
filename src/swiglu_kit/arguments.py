"""The argument checks that operators share. Each error names the argument, what it got and what it needs."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from swiglu_kit import backends

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(repr(choice) for choice in choices)}")


def check_options(backend: str | None, limit: float | None, variant: str = "A") -> float | None:
    """Checks the keywords that every operator takes, and returns the limit as a float."""
    if backend is not None:
        check_choice("backend", backend, backends.NAMES)
    check_choice("variant", variant, ("A", "B"))
    if limit is None:
        return None
    if isinstance(limit, bool) or not isinstance(limit, (int, float)):
        raise TypeError(f"limit is a {type(limit).__name__}; it must be a number or None")
    if not limit > 0:
        raise ValueError(f"limit is {limit}; it must be positive, or None for no clamp")
    return None if limit == math.inf else float(limit)


def check_dtype(name: str, tensor: Tensor, dtypes: Collection[torch.dtype]) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a tensor")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} is {tensor.dtype}; it must be {' or '.join(str(dtype) for dtype in dtypes)}")


def check_same_device(**tensors: Tensor) -> None:
    (first_name, first), *others = tensors.items()
    for name, tensor in others:
        if tensor.device != first.device:
            raise ValueError(f"{name} is on {tensor.device} but {first_name} is on {first.device}; they must match")


def check_floats(**tensors: Tensor) -> None:
    """All are floating-point tensors of one dtype, on one device."""
    (first_name, first), *others = tensors.items()
    check_dtype(first_name, first, FLOATS)
    dtype, device = first.dtype, first.device
    for name, tensor in others:
        if not isinstance(tensor, Tensor) or tensor.dtype != dtype:
            check_dtype(name, tensor, FLOATS)
            raise TypeError(f"{name} is {tensor.dtype} but {first_name} is {dtype}; they must match")
        if tensor.device != device:
            check_same_device(**tensors)


def check_same_shape(first_name: str, first: Tensor, name: str, tensor: Tensor) -> None:
    if tensor.shape != first.shape:
        raise ValueError(f"{name} is {list(tensor.shape)} but {first_name} is {list(first.shape)}; they must match")


def check_weight(name: str, weight: Tensor, input_name: str, depth: int) -> None:
    """The weight is [K, N], for an input whose last dimension is `depth`."""
    if weight.dim() != 2 or weight.shape[0] != depth:
        transposed = weight.dim() == 2 and weight.shape[1] == depth
        raise ValueError(
            f"{name} is {list(weight.shape)} but {input_name} has {depth} columns; it must be [{depth}, N]"
            + (" (for an nn.Linear, pass weight.T)" if transposed else "")
        )


def check_merged(name: str, weight: Tensor) -> None:
    """The weight's columns are a gate's and then as many of an up's."""
    if weight.shape[-1] == 0 or weight.shape[-1] % 2:
        raise ValueError(f"{name} is {list(weight.shape)}; it needs an even number of columns: gate, then up")


def checked_dim(name: str, tensor: Tensor, dim: int) -> int:
    """A dimension to reduce over, counted from the front."""
    if isinstance(dim, bool) or not isinstance(dim, int):
        raise TypeError(f"dim is a {type(dim).__name__}; it must be an integer")
    if not -tensor.dim() <= dim < tensor.dim() or tensor.shape[dim] == 0:
        raise ValueError(f"dim is {dim} but {name} is {list(tensor.shape)}; it must name a dimension that is not empty")
    return dim % tensor.dim()


def flat_bias(name: str, bias: Tensor | None, width: int) -> Tensor | None:
    """A bias given as [N] or [1, N], as [N]."""
    if bias is None:
        return None
    if bias.shape != (width,) and bias.shape != (1, width):
        raise ValueError(f"{name} is {list(bias.shape)}; it must be [{width}] or [1, {width}]")
    return bias if bias.dim() == 1 else bias[0]


def as_rows(name: str, x: Tensor) -> Tensor:
    """[..., K] as [M, K], with no copy where the strides allow."""
    if x.dim() == 0:
        raise ValueError(f"{name} is a scalar; it must be [..., K]")
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def autocast(x: Tensor, *others: Tensor | None) -> list:
    """The operands as `nn.Linear` would use them: in the autocast type, where autocast is on."""
    operands = [x, *others]
    kind = x.device.type if isinstance(x, Tensor) else "meta"
    if kind == "meta" or not torch.is_autocast_enabled(kind):
        return operands
    dtype = torch.get_autocast_dtype(kind)
    return [t.to(dtype) if isinstance(t, Tensor) and t.dtype in FLOATS else t for t in operands]


def given(**tensors: Tensor | None) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}
