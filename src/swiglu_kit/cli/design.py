"""`swiglu design`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from swiglu_kit.cli import options, report
from swiglu_kit.tile_files import check_writable
from swiglu_kit.tiles import shape_text
from swiglu_kit.tools import check, design_file, design_sections
from swiglu_kit.tools import design as designing
from swiglu_kit.tools.trial import Trial

_NAME = "DESIGN.md"


def design(
    operator: Annotated[str, typer.Argument(metavar="OPERATOR")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            dir_okay=False,
            help=f"Default: {_NAME} in your operator's folder; for a built-in one, in the working directory.",
        ),
    ] = None,
    backend: options.Backend = None,
    shape: options.ShapeText = None,
    model: options.ModelPath = None,
    dtype: options.Dtype = "bfloat16",
    as_json: options.Json = False,
) -> None:
    """Fill in DESIGN.md's cards, tiles, buffer use, errors and times from fresh runs. Your own text is kept."""
    cases = options.operator(operator)
    changes, element = options.changes([cases], shape, model)[cases], options.dtype(dtype)
    backend, device = options.target(backend, [cases])
    own = design_sections.folder_of(cases) / _NAME
    path = output.expanduser() if output else own if cases.folder else Path(_NAME)
    with options.running():
        check_writable(path)
        start = (own.read_bytes() if own.exists() else b"") or design_file.blank(cases.name)
        before = design_file.current(path, start)
        # A file that was asked for by name may be any page, but not one with another operator's figures.
        guarded = not cases.folder and (not output or design_sections.has_subject(before))
        if guarded and before != start and design_sections.subject(cases.name).encode() not in before:
            options.refuse(f"{path} is here already, and is not about {cases.name}; choose a file with -o")
        sizes = options.timed_shapes(cases, changes, backend, device, model)[0]
        trial = Trial(cases, sizes, backend, device, element)
        print(f"Running {cases.name} at {shape_text(sizes)}.")
        found = designing.examine(trial)
        bodies = design_sections.sections(trial, found, report.host(backend, device))
        copy = design_file.update(path, start, bodies)
    if copy:
        typer.echo(f"A generated section had been edited. The file as it was is in {copy}.", err=True)
    for caveat in check.caveats(trial):
        typer.echo(f"Warning: {caveat}.", err=True)
    for row in found.failures:
        typer.echo(f"FAIL: {row.kernel} at {shape_text(row.shape)}: {row.note or row.output}", err=True)
    rows = [row.as_json() for row in (*found.errors, *found.times)]
    typer.echo(json.dumps(rows, indent=1) if as_json else f"Wrote {', '.join(bodies)} in {path}.")
    raise typer.Exit(int(bool(found.failures)))
