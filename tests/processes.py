"""Watches the processes that the simulator starts."""

import time
from pathlib import Path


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


def assert_gone(*pids):
    wait_until(lambda: all(map(ended, pids)))
