"""Registers a computation with `torch.library`, and spares plain eager calls the dispatcher's cost."""

import hashlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_PLAIN = (Tensor, torch.nn.Parameter)


def primitive(
    name: str,
    compute: Callable[..., Any],
    allocate: Callable[..., Any],
    save: Callable[..., None] | None = None,
    backward: Callable[..., Any] | None = None,
) -> Callable[..., Any]:
    """Defines `torch.ops.swiglu_kit.<name>` from `compute`'s annotations, and returns the way to call it.

    `allocate` takes the same arguments and returns the unwritten outputs. `save` and `backward` are autograd's
    `setup_context` and `backward`. Without them, differentiating the result raises an error.
    """
    registered = torch.library.custom_op(f"{_namespace(compute.__module__)}::{name}", compute, mutates_args=())
    registered.register_fake(allocate)
    bare = _without_autograd(registered, compute, allocate)
    differentiable: Callable[..., Any] = registered
    if save is not None and backward is not None:
        registered.register_autograd(backward, setup_context=save)
        differentiable = _function(name, compute, save, backward)

    def call(*arguments: Any) -> Any:
        if forward_ad._current_level >= 0:
            _refuse_tangents(name, arguments)
        if torch.compiler.is_compiling():
            return (registered if _may_be_differentiated() else bare)(*arguments)
        if _observed():
            return registered(*arguments)
        needs_grad = False
        for argument in arguments:
            if isinstance(argument, Tensor):
                if type(argument) not in _PLAIN or argument.is_meta:
                    return registered(*arguments)
                needs_grad |= argument.requires_grad
        return (differentiable if needs_grad and torch.is_grad_enabled() else compute)(*arguments)

    return call


def _without_autograd(registered: Any, compute: Callable[..., Any], allocate: Callable[..., Any]) -> Any:
    """The same operator for compiled inference, where `custom_op`'s Python wrappers would take longer than it does."""
    name, library = f"{registered._name}_inference", registered._lib  # which a second definition replaces whole
    library.define(name + registered._schema, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, compute, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{library.ns}::{name}", allocate, lib=library)
    return getattr(getattr(torch.ops, library.ns), name).default


def _may_be_differentiated() -> bool:
    """While compiling, `requires_grad` is no guide: it goes stale when a tensor is written through a view."""
    # An exported program may be trained later. Torch 2.11's compiler takes `is_exporting()` to be always true.
    return torch.is_grad_enabled() or torch.compiler._is_exporting_flag or torch._C._are_functorch_transforms_active()


def _function(
    name: str, compute: Callable[..., Any], save: Callable[..., None], backward: Callable[..., Any]
) -> Callable[..., Any]:
    """The same as an autograd function. Where the operator has a list of results, that has a tuple."""
    listed = inspect.signature(compute).return_annotation == list[Tensor]

    def forward(ctx: Any, *arguments: Any) -> Any:
        output = compute(*arguments)
        save(ctx, arguments, output)
        return tuple(output) if listed else output

    def differentiate(ctx: Any, *gradients: Any) -> Any:
        return backward(ctx, gradients) if listed else backward(ctx, *gradients)

    methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
    return type(name, (torch.autograd.Function,), methods).apply  # type: ignore[attr-defined]


def _namespace(module: str) -> str:
    """A designer's folder keeps the names of the operator that it started as, and must not replace that one."""
    if module.startswith("swiglu_kit."):
        return "swiglu_kit"
    return f"swiglu_kit_{hashlib.sha256(module.encode()).hexdigest()[:16]}"


def _refuse_tangents(name: str, arguments: tuple[Any, ...]) -> None:
    """A kernel drops its inputs' tangents, which PyTorch would read as a derivative of zero."""
    # Inside nested torch.func transforms a tangent cannot be seen.
    if torch._C._are_functorch_transforms_active() or any(
        isinstance(argument, Tensor) and forward_ad.unpack_dual(argument).tangent is not None for argument in arguments
    ):
        raise NotImplementedError(f"{name} has no forward-mode derivative; use backward() or torch.autograd.grad")


def _observed() -> bool:
    """Whether a tracer, a dispatch mode or vmap has to see the operator."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )
