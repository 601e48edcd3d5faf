"""Puts our kernels into an existing model."""

import functools
import inspect
from typing import Any, NamedTuple

from torch import nn

from swiglu_kit import arguments
from swiglu_kit.nn import can_fuse, fused_forward
from swiglu_kit.recognition import Formula, recognise


class _Plan(NamedTuple):
    forward: Any  # the function that the formula was read from
    formula: Formula
    recompute: bool
    backend: str | None


def patch(model: nn.Module, *, recompute: bool = False, backend: str | None = None) -> int:
    """Makes the model's gated SiLU MLPs run our kernels, in place, and returns how many it changed.

    Every module, parameter and state-dict key stays what it was. MLPs that are already patched take the new
    `recompute` and `backend`, which are as in `swiglu_mlp`, but are not counted again.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    arguments.check_options(backend, None)
    count = 0
    for module in model.modules():
        kind: Any = type(module)
        forward = inspect.getattr_static(kind, "forward")
        unpatched = inspect.getattr_static(getattr(forward, "patched_from", kind), "forward")
        if not _runs_own_forward(module, forward, unpatched) or (formula := recognise(module, unpatched)) is None:
            continue
        count += "_swiglu_plan" not in vars(module)
        vars(module)["_swiglu_plan"] = _Plan(unpatched, formula, recompute, backend)
        if forward is unpatched:
            module.__class__ = kind = _patched_class(kind)
            if "_old_forward" in vars(module):
                vars(module)["_old_forward"] = kind.forward.__get__(module)
            else:  # Accelerate, when its hook is removed, leaves the class's own forward bound to the instance
                vars(module).pop("forward", None)
    return count


def _runs_own_forward(module: nn.Module, *own: Any) -> bool:
    """Accelerate's `device_map` wraps a module's forward, and keeps the real one as `_old_forward`."""
    replaced = vars(module).get("_old_forward", vars(module).get("forward"))
    return replaced is None or getattr(replaced, "__func__", None) in own


@functools.cache
def _patched_class(original: Any) -> Any:
    """A subclass of the same name. A `forward` set on the instance would tie DataParallel's replicas to it."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self._swiglu_plan is not None and len(args) == 1 and not kwargs:
            unpatched, formula, recompute, backend = self._swiglu_plan
            if can_fuse(args[0], backend) and original.forward is unpatched and formula.holds(self):
                return fused_forward(self._modules, formula.wiring, args[0], formula.limit, recompute, backend)
        return original.forward(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> Any:
        return _blank, (original,), self.__getstate__()

    vars(forward).update(patched_from=original, __signature__=inspect.signature(original.forward))
    members = {"forward": forward, "_swiglu_plan": None, "__reduce_ex__": reduce, "__module__": original.__module__}
    return type(original.__name__, (original,), members)


def _blank(original: type) -> nn.Module:
    """For pickle and deepcopy, which cannot find a patched class by its name."""
    return object.__new__(_patched_class(original))
