"""Where tests run: every backend that this host has. With no GPU, Triton runs in its interpreter."""

import gc
import importlib.util
import os
from dataclasses import dataclass

import pytest
import torch
from filelock import FileLock

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton kernels are imported
if importlib.util.find_spec("torch_npu"):
    importlib.import_module("torch_npu")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers already fill the cores

from swiglu_kit import backends, outputs
from swiglu_kit.backends import ascend
from swiglu_kit.tools.trial import Trial


@dataclass(frozen=True)
class Target:
    backend: str
    device: torch.device

    @property
    def interpreted(self):
        return self.device.type == "cpu" and self.backend != "torch"

    @property
    def half(self):
        """The 16-bit dtype to test: BF16, except in Triton's interpreter, which does not round or multiply it right."""
        return torch.float16 if self.interpreted and self.backend == "triton" else torch.bfloat16

    def trial(self, cases, shape, dtype=None, seed=0):
        return Trial(cases, shape, self.backend, self.device, dtype or self.half, seed)


def host_target(backend):
    """The backend on its accelerator, or else on the CPU. What is missing is a skip, but in CI a failure."""
    kind = {"ascend": "npu", "triton": "cuda"}.get(backend, "cpu")
    device = torch.device(kind if hasattr(torch, kind) and getattr(torch, kind).is_available() else "cpu")
    if reason := backends.obstacle(backend, device):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return Target(backend, device)


def pytest_configure(config):
    for backend in backends.NAMES:
        config.addinivalue_line("markers", f"{backend}: runs on the {backend} backend")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """So that `-m ascend` selects one backend's tests."""
    for item in items:
        if hasattr(item, "callspec") and "target" in item.callspec.params:
            item.add_marker(item.callspec.params["target"])


@pytest.fixture(params=backends.NAMES)
def target(request):
    """Each backend in turn. Narrow it with `@pytest.mark.parametrize("target", [...], indirect=True)`."""
    chosen = host_target(request.param)
    yield chosen
    if chosen.device.type != "cpu":  # pytest's other workers share the device
        torch.get_device_module(chosen.device).empty_cache()


@pytest.fixture
def accelerator(target):
    if target.device.type == "cpu":
        pytest.skip(f"needs real hardware for the {target.backend} backend")
    return target


@pytest.fixture
def simulated(target):
    if not target.interpreted:
        pytest.skip("this host runs PyPTO on its NPU")
    return target


@pytest.fixture
def affordable(target, shape):
    """Triton's interpreter runs a program for each row in Python, so cases of many rows are left to a GPU."""
    if target.interpreted and target.backend == "triton" and shape["m"] > 100:
        pytest.skip("too many rows for Triton's interpreter")


@pytest.fixture
def numbers_only():
    """Skips PyPTO's compiler passes, which take most of a small simulated call. It yields the launches made."""
    with ascend.record() as launches:
        yield launches


@pytest.fixture(autouse=True)
def _poisoned_outputs():
    with outputs.poisoned():
        yield


@pytest.fixture
def whole_device(accelerator, tmp_path_factory):
    """For tests that take up to 25 GB: they run one at a time across pytest's workers, and give the memory back."""
    module = torch.get_device_module(accelerator.device)
    if module.get_device_properties(accelerator.device).total_memory < 30 << 30:
        pytest.skip("needs 30 GB of device memory")
    with FileLock(tmp_path_factory.getbasetemp().parent / "whole-device.lock"):
        yield accelerator
        gc.collect()
        module.empty_cache()
