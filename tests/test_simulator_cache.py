"""What the simulator needs and keeps: each fault of its cache ends in a right result or a clear error."""

import errno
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
from processes import assert_gone
from support import backends

import swiglu_kit
from swiglu_kit import BackendUnavailableError
from swiglu_kit.backends.ascend import calculator

pytestmark = [backends("ascend"), pytest.mark.usefixtures("simulated")]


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


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SWIGLU_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def builds(monkeypatch):
    """Stands in for half a minute of g++, and counts the builds."""
    made = []

    def compile_(scratch):
        made.append(scratch / "code")
        time.sleep(0.1)
        made[-1].write_bytes(bytes(range(256)))
        return made[-1]

    monkeypatch.setattr(calculator, "_compile", compile_)
    return made


def kept(cache):
    return [path for path in cache.iterdir() if path.suffix != ".lock"]


def disk_full(path, *_):
    path.touch()
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_the_cache_is_the_users_own(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    for setting, folder in ("", ".cache/swiglu-kit"), ("~/mine", "mine"):
        monkeypatch.setenv("SWIGLU_CACHE_DIR", setting)
        assert calculator.location().parent == tmp_path / folder


def test_a_cache_that_cannot_be_written(cache):
    """A file is in its place, since root may write to a read-only folder."""
    cache.touch()
    with pytest.raises(BackendUnavailableError, match="set SWIGLU_CACHE_DIR to a writable folder"):
        calculator.library()


def test_a_full_cache(cache, builds, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(BackendUnavailableError, match=r"No space left.*CACHE_DIR"):
        patch.setattr(Path, "write_bytes", disk_full)
        calculator.library()
    assert not kept(cache)
    assert [calculator.library()] == kept(cache)


def test_a_full_cache_still_gives_times(tmp_path, monkeypatch):
    built, tasks = calculator.library(), faulty.timeline(32, 256)
    monkeypatch.setenv("SWIGLU_CACHE_DIR", str(tmp_path))
    shutil.copy(built, tmp_path)
    monkeypatch.setattr(Path, "write_text", disk_full)
    assert faulty.timeline(32, 256) == tasks != []
    assert not list(tmp_path.glob("timelines/*"))


def test_a_failed_build_leaves_nothing(cache, monkeypatch):
    monkeypatch.setenv("CXXFLAGS", "--no-such-flag")
    with pytest.raises(BackendUnavailableError, match=r"(?s)calculator failed.*no-such-flag"):
        calculator.library()
    assert not kept(cache)


def test_ctrl_c_during_the_build(cache, tmp_path, monkeypatch):
    cmake = tmp_path / "cmake"
    cmake.write_text('#!/bin/sh\nsleep 600 &\necho $$ $! > "$0.pids"\nsleep 0.5\nkill -USR1 $PPID\nwait\n')
    cmake.chmod(0o755)
    monkeypatch.setattr(calculator, "_cmake", lambda: cmake)
    previous = signal.signal(signal.SIGUSR1, signal.default_int_handler)  # SIGINT is ignored in a background job
    try:
        with pytest.raises(KeyboardInterrupt):
            calculator.library()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert_gone(*(tmp_path / "cmake.pids").read_text().split())
    assert not kept(cache)


def test_a_caller_killed_during_the_build_leaves_no_compiler(cache, tmp_path):
    cmake = tmp_path / "cmake"
    cmake.write_text('#!/bin/sh\nsleep 600 &\necho $$ $! > "$0.pids"\nkill -KILL $PPID\nwait\n')
    cmake.chmod(0o755)
    build = f"from {calculator.__package__} import calculator as c; c._cmake = lambda: {str(cmake)!r}; c.library()"
    assert subprocess.run([sys.executable, "-c", build]).returncode == -signal.SIGKILL
    assert_gone(*(tmp_path / "cmake.pids").read_text().split())


@pytest.mark.parametrize("size", [0, 100], ids=["empty", "cut short"])
def test_a_half_built_calculator_is_built_again(cache, builds, size):
    built = calculator.library()
    whole = built.read_bytes()
    built.write_bytes(whole[:size])
    builds[0].parent.mkdir()  # as a build that was killed leaves it
    assert calculator.library().read_bytes() == whole
    assert kept(cache) == [built] and len(builds) == 2


def test_two_first_runs_build_once(cache, builds, capsys):
    together = threading.Barrier(2)
    with ThreadPoolExecutor(2) as threads:
        found = set(threads.map(lambda _: (together.wait(), calculator.library())[1], range(2)))
    assert list(found) == kept(cache) and len(builds) == 1
    assert capsys.readouterr().err.count("Building") == 1
