"""Builds the arithmetic library of PyPTO's interpreter, which ships as source, once per torch and PyPTO version."""

import hashlib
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
# Runs a command, and kills its process group when the input closes: as it does at Ctrl-C, or if the caller is killed.
_TETHERED = 'exec 3<&0; (read _ <&3; kill -KILL 0) 2>&- & exec "$@" </dev/null'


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


def location() -> Path:
    """The calculator's file in the user's cache folder, whether or not it is built."""
    cache = Path(os.environ.get("SWIGLU_CACHE_DIR") or platformdirs.user_cache_dir("swiglu-kit"))
    name = f"calculator-pypto{PYPTO_VERSION}-torch{torch.__version__}-{platform.machine()}.so"
    return cache.expanduser().absolute() / name


def library() -> Path:
    """The built calculator. One that is missing or damaged is built, by one process at a time."""
    built = location()
    try:
        if not _whole(built):
            built.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{built}.lock"):
                if not _whole(built):
                    _build(built)
    except OSError as error:
        raise BackendUnavailableError(
            f"cannot write the simulator's calculator to {built.parent} ({error.strerror}); "
            "set SWIGLU_CACHE_DIR to a writable folder"
        ) from error
    return built


def _sealed(code: bytes) -> bytes:
    """With its digest at the end, which the loader ignores."""
    return code + hashlib.sha256(code).digest()


def _whole(built: Path) -> bool:
    return built.exists() and (content := built.read_bytes()) == _sealed(content[: -hashlib.sha256().digest_size])


def _build(target: Path) -> None:
    """It works beside the target, so that the next build can clear up after one that was killed."""
    prefix = f"{target.stem}.build-"
    for left in target.parent.iterdir():
        if left.name.startswith(prefix):
            shutil.rmtree(left, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=target.parent, ignore_cleanup_errors=True) as scratch:
        print("Building the Ascend simulator's calculator, once: about 30 s ...", file=sys.stderr, flush=True)
        code = _compile(Path(scratch))
        code.write_bytes(_sealed(code.read_bytes()))
        code.replace(target)


def _compile(scratch: Path) -> Path:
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
        with subprocess.Popen(
            ["/bin/sh", "-c", _TETHERED, "sh", str(_cmake()), *step],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env=os.environ | {"TMPDIR": str(scratch)},
            start_new_session=True,
        ) as process:
            assert process.stderr is not None
            errors = process.stderr.read().decode(errors="replace")
            process.wait()
        if process.returncode:
            raise BackendUnavailableError(
                f"building the simulator's calculator failed in {scratch.parent} (SWIGLU_CACHE_DIR):\n{errors[-2000:]}"
            )
    return scratch / "lib" / _LIBRARY
