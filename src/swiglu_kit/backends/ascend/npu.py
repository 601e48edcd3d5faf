"""Runs a kernel on a real NPU, with whichever PyPTO the host has. Written from the docs: it has not run on one."""

import functools
from collections.abc import Callable

import torch

from swiglu_kit.backends.ascend.kernel import Kernel, Launch
from swiglu_kit.backends.ascend.tiles import VectorTiles
from swiglu_kit.errors import KernelError

_FORMAT_ND = 2  # torch_npu's number for plain row-major storage


@functools.cache
def _compiled(kernel: Kernel, tiles: VectorTiles, device: torch.device) -> Callable[..., None]:
    # PyPTO keeps its binaries per jit object, so a new object for each call would compile each time.
    # It loads a binary onto the device of its first call, and does not look at the device again.
    import pypto

    from swiglu_kit.backends.ascend.jit import jit

    return jit(kernel.function(), tiles, pypto.RunMode.NPU)


def run(launch: Launch) -> None:
    import torch_npu

    from swiglu_kit.backends.ascend.jit import in_order

    arguments = dict(launch.arguments)
    # PyPTO launches on the current device's current stream.
    with torch.get_device_module("npu").device(launch.device):
        for name, tensor in launch.tensors.items():
            if name not in launch.kernel.outputs and torch_npu.get_npu_format(tensor) != _FORMAT_ND:
                arguments[name] = torch_npu.npu_format_cast(tensor, _FORMAT_ND)
        compiled = _compiled(launch.kernel, launch.tiles, launch.device)
        ordered = in_order(launch.kernel.function(), arguments, launch.device)
        try:
            compiled(*ordered)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # PyPTO's own errors have no common type across versions
            raise KernelError(f"kernel {launch.kernel.name} failed: {type(failure).__name__}: {failure}") from failure
