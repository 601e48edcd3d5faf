"""The Ascend simulator under faults: each ends in a clear error, leaves nothing behind, and the next call works."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import faulty
import pytest
import torch
from processes import assert_gone, ended, wait_until
from support import backends

import swiglu_kit
from swiglu_kit import BackendUnavailableError, KernelError
from swiglu_kit.backends import ascend
from swiglu_kit.backends.ascend import calculator, pool
from swiglu_kit.backends.ascend.tiles import VectorTiles

SOURCE = Path(faulty.__file__).with_name("kernels_pypto.py")
pytestmark = [backends("ascend"), pytest.mark.usefixtures("simulated")]


def hanging_processes(mark):
    """The job's process and its worker, once the kernel has started to hang."""
    wait_until(mark.exists)
    return [int(pid) for pid in mark.read_text().split()]


def assert_a_call_works():
    x = torch.arange(40 * 64.0).view(40, 64)
    with ascend.record():
        assert torch.equal(faulty.double(x), 2 * x)


def a_ready_worker():
    """The one that the next call gets."""
    assert_a_call_works()
    return pool._idle[os.getpid(), "910B"][-1]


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
    worker = a_ready_worker()
    with monkeypatch.context() as patch, pytest.raises(TimeoutError, match="double did not finish in 2 s"):
        patch.setenv("SWIGLU_SIM_TIMEOUT", "2")
        faulty.double(torch.ones(9, 64), "hang", tmp_path / "mark")
    assert_gone(worker.process.pid, *(pid for mark in tmp_path.glob("mark") for pid in mark.read_text().split()))
    assert not worker.scratch.exists()
    assert_a_call_works()


@pytest.mark.parametrize(
    ("victim", "error", "message"),
    [(0, KernelError, "crashed with SIGKILL"), (1, BackendUnavailableError, "worker died while running double")],
    ids=["job", "worker"],
)
def test_a_process_killed_during_a_job(tmp_path, monkeypatch, victim, error, message):
    monkeypatch.setenv("SWIGLU_SIM_TIMEOUT", "300")
    with ThreadPoolExecutor(1) as threads:
        call = threads.submit(faulty.double, torch.ones(9, 64), "hang", tmp_path / "mark")
        pids = hanging_processes(tmp_path / "mark")
        folder = Path(f"/proc/{pids[victim]}/cwd").resolve()
        os.kill(pids[victim], signal.SIGKILL)
        with pytest.raises(error, match=message):
            call.result()
    assert_gone(*pids[: victim + 1])
    assert not folder.exists()
    assert_a_call_works()


@pytest.mark.parametrize("fault", ["killed", "folder cleared"])
def test_an_idle_worker_is_replaced(fault):
    worker = a_ready_worker()
    if fault == "killed":
        worker.kill()
        assert_gone(worker.process.pid)
    else:
        shutil.rmtree(worker.scratch)
    assert_a_call_works()
    assert ended(worker.process.pid) and not worker.scratch.exists()


def test_a_full_temporary_folder(monkeypatch):
    worker, save = a_ready_worker(), torch.save
    with monkeypatch.context() as patch, pytest.raises(BackendUnavailableError, match="set TMPDIR to a writable"):
        patch.setattr(torch, "save", lambda job, path: save(job, "/dev/full"))
        faulty.double(torch.ones(9, 64))
    assert ended(worker.process.pid) and not worker.scratch.exists()
    assert_a_call_works()


def test_tensors_past_the_memory_limit_are_refused_at_once(monkeypatch):
    monkeypatch.setenv("SWIGLU_SIM_MEMORY", "8")
    monkeypatch.setattr(pool, "submit", pytest.fail)
    weight = torch.ones(1).expand(40000, 40000)
    with pytest.raises(ValueError, match=r"12,2\d\d\.\d MiB of tensors.* 512\.0 MiB at a time \(SWIGLU_SIM_MEMORY"):
        swiglu_kit.fused_swiglu(torch.ones(1, 40000), weight, weight, backend="ascend")


@pytest.mark.parametrize("value", ["8G", "0", "nan"])
@pytest.mark.parametrize("name", ["SWIGLU_SIM_MEMORY", "SWIGLU_SIM_TIMEOUT"])
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} is '{value}'; it must be a positive number"):
        faulty.double(torch.ones(9, 64))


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
    assert_gone(*pids)
    assert not litter(tmp_path)


def test_a_private_name_that_has_moved_is_named(python):
    process = python(
        "from swiglu_kit.backends.ascend import internals\n"
        "del internals.JitCallableWrapper._setup_verify_data\n"
        "internals.interpret_on_host()"
    )
    assert "no JitCallableWrapper._setup_verify_data; the simulator is written for 0.2.0" in process.communicate()[0]
