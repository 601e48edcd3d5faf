"""The Triton backend: NVIDIA GPUs, or CPU tensors when Triton's interpreter is switched on."""

import importlib.util
import os

import torch

__all__ = ["obstacle"]


def obstacle(device: torch.device) -> str | None:
    """Why this backend cannot run on a device, or None."""
    if importlib.util.find_spec("triton") is None:
        return "it needs triton: install swiglu-kit's `cuda` extra (pip install '.[cuda]' in its folder)"
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
        return None
    if device.type != "cuda" or torch.version.hip:
        return f"it takes tensors on an NVIDIA GPU (or CPU tensors with TRITON_INTERPRET=1), but these are on {device}"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return f"it needs compute capability 8.0, which {torch.cuda.get_device_name(device)} lacks"
    if torch.torch_version.TorchVersion(torch.__version__) < "2.9":
        return f"it needs torch 2.9 or newer, not {torch.__version__}"
    import triton

    if torch.torch_version.TorchVersion(triton.__version__) < "3.6":
        return f"it needs triton 3.6 or newer, not {triton.__version__}"
    return None
