"""Chooses a backend for a call, and finds the operator's code for it."""

import functools
import importlib.util
import warnings
from types import ModuleType

import torch

from swiglu_kit.backends import ascend, triton
from swiglu_kit.errors import BackendUnavailableError

NAMES = ("ascend", "triton", "torch")
_PRIORITY = {"npu": ("ascend",), "cuda": ("triton",)}
_OBSTACLES = {"ascend": ascend.obstacle, "triton": triton.obstacle}


def obstacle(backend: str, device: torch.device) -> str | None:
    """Why a backend cannot run on a device, or None."""
    return None if backend == "torch" else _OBSTACLES[backend](device)


def ascend_device() -> torch.device:
    """The NPU if there is one, else the CPU, whose tensors the simulator takes."""
    if importlib.util.find_spec("torch_npu"):
        importlib.import_module("torch_npu")
        if torch.get_device_module("npu").is_available():
            return torch.device("npu")
    return torch.device("cpu")


@functools.cache
def choose(backend: str | None, device: torch.device) -> str:
    """The backend asked for, or else the first on the device's list that can run. It warns of one that cannot."""
    if backend is None:
        for name in () if device.type == "cuda" and torch.version.hip else _PRIORITY.get(device.type, ()):
            if not (reason := obstacle(name, device)):
                return name
            warnings.warn(
                f"swiglu-kit has only plain torch on {device}: {name!r} cannot run, as {reason}", stacklevel=1
            )
        return "torch"
    if reason := obstacle(backend, device):
        raise BackendUnavailableError(f"backend {backend!r} cannot run: {reason}")
    return backend


@functools.cache
def load(operator_package: str, backend: str | None, device: torch.device) -> ModuleType:
    """The operator folder's `on_<backend>.py`. A designer's folder need not have every one."""
    for name in (choose(backend, device), "torch") if backend is None else (choose(backend, device),):
        if importlib.util.find_spec(f".on_{name}", operator_package):
            return importlib.import_module(f".on_{name}", operator_package)
    raise BackendUnavailableError(f"backend {name!r} cannot run: this operator's folder has no on_{name}.py")
