"""`swiglu new`."""

import shlex
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from swiglu_kit.cli import options
from swiglu_kit.registry import kernel_registry
from swiglu_kit.tools import derive


def new(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="It must not exist yet, or be empty.")],
    origin: Annotated[str, typer.Option("--from", metavar="OPERATOR", help="The built-in operator to start from.")],
) -> None:
    """Write an operator folder of your own: PyPTO kernels and their atoms, golden, cases, tiles and a test."""
    try:
        cases, folder = kernel_registry.get_op(origin).cases, directory.expanduser().resolve()
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            options.refuse(f"{directory} already exists, and nothing is overwritten; choose another name")
        if folder == Path.cwd():
            options.refuse("the working directory cannot be replaced; name a folder inside it")
        files = derive.files(cases, folder.name)
        _write(folder, files)
    except ValueError as error:
        options.refuse(str(error))
    except OSError as error:
        options.refuse(f"cannot write {directory}: {error.strerror}")
    # A bare name could be a built-in operator's, or look like an option.
    path = f"./{directory}" if str(directory) in kernel_registry.names() or str(directory)[0] == "-" else str(directory)
    print(f"Wrote {directory} from {origin}:", *sorted(files), sep="\n  ")
    print(f"Change the kernels or their atoms, and golden/ to match. Then: swiglu check {shlex.quote(path)}")


def _write(folder: Path, files: dict[str, str]) -> None:
    """The folder appears whole or not at all. Renaming fails if anything has meanwhile been put in its place."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".swiglu-new-", dir=folder.parent) as scratch:
        partial = Path(scratch, "folder")
        for name, text in files.items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            (partial / name).write_text(text, encoding="utf-8")
        partial.rename(folder)
