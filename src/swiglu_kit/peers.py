"""The SwiGLU activations of other libraries, for operators' tables of benchmark peers."""

import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor

Activation = Callable[[Tensor, Tensor], Tensor]


def eager_swiglu(gate: Tensor, up: Tensor, limit: float | None = None) -> Tensor:
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return torch.nn.functional.silu(gate) * up


def eager_quantize(value: Tensor) -> tuple[Tensor, Tensor]:
    scale = value.abs().amax(-1).float() / 127
    return (value / scale.clamp(min=1e-30)[:, None]).round().to(torch.int8), scale


def activations(device: torch.device) -> dict[str, Activation]:
    """Those that are installed and run on the device."""
    if device.type == "cuda" and importlib.util.find_spec("liger_kernel"):
        from liger_kernel.ops.swiglu import LigerSiLUMulFunction

        return {"Liger": LigerSiLUMulFunction.apply}
    if device.type == "npu":
        import torch_npu

        return {"npu_swiglu": lambda gate, up: torch_npu.npu_swiglu(torch.cat([gate, up], -1), -1)}
    return {}
