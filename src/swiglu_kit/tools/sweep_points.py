"""Draws the cases of a sweep: sizes, token counts, dtypes, layouts, routings and interfaces, from one seed."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from swiglu_kit.cases import Cases
from swiglu_kit.model_config import Model, NoExpertsError
from swiglu_kit.tiles import Shape
from swiglu_kit.tools.trial import Trial

T = TypeVar("T")

# Hidden and intermediate sizes, and for a mixture the experts that one card holds.
MODELS = {
    "Qwen3-0.6B": (1024, 3072, 0),
    "Qwen3-1.7B": (2048, 6144, 0),
    "Qwen3-4B": (2560, 9728, 0),
    "Qwen3-8B": (4096, 12288, 0),
    "Qwen3-14B": (5120, 17408, 0),
    "Qwen3-32B": (5120, 25600, 0),
    "Llama 3 8B": (4096, 14336, 0),
    "Llama 3 70B": (8192, 28672, 0),
    "GutenOCR-3B": (2048, 11008, 0),
    "GLM-4.5 expert": (5120, 1536, 20),
    "DeepSeek-V3 expert": (7168, 2048, 32),
}
TOKEN_BANDS = ((1, 16), (17, 64), (65, 512), (513, 4096), (4097, 32768))
_DRAWN_BANDS = (*TOKEN_BANDS, (17, 512))  # the awkward middle gets half of the cases


@dataclass(frozen=True)
class Point:
    cases: Cases
    pass_: str
    sizes: str  # a model's name (", narrowed" if its widths were cut), "random" or "unaligned"
    shape: Shape
    dtype: torch.dtype
    layout: str  # "weight.T" or "[K, N]"
    skewed: bool
    interface: str

    def trial(self, backend: str, device: torch.device) -> Trial:
        trial = Trial(self.cases, self.shape, backend, device, self.dtype)
        for name in weights_of(trial):
            weight = trial.arguments[name]
            trial.arguments[name] = weight.contiguous() if self.layout == "[K, N]" else weight.mT.contiguous().mT
        if self.skewed and "group_list" in trial.arguments:
            shares = (1 / torch.arange(1, self.shape["e"] + 1, dtype=torch.float64)).cumsum(0)  # Zipf's law
            ends = (shares / shares[-1] * self.shape["m"]).round().long()
            trial.arguments["group_list"] = ends.diff(prepend=ends.new_zeros(1)).to(device)
        return trial


def weights_of(trial: Trial) -> list[str]:
    return [
        name
        for name, value in trial.arguments.items()
        if isinstance(value, torch.Tensor)
        and value.dim() > 1
        and name not in trial.cases.by_row
        and "scale" not in name
    ]


def _dealt(options: Sequence[T], draw: random.Random) -> Iterator[T]:
    """Every option in a random order, again and again, so that few cases still cover them all."""
    return itertools.chain.from_iterable(draw.sample(options, len(options)) for _ in itertools.count())


def _log_uniform(low: int, high: int, draw: random.Random) -> int:
    return round(math.exp(draw.uniform(math.log(low), math.log(high))))


def _widths(cases: Cases, sizes: str, draw: random.Random) -> Shape:
    assert cases.from_model is not None
    if sizes in MODELS:
        hidden, intermediate, experts = MODELS[sizes]
    else:
        step = max(cases.size_step, 64 if sizes == "random" else 1)
        hidden, intermediate = (_log_uniform(512, most, draw) // step * step for most in (6144, 12288))
        experts = draw.randint(2, 16)
    config = {"hidden_size": hidden, "intermediate_size": intermediate} | ({"num_experts": experts} if experts else {})
    return cases.from_model(Model(sizes, config))


def _suits(cases: Cases, sizes: str) -> bool:
    try:
        _widths(cases, sizes, random.Random(0))
    except NoExpertsError:
        return False
    return True


def _narrowed(cases: Cases, shape: Shape, most_weight_bytes: float) -> Shape:
    """The largest width is halved until the weights fit. They are nearly all that one row for each expert reads."""
    while cases.work({**shape, "m": shape.get("e", 1)}, "forward", 2).bytes > most_weight_bytes:
        widest = max((name for name in shape if name != "m"), key=shape.__getitem__)
        shape = {**shape, widest: shape[widest] // 2 // cases.size_step * cases.size_step}
    return shape


def points(
    cases: Cases, interfaces: Sequence[str], count: int, seed: int, most_flops: float, most_weight_bytes: float
) -> Iterator[Point]:
    """Token counts are halved until a forward pass has at most `most_flops`, or a hundredth as many bytes."""
    if cases.from_model is None:
        raise ValueError(f"{cases.name} cannot be swept, since its cases have no `from_model`")
    draw = random.Random(f"{seed} {cases.name}")
    models = _dealt([name for name in MODELS if _suits(cases, name)], draw)
    kinds = _dealt(["model", "model", "model", "random", "unaligned"], draw)
    bands, ways = _dealt(_DRAWN_BANDS, draw), _dealt(interfaces, draw)
    dtypes, layouts = _dealt([torch.bfloat16, torch.float16], draw), _dealt(["weight.T", "[K, N]"], draw)
    skews = _dealt([False, True], draw)
    for _ in range(count):
        kind, interface, layout = next(kinds), next(ways), next(layouts)
        sizes = next(models) if kind == "model" else kind
        drawn = {**cases.reference, **_widths(cases, sizes, draw), "m": _log_uniform(*next(bands), draw)}
        shape = dict(_narrowed(cases, drawn, most_weight_bytes))
        if shape != drawn and kind == "model":
            sizes += ", narrowed"
        while shape["m"] > 1 and max((work := cases.work(shape, "forward", 2)).flops, 100 * work.bytes) > most_flops:
            shape["m"] //= 2
        pass_ = "backward" if interface == "autograd" else "forward"
        layout = "weight.T" if interface == "module" else layout
        yield Point(cases, pass_, sizes, shape, next(dtypes), layout, next(skews), interface)
