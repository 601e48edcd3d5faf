"""Runs a kernel on a real NPU, with whichever PyPTO the host has. Written from the docs: it has not run on one."""

import functools
import threading
from collections.abc import Callable

import torch

from swiglu_kit.backends.ascend.kernel import Kernel, Launch
from swiglu_kit.backends.ascend.tiles import VectorTiles
from swiglu_kit.errors import KernelError

# torch_npu's numbers. A tensor that was made with 4 or 5 dimensions is NCHW or NCDHW, which are row-major too.
_FORMAT_ND = 2
_ROW_MAJOR = (_FORMAT_ND, 0, 30)
# PyPTO compiles in one global program, and a jit object holds its call's arguments. Autograd has a thread per device.
_launching = threading.Lock()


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
    with _launching, torch.get_device_module("npu").device(launch.device):
        for name, tensor in launch.tensors.items():
            if name not in launch.kernel.outputs and torch_npu.get_npu_format(tensor) not in _ROW_MAJOR:
                arguments[name] = torch_npu.npu_format_cast(tensor, _FORMAT_ND)
        compiled = _compiled(launch.kernel, launch.tiles, launch.device)
        ordered = in_order(launch.kernel.function(), arguments, launch.device)
        try:
            compiled(*ordered)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # PyPTO's own errors have no common type across versions
            raise KernelError(f"kernel {launch.kernel.name} failed: {type(failure).__name__}: {failure}") from failure
