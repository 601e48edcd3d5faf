"""The options that commands share, and what they select."""

import contextlib
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, NoReturn

import torch
import typer

from swiglu_kit import backends, folders, model_config
from swiglu_kit.arguments import FLOATS
from swiglu_kit.backends.ascend import limits
from swiglu_kit.cases import Cases
from swiglu_kit.errors import BackendUnavailableError, KernelError
from swiglu_kit.registry import kernel_registry
from swiglu_kit.tiles import Shape, shape_text

_SLOW_BYTES = 64 << 20

Operators = Annotated[
    list[str] | None,
    typer.Argument(metavar="[OPERATOR]...", help="Built-in names, or your own folders. Default: all built in."),
]
Backend = Annotated[
    str | None,
    typer.Option(help="ascend, triton or torch. Default: the accelerator, else the Ascend simulator, else torch."),
]
ShapeText = Annotated[str | None, typer.Option("--shape", help="Sizes to change, such as m=700,k=512,n=1024.")]
ModelPath = Annotated[
    Path | None,
    typer.Option("--model", help="Take the widths from a Hugging Face config.json. --shape overrides them."),
]
Dtype = Annotated[str, typer.Option(help="bfloat16, float16 or float32.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON array and nothing else.")]


def refuse(message: str) -> NoReturn:
    typer.echo(f"Error: {message}", err=True)
    raise typer.Exit(2)


@contextlib.contextmanager
def running() -> Iterator[None]:
    """Keeps libraries' chatter off standard output, and reports what the user can mend as a usage error."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except Exception as error:
        # The CPU's allocator has no exception class of its own.
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            refuse("there is not enough memory for this shape; give a smaller one with --shape")
        if isinstance(error, KernelError):
            typer.echo(f"Error: {error}", err=True)
            raise typer.Exit(1) from None
        if blamed := folders.blame(error):
            refuse(blamed)
        if isinstance(error, BackendUnavailableError | ValueError | OSError):
            refuse(str(error))
        raise


def operators(names: Sequence[str] | None) -> list[Cases]:
    """Built-in operators by name, and designers' own by their folder's path."""
    with running():
        return [cases for name in names or kernel_registry.names() for cases in _named(name, asked=bool(names))]


def _named(name: str, asked: bool) -> list[Cases]:
    built_in, path = kernel_registry.names(), Path(name).expanduser()
    if name in built_in:
        if asked and (path / "cases.py").is_file():
            typer.echo(f"Using the built-in {name}. For the folder of that name, write ./{name}", err=True)
        return [kernel_registry.get_op(name).cases]
    if not name or not path.is_dir():
        refuse(f"there is no operator {name!r}, nor a folder of that name; the operators are {', '.join(built_in)}")
    return folders.load(path)


def operator(name: str) -> Cases:
    first, *others = operators([name])
    return refuse(f"{name} has {1 + len(others)} tables in CASES, and this command takes one") if others else first


def _accelerator() -> torch.device:
    device = backends.ascend_device()
    return torch.device("cuda") if device.type == "cpu" and torch.cuda.is_available() else device


def target(backend: str | None, selected: Sequence[Cases] = ()) -> tuple[str, torch.device]:
    """The backend, and the device that its tensors go on."""
    device = _accelerator()
    for cases in selected:
        if backend in backends.NAMES and backend not in cases.backends:
            refuse(f"{cases.name} has no on_{backend}.py; its backends are {', '.join(cases.backends)}")
    if backend is None and device.type == "cuda" and any("triton" not in cases.backends for cases in selected):
        device = torch.device("cpu")  # a designer's PyPTO kernels run in the simulator
    if backend is None:
        if device.type != "cpu":
            return backends.choose(None, device), device
        if reason := backends.obstacle("ascend", device):
            typer.echo(f"Using the torch backend, since {reason}.", err=True)
        return "torch" if reason else "ascend", device
    if backend not in backends.NAMES:
        refuse(f"there is no backend {backend!r}; the backends are {', '.join(backends.NAMES)}")
    if backend == "ascend" and device.type != "npu":
        device = torch.device("cpu")
    if reason := backends.obstacle(backend, device):
        refuse(f"backend {backend!r} cannot run: {reason}")
    return backend, device


def dtype(name: str) -> torch.dtype:
    known = {str(each).removeprefix("torch."): each for each in FLOATS}
    return known[name] if name in known else refuse(f"there is no dtype {name!r}; the dtypes are {', '.join(known)}")


def sizes(text: str | None, selected: Sequence[Cases]) -> dict[str, int]:
    """`--shape`, whose every name must be a dimension of a selected operator."""
    valid = list(dict.fromkeys(name for cases in selected for name in cases.reference))
    found: dict[str, int] = {}
    for item in text.split(",") if text is not None else ():
        match = re.fullmatch(r"\s*(\w+)\s*=\s*([0-9]+)\s*", item)
        if not match or int(match[2]) == 0:
            refuse(f"--shape has {item!r}; each item must be a name and a positive whole number, such as m=700")
        name = match[1] if match[1] in valid else {each.lower(): each for each in valid}.get(match[1].lower(), "")
        if name not in valid:
            refuse(f"--shape names {match[1]!r}; the dimensions are {', '.join(valid)}")
        if name in found:
            refuse(f"--shape gives {name} twice")
        found[name] = int(match[2])
    return found


def changes(selected: Sequence[Cases], shape: str | None, model: Path | None) -> dict[Cases, Shape]:
    """Each operator's sizes from `--model` and `--shape`. With a dense model, those that need experts drop out."""
    given = sizes(shape, selected)
    if model is None:
        return dict.fromkeys(selected, given)
    found: dict[Cases, Shape] = {}
    with running():
        config = model_config.read(model)
    for cases in selected:
        if cases.from_model is None:
            refuse(f"{cases.name} cannot take --model: its Cases has no from_model")
        with running():
            try:
                found[cases] = {**cases.from_model(config), **given}
            except model_config.NoExpertsError as error:
                if not found and cases is selected[-1]:
                    raise
                print(f"Leaving out {cases.name}, since {error}.")
    return found


def timed_shapes(cases: Cases, changes: Shape, backend: str, device: torch.device, model: Path | None) -> list[Shape]:
    """The operator's benchmark shapes, or the first of them with the sizes that were asked for."""
    if model and device.type == "cpu":  # its widths at a benchmark's row count would keep a CPU busy for very long
        return [checked_shape(cases, changes, backend, device)]
    shapes = list(cases.bench.get(backend, [cases.quick]))
    return [_affordable(cases, resized(shapes[0], changes), backend, device)] if changes else shapes


def checked_shape(cases: Cases, changes: Shape, backend: str, device: torch.device) -> Shape:
    """The shape that `check` runs."""
    shape = resized(cases.quick if device.type == "cpu" else cases.reference, changes)
    return _affordable(cases, shape, backend, device) if changes else shape


def _affordable(cases: Cases, shape: Shape, backend: str, device: torch.device) -> Shape:
    """Widths that are large for the simulator are refused or announced before their tensors are made."""
    if (backend, device.type) == ("ascend", "cpu"):
        size = cases.work({**shape, "m": shape.get("e", 1)}, "forward", 2).bytes  # a row for each expert
        subject = f"{cases.name} at {shape_text({name: width for name, width in shape.items() if name != 'm'})}"
        advice = "--shape can cut it to one card's share of the columns or experts"
        limits.check_size(subject, size, advice)
        if size > _SLOW_BYTES:
            typer.echo(f"{subject} takes the simulator minutes and gigabytes; {advice}.", err=True)
    return shape


def resized(shape: Shape, changes: Shape) -> Shape:
    return {name: changes.get(name, size) for name, size in shape.items()}
