"""Runs the command line in this process, on paths that may have spaces in them."""

import json

import pytest
from typer.testing import CliRunner

from swiglu_kit.cli import app


def swiglu(*words, status=0):
    """Strings are split at spaces, and paths are not."""
    arguments = [part for word in words for part in (word.split() if isinstance(word, str) else [str(word)])]
    result = CliRunner().invoke(app, arguments, env={"COLUMNS": "80"}, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def rows_of(*words, status=0):
    return json.loads(swiglu(*words, "--json", status=status).stdout, parse_constant=pytest.fail)


def new_folder(parent, origin, name="我的 算子-1"):
    swiglu("new", parent / name, "--from", origin)
    return parent / name


def edit(file, old, new):
    """Replaces the first occurrence, and returns its line's number."""
    text = file.read_text(encoding="utf-8")
    file.write_text(text.replace(old, new, 1), encoding="utf-8")
    return text[: text.index(old)].count("\n") + 1


def forward_only(folder):
    """Leaves one kernel for a command to compile."""
    with (folder / "cases.py").open("a", encoding="utf-8") as file:
        file.write("import dataclasses\n")
        file.write("CASES = [dataclasses.replace(CASES[0], golden_backward=None, variants=(), published={})]\n")
    return folder
