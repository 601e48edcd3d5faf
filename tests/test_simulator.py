"""The Ascend simulator under faults: each ends in a clear error, leaves nothing behind, and the next call works."""

import importlib.metadata
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import faulty
import pytest
import torch
from support import backends

import swiglu_kit
from swiglu_kit import BackendUnavailableError, KernelError
from swiglu_kit.backends import ascend
from swiglu_kit.backends.ascend import calculator
from swiglu_kit.backends.ascend.tiles import VectorTiles

SOURCE = Path(faulty.__file__).with_name("kernels_pypto.py")
pytestmark = backends("ascend")


@pytest.fixture(autouse=True)
def _simulator(target):
    if not target.interpreted:
        pytest.skip("this host runs PyPTO on its NPU")


def ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except OSError:
        return True


def wait_until(holds):
    deadline = time.monotonic() + 300
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def hanging_processes(mark):
    """The job's process and its worker, once the kernel has started to hang."""
    wait_until(mark.exists)
    return [int(pid) for pid in mark.read_text().split()]


def assert_a_call_works():
    x = torch.arange(40 * 64.0).view(40, 64)
    with ascend.record():
        assert torch.equal(faulty.double(x), 2 * x)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("python", "AttributeError: module 'pypto' has no attribute 'silu'"),
        ("helper", "KeyError: 'scale'"),
        ("shapes", "shape not support binary operation"),
        ("segfault", "it crashed with SIGSEGV"),
    ],
)
def test_an_error_has_its_cause_and_line(fault, cause, capfd):
    with pytest.raises(KernelError) as raised:
        faulty.double(torch.ones(9, 64), fault)
    number, line = next((i, s) for i, s in enumerate(SOURCE.read_text().splitlines(), 1) if s.endswith(f"# {fault}"))
    assert cause in str(raised.value)
    assert str(raised.value).endswith(f"at {SOURCE}:{number}: {line.strip()}")
    assert_a_call_works()
    assert capfd.readouterr().out == ""


def test_a_tile_too_large_gets_the_compilers_own_message():
    """The interpreter would accept it, so this also shows that a first call runs the compiler's passes."""
    with pytest.raises(KernelError, match=r"\n  Alloc .* size \[524288\] exceeds MEM_UB size \[196608\]") as raised:
        faulty.double(torch.ones(9, 1024), tiles=VectorTiles(tile_m=128, vec_m=128, vec_n=1024))
    assert ".so" not in str(raised.value)
    assert_a_call_works()


def test_a_kernel_that_never_ends(tmp_path, monkeypatch):
    assert_a_call_works()
    with monkeypatch.context() as patch, pytest.raises(TimeoutError, match="double did not finish in 1 s"):
        patch.setenv("SWIGLU_SIM_TIMEOUT", "1")
        faulty.double(torch.ones(9, 64), "hang", tmp_path / "mark")
    assert_a_call_works()


def test_a_worker_killed_during_a_job(tmp_path, monkeypatch):
    monkeypatch.setenv("SWIGLU_SIM_TIMEOUT", "300")
    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(faulty.double, torch.ones(9, 64), "hang", tmp_path / "mark")
        job, worker = hanging_processes(tmp_path / "mark")
        os.kill(worker, signal.SIGKILL)
        with pytest.raises(RuntimeError, match="worker died while running double"):
            call.result()
    wait_until(lambda: ended(job))
    assert_a_call_works()


def test_threads_get_their_own_results(numbers_only):
    inputs = [torch.full((9 + index, 64), float(index)) for index in range(6)]
    with ThreadPoolExecutor(2) as threads:
        for x, y in zip(inputs, threads.map(faulty.double, inputs), strict=True):
            assert torch.equal(y, 2 * x)


def test_leaving_out_the_data_changes_no_time():
    tasks = faulty.timeline(1600, 1024)
    assert len(tasks) >= 1600 // 16
    assert tasks == faulty.timeline(1600, 1024, with_data=True)


@pytest.fixture
def python(tmp_path):
    """Starts a user's script with empty home, working and temporary folders, all under tmp_path/user."""
    folders = {name: tmp_path / "user" / name for name in ("HOME", "PWD", "TMPDIR")}
    for folder in folders.values():
        folder.mkdir(parents=True)
    settings = {"SWIGLU_CACHE_DIR": calculator.library().parent, "PYTHONPATH": os.pathsep.join(sys.path), **folders}
    environment = os.environ | {name: str(value) for name, value in settings.items()}

    def start(script):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([sys.executable, "-c", script], cwd=folders["PWD"], env=environment, **pipes)

    return start


def litter(tmp_path):
    return list(tmp_path.glob("user/*/*"))


def test_no_noise_no_litter_and_no_vendor_imports(python, tmp_path):
    process = python(
        "import sys, torch, swiglu_kit\n"
        "print(sorted({'pypto', 'triton'} & sys.modules.keys()))\n"
        "print(round(swiglu_kit.silu(torch.ones(3, 64), backend='ascend')[2, 63].item(), 4), 'pypto' in sys.modules)"
    )
    assert process.communicate()[0] == "[]\n0.7311 False\n"
    assert not litter(tmp_path)


def test_timing_takes_no_memory_for_the_tensors(python):
    """Two tensors of 1 GiB each, which the caller never touches."""
    process = python(
        "import atexit, resource, faulty\n"
        "faulty.simulator.time_cache.remembered = lambda job, simulate: simulate()[0]\n"
        "atexit.register(lambda: print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss))\n"  # after the worker
        "print(len(faulty.timeline(1024, 1 << 18)))"
    )
    tasks, peak_kib = map(int, process.communicate()[0].split())
    assert tasks >= 1024 // 16
    assert 100 << 10 < peak_kib < 1536 << 10


@pytest.mark.parametrize("signal_", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "killed"])
def test_an_interrupted_caller_leaves_nothing_behind(python, tmp_path, signal_):
    process = python(
        "import signal, torch, faulty\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # a background job inherits it ignored
        f"faulty.double(torch.ones(9, 64), 'hang', {str(tmp_path / 'mark')!r})"
    )
    pids = hanging_processes(tmp_path / "mark")
    process.send_signal(signal_)
    process.communicate()
    wait_until(lambda: all(map(ended, pids)))
    assert not litter(tmp_path)


def test_a_private_name_that_has_moved_is_named(python):
    process = python(
        "from swiglu_kit.backends.ascend import internals\n"
        "del internals.JitCallableWrapper._setup_verify_data\n"
        "internals.interpret_on_host()"
    )
    assert "no JitCallableWrapper._setup_verify_data; the simulator is written for 0.2.0" in process.communicate()[0]


@pytest.mark.parametrize(
    ("module", "lookup", "name", "found", "advice"),
    [
        (importlib.util, "find_spec", "pypto", None, r"needs pypto 0\.2\.0: install swiglu-kit's `ascend` extra"),
        (importlib.metadata, "version", "pypto", "0.3.0", r"needs pypto 0\.2\.0, not 0\.3\.0"),
        (shutil, "which", "g++", None, r"needs g\+\+.*apt install g\+\+"),
        (shutil, "which", "cmake", None, "needs cmake: install swiglu-kit's `ascend` extra"),
    ],
    ids=["pypto", "another pypto", "g++", "cmake"],
)
def test_what_is_missing_is_named(monkeypatch, module, lookup, name, found, advice):
    real = getattr(module, lookup)
    monkeypatch.setattr(module, lookup, lambda asked, *a, **k: found if asked == name else real(asked, *a, **k))
    swiglu_kit.backends.choose.cache_clear()
    swiglu_kit.backends.load.cache_clear()
    with pytest.raises(BackendUnavailableError, match=advice):
        swiglu_kit.silu(torch.ones(4), backend="ascend")


def test_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SWIGLU_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with pytest.raises(BackendUnavailableError, match="set SWIGLU_CACHE_DIR to a writable folder"):
        calculator.library()


def test_a_failed_build_leaves_no_calculator(tmp_path, monkeypatch):
    monkeypatch.setenv("SWIGLU_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXXFLAGS", "--no-such-flag")
    with pytest.raises(BackendUnavailableError, match=r"(?s)calculator failed.*no-such-flag"):
        calculator.library()
    assert {path.suffix for path in tmp_path.iterdir()} <= {".lock"}


def test_two_first_runs_build_once(tmp_path, monkeypatch, capsys):
    builds, together = [], threading.Barrier(2)

    def build(path):
        builds.append(path)
        time.sleep(0.2)
        path.touch()

    monkeypatch.setenv("SWIGLU_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(calculator, "_build", build)
    with ThreadPoolExecutor(2) as threads:
        found = set(threads.map(lambda _: (together.wait(), calculator.library())[1], range(2)))
    assert list(found) == builds
    assert capsys.readouterr().err.count("Building") == 1
