"""Operators by name: every folder of `swiglu_kit.ops`, through the table in its `cases.py`."""

import functools
import importlib
import pkgutil
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from swiglu_kit import ops

if TYPE_CHECKING:
    from swiglu_kit.cases import Cases


@dataclass(frozen=True)
class Operator:
    """An operator's public function, with its table of cases."""

    cases: "Cases"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.cases.function(*args, **kwargs)

    __call__ = forward

    def forward_fp32(self, *args: Any, **kwargs: Any) -> Any:
        """The same kernels on inputs widened to FP32: the result before its one cast."""

        def widened(value: Any) -> Any:
            narrow = isinstance(value, torch.Tensor) and value.dtype in (torch.float16, torch.bfloat16)
            return value.float() if narrow else value

        device = next((v.device.type for v in (*args, *kwargs.values()) if isinstance(v, torch.Tensor)), "cpu")
        with torch.autocast(device, enabled=False):
            return self.forward(*map(widened, args), **{name: widened(value) for name, value in kwargs.items()})


class KernelRegistry:
    @functools.cached_property
    def _operators(self) -> dict[str, Operator]:
        folders = [folder.name for folder in pkgutil.iter_modules(ops.__path__) if folder.ispkg]
        tables = [importlib.import_module(f"{ops.__name__}.{folder}.cases").CASES for folder in folders]
        return {cases.name: Operator(cases) for table in tables for cases in table}

    def names(self) -> list[str]:
        return sorted(self._operators)

    def get_op(self, name: str) -> Operator:
        if name not in self._operators:
            raise ValueError(f"there is no operator {name!r}; the operators are {', '.join(self.names())}")
        return self._operators[name]


kernel_registry = KernelRegistry()
