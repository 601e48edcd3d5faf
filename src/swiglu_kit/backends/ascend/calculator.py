"""Builds the arithmetic library of PyPTO's interpreter, which ships as source, once per torch and PyPTO version."""

import importlib.metadata
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import platformdirs
import torch
from filelock import FileLock

from swiglu_kit.errors import BackendUnavailableError

PYPTO_VERSION = "0.2.0"
_LIBRARY = "libtile_fwk_calculator.so"


def pypto_folder() -> Path:
    spec = importlib.util.find_spec("pypto")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent


def _cmake() -> str | None:
    # pip puts cmake beside the interpreter, which is not on PATH unless the environment is activated.
    return shutil.which("cmake", path=os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")]))


def missing_requirement() -> str | None:
    """What to install before the simulator can run, or None."""
    extra = "install swiglu-kit's `ascend` extra (pip install '.[ascend]' in its folder)"
    if importlib.util.find_spec("pypto") is None:
        return f"the Ascend simulator needs pypto {PYPTO_VERSION}: {extra}"
    if (found := importlib.metadata.version("pypto")) != PYPTO_VERSION:
        return f"the Ascend simulator needs pypto {PYPTO_VERSION}, not {found}: {extra}"
    if shutil.which("g++") is None:
        return "the Ascend simulator needs g++: install it with the system's package manager (apt install g++)"
    if _cmake() is None:
        return f"the Ascend simulator needs cmake: {extra}"
    return None


def library() -> Path:
    """The built calculator. It appears by one rename, so a half-built one is never seen."""
    cache = Path(os.environ.get("SWIGLU_CACHE_DIR") or platformdirs.user_cache_dir("swiglu-kit")).absolute()
    built = cache / f"calculator-pypto{PYPTO_VERSION}-torch{torch.__version__}-{platform.machine()}.so"
    if built.exists():
        return built
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{built}.lock"):
            if not built.exists():
                print("Building the Ascend simulator's calculator, once: about 30 s ...", file=sys.stderr, flush=True)
                _build(built)
    except OSError as error:
        raise BackendUnavailableError(
            f"cannot write the simulator's calculator to {cache} ({error.strerror}); "
            "set SWIGLU_CACHE_DIR to a writable folder"
        ) from error
    return built


def _build(target: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="swiglu-build-") as scratch:
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_INSTALL_PREFIX": scratch,
            "PY3_MOD_TORCH_VERSION": torch.__version__,
            "PY3_MOD_TORCH_ROOT_PATH": Path(torch.__file__).parent,
            "PY3_MOD_TORCH_C_GLIBCXX_USE_CXX11_ABI": int(torch.compiled_with_cxx11_abi()),
        }
        source, build = str(pypto_folder() / "lib/calculator"), f"{scratch}/build"
        configure = ["-S", source, "-B", build, *(f"-D{name}={value}" for name, value in settings.items())]
        for step in configure, ["--build", build, "-j2"], ["--install", build]:
            done = subprocess.run([str(_cmake()), *step], capture_output=True, text=True, errors="replace")
            if done.returncode:
                raise BackendUnavailableError(f"building the simulator's calculator failed:\n{done.stderr[-2000:]}")
        partial = target.with_suffix(".partial")
        try:
            shutil.copy(Path(scratch, "lib", _LIBRARY), partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
