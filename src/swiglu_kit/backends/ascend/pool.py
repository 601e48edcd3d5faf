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

from swiglu_kit.backends.ascend import calculator, failures, limits, mirror
from swiglu_kit.backends.ascend.kernel import Launch
from swiglu_kit.errors import BackendUnavailableError, KernelError

_FULL_BYTES = 1 << 20  # a job that fails with less than this free has run out of disk


class _Worker:
    def __init__(self, chip: str) -> None:
        library = calculator.library()
        self.scratch = Path(tempfile.mkdtemp(prefix="swiglu-sim-"))
        self.owner = os.getpid()
        try:
            self.process = self._start(chip, library)
        except BaseException:
            shutil.rmtree(self.scratch, ignore_errors=True)
            raise
        atexit.register(self.stop)

    def _start(self, chip: str, library: Path) -> subprocess.Popen[bytes]:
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
            return subprocess.Popen(
                [sys.executable, "-m", "swiglu_kit.backends.ascend.worker", self.scratch, library],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                cwd=self.scratch,
                env=environment,
                start_new_session=True,
            )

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
        try:
            _write(job, folder)
            with contextlib.suppress(BrokenPipeError):  # a dead worker is reported below
                self.process.stdin.write(b"%d\n" % limits.memory_bytes())
            if not select.select([self.process.stdout], [], [], timeout_s)[0]:
                raise TimeoutError(
                    f"kernel {kernel.name} did not finish in {timeout_s:g} s of simulation (SWIGLU_SIM_TIMEOUT)"
                )
            reply = self.process.stdout.readline()
            if not reply:
                log = (self.scratch / "log").read_text(errors="replace")
                raise BackendUnavailableError(f"the simulator's worker died while running {kernel.name}\n{log[-2000:]}")
            if status := int(reply):
                if shutil.disk_usage(folder).free < _FULL_BYTES:
                    raise _no_room(folder)
                cause = failures.explain(folder, status, Launch(kernel, job["arguments"]))
                raise KernelError(f"kernel {kernel.name} failed: {cause}")
            return torch.load(folder / "result", weights_only=False)
        finally:
            for litter in folder, self.scratch / ".pypto":
                shutil.rmtree(litter, ignore_errors=True)


def _write(job: dict[str, Any], folder: Path) -> None:
    root = sys.modules[job["kernel"].package.partition(".")[0]]
    try:
        folder.mkdir()
        (folder / "package").write_bytes(pickle.dumps((root.__name__, root.__file__)))
        torch.save(job, folder / "request")
    except (OSError, RuntimeError) as error:  # torch's own error for a full disk names no cause
        raise _no_room(folder) from error


def _no_room(folder: Path) -> BackendUnavailableError:
    return BackendUnavailableError(
        f"cannot write the simulator's files to {folder.parents[1]}; set TMPDIR to a writable folder with room"
    )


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
        # A long-lived caller's worker may have been killed, or its folder cleared away as stale.
        while (worker := idle.pop()).process.poll() is not None or not (worker.scratch / "python3").exists():
            worker.stop()
        return worker
    return None
