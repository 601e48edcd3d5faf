"""The MLP as a module, and the choice that it shares with patched models: how much of a call can be fused."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import linear
from torch.nn.modules import module as hooks

from swiglu_kit import arguments, backends
from swiglu_kit.ops.swiglu import swiglu
from swiglu_kit.ops.swiglu_mlp import swiglu_mlp
from swiglu_kit.peers import eager_swiglu

__all__ = ["SwiGLUMLP"]


class Wiring(NamedTuple):
    """Which of a module's children are its projections."""

    inner: tuple[str, ...]  # those that read x, in the order called; a single one holds both halves
    down: str
    gate_first: bool = True

    def gate_and_up(self, parts: list[Any]) -> tuple[Any, Any]:
        """Of the inner projections' outputs, biases or [K, N] weights."""
        if len(parts) == 1:
            parts = [None, None] if parts[0] is None else parts[0].chunk(2, -1)
        return (parts[0], parts[1]) if self.gate_first else (parts[1], parts[0])


_LLAMA = Wiring(("gate_proj", "up_proj"), "down_proj")
# Some adapter libraries replace it, before this import or after.
_LINEAR_FORWARD = nn.Linear.forward if getattr(nn.Linear.forward, "__globals__", None) is vars(linear) else None


class SwiGLUMLP(nn.Module):
    """down_proj(silu(gate_proj(x)) * up_proj(x)), with the state dict of Llama's and Qwen's MLP.

    `limit`, `recompute` and `backend` are as in `swiglu_mlp`. A projection that is replaced, wrapped or hooked is
    called, and only the activation is fused. On a device with no kernel of ours, the module is plain PyTorch.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        *,
        limit: float | None = None,
        recompute: bool = False,
        backend: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size, self.intermediate_size = hidden_size, intermediate_size
        self.limit, self.recompute, self.backend = arguments.check_options(backend, limit), recompute, backend
        self.gate_proj = nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.up_proj = nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.down_proj = nn.Linear(intermediate_size, hidden_size, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        if can_fuse(x, self.backend):
            return fused_forward(self._modules, _LLAMA, x, self.limit, self.recompute, self.backend)
        return self.down_proj(eager_swiglu(self.gate_proj(x), self.up_proj(x), self.limit))


def _has_kernels(device: torch.device) -> bool:
    return backends.choose(None, device) != "torch"


# What torch.compiler.assume_constant_result does, without its second of imports.
_has_kernels._dynamo_marked_constant = True  # type: ignore[attr-defined]


def can_fuse(x: Tensor, backend: str | None) -> bool:
    """Whether to use our operators at all. Unasked, the torch backend is left out: its FP32 is slow."""
    return (
        isinstance(x, Tensor)
        and (backend is not None or _has_kernels(x.device))
        and not (hooks._global_forward_hooks or hooks._global_forward_pre_hooks)
        and not (hooks._global_backward_hooks or hooks._global_backward_pre_hooks)
        and not torch._C._are_functorch_transforms_active()
    )


def is_bare(module: nn.Module | None, kind: type[nn.Module], forward: Any) -> bool:
    """Whether calling the module would run this `forward` of `kind` and nothing else."""
    return (
        module is not None
        and type(module) is kind
        and kind.forward is forward
        and not (module._forward_hooks or module._forward_pre_hooks)
        and not (module._backward_hooks or module._backward_pre_hooks)
        and "forward" not in module.__dict__
    )


def _is_dense(tensor: Any) -> bool:
    """Not quantised, sharded, sparse or of a dtype that the kernels lack."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.dtype in arguments.FLOATS
        and tensor.layout == torch.strided
        and not tensor.is_nested
    )


def _parameters(projections: list[Any]) -> tuple[list[Tensor], list[Tensor | None]] | None:
    """The [K, N] weights and the biases, if every projection is exactly x @ weight + bias."""
    weights, biases = [], []
    for projection in projections:
        if not is_bare(projection, nn.Linear, _LINEAR_FORWARD):
            return None
        # Read from the dict: `Module.__getattr__` would cost more than all the other checks together.
        weight, bias = projection._parameters.get("weight"), projection._parameters.get("bias", False)
        if not _is_dense(weight) or not (bias is None or _is_dense(bias)):
            return None
        weights.append(weight)
        biases.append(bias)
    return [weight.t() for weight in weights], biases


def _reuses_casts(x: Tensor, weight: Tensor) -> bool:
    """While generating under autocast, `nn.Linear` casts each FP32 weight once for all tokens. We would for each."""
    return weight.dtype == torch.float32 and not torch.is_grad_enabled() and torch.is_autocast_enabled(x.device.type)


def fused_forward(
    children: Mapping[str, Any], wiring: Wiring, x: Tensor, limit: float | None, recompute: bool, backend: str | None
) -> Tensor:
    """The whole MLP in our kernels, or else only its activation. This is decided anew for each call."""
    inner, down = [children[name] for name in wiring.inner], children[wiring.down]
    if _is_dense(x) and (parameters := _parameters([*inner, down])) is not None:
        (*weights, w_down), (*biases, b_down) = parameters
        (w_gate, w_up), (b_gate, b_up) = wiring.gate_and_up(weights), wiring.gate_and_up(biases)
        if w_gate.shape == w_up.shape and not _reuses_casts(x, w_down):
            return swiglu_mlp(
                x, w_gate, w_up, w_down, b_gate, b_up, b_down, recompute=recompute, limit=limit, backend=backend
            )
    gate, up = wiring.gate_and_up([projection(x) for projection in inner])
    if _is_dense(gate) and _is_dense(up) and gate.dtype == up.dtype and gate.shape == up.shape:
        return down(swiglu(gate, up, limit=limit, backend=backend))
    return down(eager_swiglu(gate, up, limit))
