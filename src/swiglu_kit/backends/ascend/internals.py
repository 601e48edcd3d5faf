"""All that touches PyPTO 0.2.0's private names. Only the simulator's worker imports this.

In simulation mode PyPTO gives its interpreter zeros and drops its results. These hooks hand it the real CPU tensors
and copy the results back. Its cost model is the reverse: it copies data that it never reads.
"""

import ctypes
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pypto
from pypto import pypto_impl
from pypto.cost_model import _pto_to_tensor_data
from pypto.frontend.parser.entry import JitCallableWrapper
from pypto.frontend.parser.parser import Parser

from swiglu_kit.backends.ascend.chip import CYCLES_PER_US, Task

_PROGRAM_DATA = "_ZN3npu8tile_fwk11ProgramData11GetInstanceEv"


def interpret_on_host() -> None:
    """From now on, a kernel called with `enable_pass_verify` fills its output tensors."""
    _hook("_setup_verify_data", _hand_over)
    _hook("_run_with_cpu", _read_back)


def time_without_data() -> None:
    """From now on, the cost model gets only what can steer a kernel: INT32 values and run-time dimensions."""
    _hook("_run_with_cpu", _run_cost_model)


def parse_tensor_class_once() -> None:
    """PyPTO parses the source of its Tensor class for each annotation, which is most of a small kernel's trace."""
    parse = Parser._get_function_def_from_func
    tree = parse(None, pypto.Tensor)
    Parser._get_function_def_from_func = lambda self, callee: tree if callee is pypto.Tensor else parse(self, callee)


def draw_nothing() -> None:
    """Stops the cost model from writing graphs and pictures."""
    pypto.set_global_config("simulation.draw_function_graph", False)
    arguments = pypto.get_global_config("simulation.args")
    pypto.set_global_config("simulation.args", [*arguments, "Model.drawPngThresholdCycle=0"])


def _hook(name: str, function: Callable[..., None]) -> None:
    if not hasattr(JitCallableWrapper, name):
        raise RuntimeError(f"this PyPTO has no JitCallableWrapper.{name}; the simulator is written for 0.2.0")
    setattr(JitCallableWrapper, name, staticmethod(function))


def _run_cost_model(tensors: list[Any], _outputs: list[Any]) -> None:
    # It copies each tensor three times. Static dimensions are compiled in by now, so they can shrink to 1.
    for tensor in tensors:
        if tensor.dtype != pypto.DT_INT32:
            sizes = zip(tensor.shape, tensor.ori_shape, strict=True)
            tensor.ori_shape = [min(size, 1) if isinstance(traced, int) else size for traced, size in sizes]
    pypto_impl.CostModelRunOnceDataFromHost(_pto_to_tensor_data(tensors), [])


def _hand_over(tensors: list[Any]) -> None:
    pypto_impl.SetVerifyData(_pto_to_tensor_data(tensors), [], [])


def _read_back(tensors: list[Any], _outputs: list[Any]) -> None:
    # PyPTO has no call for this. ProgramData starts with a vector of shared pointers (16 bytes each) to byte vectors.
    instance = ctypes.CDLL(str(Path(pypto.__file__).parent / "lib/libtile_fwk_interface.so"))[_PROGRAM_DATA]
    instance.restype = ctypes.c_void_p

    def word(address: int) -> int:
        return ctypes.c_uint64.from_address(address).value

    for index, tensor in enumerate(tensors):
        vector = word(word(instance()) + 16 * index)
        ctypes.memmove(tensor.data_ptr, word(vector), word(vector + 8) - word(vector))


def read_tasks(folder: Path) -> list[Task]:
    """What the cost model scheduled on the cube and vector cores, in microseconds from the first task's start."""
    found = []
    for report in folder.glob("**/CostModel*/_simulate.swim.json"):
        for core in json.loads(report.read_text()):
            kind = core["coreType"]
            if kind[:3] in ("AIC", "AIV") and "PU" not in kind:
                unit = "cube" if kind.startswith("AIC") else "vector"
                found += [(unit, core["blockIdx"], task["execStart"], task["execEnd"]) for task in core["tasks"]]
    first = min((start for _, _, start, _ in found), default=0)
    return [
        Task(unit, core, (start - first) / CYCLES_PER_US, (end - first) / CYCLES_PER_US)
        for unit, core, start, end in found
    ]
