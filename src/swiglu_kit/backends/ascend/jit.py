"""Calls a kernel through PyPTO's public names, the same way on an NPU and in the simulator's worker."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import pypto
import torch

from swiglu_kit.backends.ascend.tiles import VectorTiles

# Newer PyPTO defaults to another tracer, which does not follow helpers that are installed in site-packages: their loops
# would be lost. The older one is also what the simulator checks.
_TRACER = {"new_ir": False} if "new_ir" in inspect.signature(pypto.frontend.jit).parameters else {}


def jit(_kernel: Callable[..., None], _tiles: VectorTiles, _mode: Any, **_options: Any) -> Callable[..., None]:
    # PyPTO lets its caller's local names shadow the kernel's globals: hence the underscores.
    return pypto.frontend.jit(
        pass_options=_tiles.pass_options(),
        runtime_options={**_tiles.runtime_options(), "run_mode": _mode},
        **_TRACER,
        **_options,
    )(_kernel)


def in_order(kernel: Callable[..., None], arguments: Mapping[str, Any], device: torch.device) -> list[Any]:
    """Named arguments by position. PyPTO has no optional tensors, so an absent one becomes a placeholder."""
    parameters = inspect.signature(kernel).parameters
    if differing := set(parameters) ^ set(arguments):
        raise TypeError(f"kernel {kernel.__name__} and its launch disagree about {', '.join(sorted(differing))}")
    return [
        torch.empty(1, 1, device=device)
        if arguments[name] is None and isinstance(parameter.annotation, pypto.Tensor)
        else arguments[name]
        for name, parameter in parameters.items()
    ]
