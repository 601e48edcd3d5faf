"""Recognises a gated SiLU MLP by running its `forward` on symbols and reading the formula that comes out.

No tensor is touched and no child is called, so it works on the meta device and fires no hook.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from swiglu_kit.nn import Wiring, is_bare
from swiglu_kit.peers import eager_swiglu

# A function that names anything else, its own module's attributes apart, may do what symbols cannot see.
_VOCABULARY = {"torch", "nn", "F", "functional", "silu", "sigmoid", "mul", "chunk", "clamp"}


@dataclass(frozen=True)
class _Term:
    """Stands for a tensor. It has only the operations of SwiGLU: any other raises an error."""

    operation: str
    operands: tuple[Any, ...] = ()

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], _: Any, args: Any, kwargs: Any = None) -> Any:
        return getattr(cls, function.__name__)(*args, **(kwargs or {}))

    def __bool__(self) -> bool:
        raise TypeError("the formula depends on a tensor's value")

    def mul(self, other: "_Term") -> "_Term":
        factors = [f for term in (self, other) for f in (term.operands if term.operation == "product" else [term])]
        return _Term("product", tuple(sorted(factors, key=repr)))

    __mul__ = mul

    def sigmoid(self) -> "_Term":
        return _Term("sigmoid", (self,))

    def silu(self, inplace: bool = False) -> "_Term":
        return self * self.sigmoid()

    def clamp(self, min: float | None = None, max: float | None = None) -> "_Term":
        return _Term("clamp", (self, min, max))

    def chunk(self, chunks: int, dim: int = 0) -> list["_Term"]:
        return [_Term("chunk", (self, index, chunks, dim)) for index in range(chunks)]

    def limits(self) -> Iterator[float]:
        if self.operation == "clamp" and (self.operands[2] or 0) > 0:
            yield self.operands[2]
        for operand in self.operands:
            if isinstance(operand, _Term):
                yield from operand.limits()


_X = _Term("x")


def _called(child: str, argument: _Term) -> _Term:
    return _Term("call", (child, argument))


class Formula(NamedTuple):
    """What a module computes, and what that rests on."""

    wiring: Wiring
    limit: float | None
    activations: tuple[tuple[str, Any], ...]  # the children that are part of the activation: name, (class, forward)
    settings: tuple[tuple[str, str, Any], ...]  # the attributes read: the child ("" for the module), name and value

    def holds(self, module: nn.Module) -> bool:
        """Whether the module still computes this, with nothing hooked onto its activation."""
        children: dict[str, Any] = module._modules
        for name, (kind, forward) in self.activations:
            if not is_bare(children.get(name), kind, forward):
                return False
        for child, name, value in self.settings:
            attributes = (children[child] if child else module).__dict__
            if name not in attributes or attributes[name] != value:
                return False
        return all(name in children for name in (*self.wiring.inner, self.wiring.down))


@dataclass
class _Trace:
    projections: list[str] = field(default_factory=list)
    activations: dict[str, tuple[type, Any]] = field(default_factory=dict)
    settings: list[tuple[str, str, Any]] = field(default_factory=list)

    def run(self, forward: Any, module: nn.Module, path: str, x: _Term) -> Any:
        trace = self

        class StandIn:
            __slots__ = ()  # so that a forward which stores something fails

            def __getattr__(self, name: str) -> Any:
                return trace.attribute(module, path, name)

        return _readable(forward, {*vars(module), *module._modules} - {"training"})(StandIn(), x)

    def attribute(self, module: nn.Module, path: str, name: str) -> Any:
        child = module._modules.get(name)
        if child is not None and not path:
            return lambda x: self.call(child, name, x)
        value = vars(module)[name]
        self.settings.append((path, name, value))
        plain = value is None or isinstance(value, (bool, int, float, str))
        return value if plain or value in (nn.functional.silu, torch.sigmoid) else _readable(value, set())

    def call(self, child: nn.Module, name: str, x: _Term) -> _Term:
        """A child is part of the activation if it is SiLU or a sigmoid. Any other is taken for a projection."""
        inside = _Trace()
        result = inside.attempt(type(child).forward, child, name, x)
        if result in (x.silu(), x.sigmoid()):
            self.activations[name] = type(child), type(child).forward
            self.settings += inside.settings
            return result
        self.projections.append(name)
        return _called(name, x)

    def attempt(self, forward: Any, module: nn.Module, path: str, x: _Term) -> Any:
        try:
            return self.run(forward, module, path, x)
        except Exception:  # whatever a foreign forward raises on symbols, it is not our formula
            return None


def _readable(function: Any, attributes: set[str]) -> Callable[..., Any]:
    code = function.__code__
    if code.co_freevars or any(map(inspect.iscode, code.co_consts)) or set(code.co_names) - _VOCABULARY - attributes:
        raise TypeError(f"{function} does more than symbols can follow")
    return function


def recognise(module: nn.Module, forward: Any) -> Formula | None:
    """The formula of `forward(module, x)`, if it is down(silu(gate(x)) * up(x)), clamped or not, and nothing more."""
    trace = _Trace()
    result = trace.attempt(forward, module, "", _X)
    if not isinstance(result, _Term) or len(trace.projections) not in (2, 3):
        return None
    *inner, down = trace.projections
    limit = next(result.limits(), None)
    for gate_first in True, False:
        wiring = Wiring(tuple(inner), down, gate_first)
        hidden: Any = eager_swiglu(*wiring.gate_and_up([_called(name, _X) for name in inner]), limit)
        if result == _called(down, hidden):
            return Formula(wiring, limit, tuple(trace.activations.items()), tuple(trace.settings))
    return None
