"""Starts, reuses and replaces the simulator's worker processes, and turns their failures into exceptions."""

import atexit
import contextlib
import os
import pickle
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from swiglu_kit.backends.ascend import calculator, failures, mirror
from swiglu_kit.backends.ascend.kernel import Launch
from swiglu_kit.errors import KernelError


def memory_limit() -> int:
    """Bytes that one job may take: SWIGLU_SIM_MEMORY in GiB, or half of the host's."""
    given = os.environ.get("SWIGLU_SIM_MEMORY")
    return int(float(given) * 2**30) if given else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2


class _Worker:
    def __init__(self, chip: str) -> None:
        library = calculator.library()
        self.scratch = Path(tempfile.mkdtemp(prefix="swiglu-sim-"))
        self.owner = os.getpid()
        # The cost model starts `python3` three times a run to draw pictures that nobody here looks at.
        (self.scratch / "python3").symlink_to(str(shutil.which("true")))
        search_path = [*mirror.search_path(chip, self.scratch), *sys.path]
        environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith(("ASCEND_", "TILE_FWK_"))},
            "ASCEND_SLOG_PRINT_TO_STDOUT": "1",  # else the compiler's real error goes unsaid
            "PATH": os.pathsep.join([str(self.scratch), os.environ.get("PATH", os.defpath)]),
            "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in search_path if entry),
            "PYTHONDONTWRITEBYTECODE": "1",
            "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
            "OMP_NUM_THREADS": "1",  # tiles are small, and thread pools do not survive a fork
        }
        with open(self.scratch / "log", "wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "swiglu_kit.backends.ascend.worker", self.scratch, library],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                cwd=self.scratch,
                env=environment,
                start_new_session=True,
            )
        atexit.register(self.stop)

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def stop(self) -> None:
        if os.getpid() != self.owner:
            return
        atexit.unregister(self.stop)
        self.kill()
        self.process.communicate()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def run(self, job: dict[str, Any], timeout_s: float) -> Any:
        assert self.process.stdin is not None and self.process.stdout is not None
        kernel, folder = job["kernel"], self.scratch / "job"
        root = sys.modules[kernel.package.partition(".")[0]]
        folder.mkdir()
        try:
            (folder / "package").write_bytes(pickle.dumps((root.__name__, root.__file__)))
            torch.save(job, folder / "request")
            with contextlib.suppress(BrokenPipeError):  # a dead worker is reported below
                self.process.stdin.write(b"%d\n" % memory_limit())
            if not select.select([self.process.stdout], [], [], timeout_s)[0]:
                raise TimeoutError(
                    f"kernel {kernel.name} did not finish in {timeout_s:g} s of simulation (SWIGLU_SIM_TIMEOUT)"
                )
            reply = self.process.stdout.readline()
            if not reply:
                log = (self.scratch / "log").read_text(errors="replace")
                raise RuntimeError(f"the simulator's worker died while running {kernel.name}\n{log[-2000:]}")
            if status := int(reply):
                cause = failures.explain(folder, status, Launch(kernel, job["arguments"]))
                raise KernelError(f"kernel {kernel.name} failed: {cause}")
            return torch.load(folder / "result", weights_only=False)
        finally:
            for litter in folder, self.scratch / ".pypto":
                shutil.rmtree(litter, ignore_errors=True)


_idle: defaultdict[tuple[int, str], list[_Worker]] = defaultdict(list)
_running: set[_Worker] = set()


def interrupt() -> None:
    """Ends the jobs that other threads wait for. Python joins those threads before it exits."""
    for worker in list(_running):
        worker.kill()


def submit(job: dict[str, Any], timeout_s: float) -> Any:
    """Runs one job. Each concurrent caller gets a worker of its own."""
    idle = _idle[os.getpid(), job["kernel"].chip]
    worker = _take(idle) or _Worker(job["kernel"].chip)
    _running.add(worker)
    try:
        result = worker.run(job, timeout_s)
    except KernelError:
        idle.append(worker)  # only its child failed
        raise
    except BaseException:
        worker.stop()
        raise
    finally:
        _running.discard(worker)
    idle.append(worker)
    return result


def _take(idle: list[_Worker]) -> _Worker | None:
    with contextlib.suppress(IndexError):
        while (worker := idle.pop()).process.poll() is not None:
            worker.stop()
        return worker
    return None
