"""The simulator's worker: `python -m swiglu_kit.backends.ascend.worker SCRATCH CALCULATOR`.

Any failure poisons a PyPTO process, and some crash it. So this process only loads the libraries, and forks a fresh
child for each job. A line on standard input, with the bytes of memory that it may take, starts the job in SCRATCH/job;
the child's exit status is the reply.
"""

import ctypes
import faulthandler
import gc
import hashlib
import importlib.util
import inspect
import mmap
import os
import pickle
import select
import shutil
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

import torch

from swiglu_kit.backends.ascend import unread_traces

_preloaded: set[str] = set()
_libraries: set[str] = set()  # modules that only change with a version: Python's, torch's and PyPTO's


def _import_package(name: str, origin: str) -> None:
    """A designer's operator folder is on no search path."""
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, origin)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])


def _sources(folder: Path) -> dict[str, str] | None:
    """Digests of the files that this job's code came from, or None if one may have changed since it was read."""
    files = {
        name: Path(file)
        for name, m in list(sys.modules.items())
        if name not in _libraries and (file := getattr(m, "__file__", None))
    }
    try:
        digests = {str(file): hashlib.sha256(file.read_bytes()).hexdigest() for file in files.values()}
        # Both of these were made before any code was read: the first for this worker, the second for this job.
        worker, job = ((folder / name).lstat().st_ctime for name in ("../python3", "package"))
        settled = all(file.stat().st_ctime < (worker if name in _preloaded else job) for name, file in files.items())
        return digests if settled else None
    except OSError:
        return None


def _compute(job: dict[str, Any], folder: Path) -> Any:
    import pypto

    from swiglu_kit.backends.ascend import internals
    from swiglu_kit.backends.ascend.jit import in_order, jit

    kernel, arguments = job["kernel"], job["arguments"]
    for name, (shape, dtype) in job["blanks"].items():
        # Fresh pages read as zeros, and take no memory until they are written.
        pages = torch.frombuffer(mmap.mmap(-1, (shape.numel() or 1) * dtype.itemsize, mmap.MAP_PRIVATE), dtype=dtype)
        arguments[name] = pages[: shape.numel()].view(shape)
    options: dict[str, Any] = {}
    if job["want"] == "numbers":
        internals.interpret_on_host()
        stage = pypto.CompStage.CODEGEN_INSTRUCTION if job["every_pass"] else pypto.CompStage.TENSOR_GRAPH
        options["host_options"] = {"compile_stage": stage}
        options["verify_options"] = {"enable_pass_verify": True, "pass_verify_pass_filter": []} | job.get("verify", {})
    else:
        internals.time_without_data()
        internals.draw_nothing()
    function = kernel.function()
    values = in_order(function, arguments, torch.device("cpu"))
    jit(function, arguments["tiles"], pypto.RunMode.SIM, **options)(*values)
    if job["want"] == "time":
        return internals.read_tasks(folder), _sources(folder)
    if "verify" in job:  # the verdict is only in the log
        ctypes.CDLL(None).fflush(None)
        if b"[ERROR]" in (log := (folder / "log").read_bytes()) or b"result PASS" not in log:
            raise RuntimeError("PyPTO's verifier does not accept the tiled graph")
    return {name: arguments[name] for name in kernel.outputs if arguments[name] is not None}


def _serve(folder: Path) -> int:
    os.chdir(folder)
    log = os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable(all_threads=False)  # a crash then logs the kernel's line
    try:
        _import_package(*pickle.loads(Path("package").read_bytes()))
        torch.save(_compute(torch.load("request", weights_only=False), folder), "result")
    except BaseException as error:
        # PyPTO masks an error inside a kernel with later ones of its own, so the whole chain is kept.
        chain: list[tuple[str, list[tuple[str, int | None]]]] = []
        link: BaseException | None = error
        while link is not None:
            frames = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(link.__traceback__)]
            chain.insert(0, (f"{type(link).__name__}: {link}", frames))
            link = link.__context__
        Path("error").write_bytes(pickle.dumps(chain))
        return 1
    finally:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
    return 0


def _limit_memory(child: int, limit: int, folder: Path) -> None:
    """Ends a job before it takes the host down. A resource limit would count pages that are never touched."""
    if int(Path(f"/proc/{child}/statm").read_text().split()[1]) * mmap.PAGESIZE > limit:
        os.kill(child, signal.SIGKILL)
        message = f"simulating it takes over {limit / 2**30:.3g} GiB (SWIGLU_SIM_MEMORY); give it a smaller shape"
        (folder / "error").write_bytes(pickle.dumps([(message, [])]))


def main(scratch: Path, calculator: str) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    os.environ["HOME"] = str(scratch)  # PyPTO keeps logs and run records there
    unread_traces.skip()
    from swiglu_kit.backends.ascend import internals

    internals.parse_tensor_class_once()
    ctypes.CDLL(calculator, mode=ctypes.RTLD_GLOBAL)
    # This fills a table of every module's file, which each child would else spend 0.5 s on
    inspect.getmodule(None, str(scratch))
    _preloaded.update(sys.modules)
    _libraries.update(name for name in sys.modules if not name.startswith(("swiglu_kit", "__main__")))
    gc.freeze()
    gc.disable()  # a child is short-lived, and collecting would copy the pages that it shares
    while line := sys.stdin.readline():
        ended, held_by_child = os.pipe()
        if (child := os.fork()) == 0:
            status = 1
            try:
                replies.close()  # so that the caller sees at once if the worker dies
                status = _serve(scratch / "job")
            finally:
                os._exit(status)
        os.close(held_by_child)
        while not (ready := select.select([ended, sys.stdin], [], [], 0.1)[0]):
            _limit_memory(child, int(line), scratch / "job")
        if ended not in ready:
            os.kill(child, signal.SIGKILL)  # input closed in the middle of a job: the caller has died
            break
        os.close(ended)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=replies)
    shutil.rmtree(scratch, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
