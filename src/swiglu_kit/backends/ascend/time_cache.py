"""Remembers the cost model's timelines, which are deterministic, in the user's cache folder.

An entry is found by the kernel, its arguments and the libraries' versions. It holds a digest of every source file that
the job imported, and counts only while all of those are unchanged.
"""

import contextlib
import hashlib
import json
import pickle
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from swiglu_kit.backends.ascend import calculator
from swiglu_kit.backends.ascend.chip import Task

_ENTRIES = 1000  # the latest are kept: some tens of megabytes


def remembered(job: dict[str, Any], simulate: Callable[[], tuple[list[Task], dict[str, str] | None]]) -> list[Task]:
    library = calculator.location()  # its name holds PyPTO's and torch's versions
    arguments = {n: (v.shape, v.tolist()) if isinstance(v, torch.Tensor) else v for n, v in job["arguments"].items()}
    where = __file__, sys.modules[job["kernel"].package].__file__
    key = pickle.dumps((library.name, sys.version, where, job | {"arguments": arguments}))
    entry = library.parent / "timelines" / f"{hashlib.sha256(key).hexdigest()}.json"
    with contextlib.suppress(OSError, ValueError):
        stored = json.loads(entry.read_bytes())
        if all(hashlib.sha256(Path(f).read_bytes()).hexdigest() == digest for f, digest in stored["sources"].items()):
            return [Task(*task) for task in stored["tasks"]]
    tasks, sources = simulate()
    if sources is not None:
        with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
            _keep(entry, json.dumps({"sources": sources, "tasks": tasks}))
    return tasks


def _keep(entry: Path, text: str) -> None:
    entry.parent.mkdir(exist_ok=True)
    partial = entry.with_name(uuid.uuid4().hex)
    try:
        partial.write_text(text)
        partial.replace(entry)
    finally:
        partial.unlink(missing_ok=True)
    for old in sorted(entry.parent.iterdir(), key=lambda file: file.stat().st_mtime)[:-_ENTRIES]:
        old.unlink()
