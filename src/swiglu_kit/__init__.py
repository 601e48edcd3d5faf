"""SwiGLU operators for Ascend NPUs (PyPTO), NVIDIA GPUs (Triton) and everything else (torch)."""

from swiglu_kit.errors import BackendUnavailableError, KernelError
from swiglu_kit.ops.fused_swiglu import fused_swiglu
from swiglu_kit.ops.swiglu import silu, swiglu
from swiglu_kit.ops.swiglu_mlp import swiglu_mlp
from swiglu_kit.registry import kernel_registry

__all__ = [
    "BackendUnavailableError",
    "KernelError",
    "fused_swiglu",
    "kernel_registry",
    "silu",
    "swiglu",
    "swiglu_mlp",
]
