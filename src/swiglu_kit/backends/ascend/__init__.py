"""The Ascend backend: PyPTO kernels on an NPU, or on CPU tensors in the vendor's interpreter and cost model."""

import importlib.util

import torch

from swiglu_kit.backends.ascend.kernel import Kernel, Launch, as_stored, record
from swiglu_kit.backends.ascend.mirror import chip_of, simulating

__all__ = ["Kernel", "Launch", "as_stored", "chip_of", "obstacle", "record", "simulating"]


def obstacle(device: torch.device) -> str | None:
    """Why this backend cannot run on a device, or None."""
    if device.type == "npu":
        if importlib.util.find_spec("pypto") is None:
            return "it needs pypto, which ships with CANN"
        chip = chip_of(device)
        return None if chip in ("910B", "950") else f"its kernels are for Atlas A2, A3 and Ascend 950, not {chip}"
    if device.type != "cpu":
        return f"it takes NPU tensors, or CPU tensors for the simulator, but these are on {device}"
    from swiglu_kit.backends.ascend.calculator import missing_requirement

    return missing_requirement()
