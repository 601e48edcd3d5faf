"""SwiGLU operators for Ascend NPUs (PyPTO), NVIDIA GPUs (Triton) and everything else (torch)."""

from swiglu_kit import nn
from swiglu_kit.errors import BackendUnavailableError, KernelError
from swiglu_kit.ops.fused_swiglu import fused_swiglu
from swiglu_kit.ops.gmm_swiglu_quant import gmm_swiglu_quant, quantize_mxfp8
from swiglu_kit.ops.swiglu import silu, swiglu
from swiglu_kit.ops.swiglu_ffn_w8a8 import quantize_int8, swiglu_ffn_w8a8
from swiglu_kit.ops.swiglu_mlp import swiglu_mlp
from swiglu_kit.patching import patch
from swiglu_kit.registry import kernel_registry

__all__ = [
    "BackendUnavailableError",
    "KernelError",
    "fused_swiglu",
    "gmm_swiglu_quant",
    "kernel_registry",
    "nn",
    "patch",
    "quantize_int8",
    "quantize_mxfp8",
    "silu",
    "swiglu",
    "swiglu_ffn_w8a8",
    "swiglu_mlp",
]
