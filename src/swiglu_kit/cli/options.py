"""The options that commands share, and what they select."""

import importlib.util
import re
from collections.abc import Sequence
from typing import Annotated, NoReturn

import torch
import typer

from swiglu_kit import backends
from swiglu_kit.arguments import FLOATS
from swiglu_kit.cases import Cases
from swiglu_kit.registry import kernel_registry
from swiglu_kit.tiles import Shape

Operators = Annotated[list[str] | None, typer.Argument(metavar="[OPERATOR]...", help="Default: all of them.")]
Backend = Annotated[
    str | None,
    typer.Option(help="ascend, triton or torch. Default: the accelerator, else the Ascend simulator, else torch."),
]
ShapeText = Annotated[str | None, typer.Option("--shape", help="Sizes to change, such as m=700,k=512,n=1024.")]
Dtype = Annotated[str, typer.Option(help="bfloat16, float16 or float32.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON array and nothing else.")]


def refuse(message: str) -> NoReturn:
    typer.echo(f"Error: {message}", err=True)
    raise typer.Exit(2)


def operators(names: Sequence[str] | None) -> list[Cases]:
    try:
        return [kernel_registry.get_op(name).cases for name in names or kernel_registry.names()]
    except ValueError as error:
        refuse(str(error))


def _accelerator() -> torch.device:
    if importlib.util.find_spec("torch_npu"):
        importlib.import_module("torch_npu")
        if torch.get_device_module("npu").is_available():
            return torch.device("npu")
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def target(backend: str | None) -> tuple[str, torch.device]:
    """The backend, and the device that its tensors go on."""
    device = _accelerator()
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
        name = match[1].lower()
        if name not in valid:
            refuse(f"--shape names {match[1]!r}; the dimensions are {', '.join(valid)}")
        if name in found:
            refuse(f"--shape gives {name} twice")
        found[name] = int(match[2])
    return found


def resized(shape: Shape, changes: Shape) -> Shape:
    return {name: changes.get(name, size) for name, size in shape.items()}
