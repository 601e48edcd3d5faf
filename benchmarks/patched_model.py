"""A whole model with random weights, unpatched and patched: training step time, peak memory and decode rate.

    python benchmarks/patched_model.py            # Qwen2.5-3B's size, on a GPU with 48 GB
    python benchmarks/patched_model.py --tiny     # a dry run, anywhere

It downloads nothing. Every entrant runs the same weights, and only the MLPs differ.
"""

import argparse
import copy
import functools
import importlib.util
import itertools
import statistics
import time
import types
from collections.abc import Callable
from typing import Any

import torch
import transformers
from rich.console import Console
from rich.table import Table

import swiglu_kit

QWEN2_5_3B = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
TINY = QWEN2_5_3B | {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 176, "num_hidden_layers": 2}
PROMPT, NEW_TOKENS = 32, 16
Model = Any


def liger(model: Model, module: str, name: str) -> None:
    """Binds one of Liger's MLP forwards to each MLP, as its own patch does, and changes nothing else."""
    forward = getattr(importlib.import_module(f"liger_kernel.transformers.{module}"), name).forward
    for layer in model.model.layers:
        layer.mlp.forward = types.MethodType(forward, layer.mlp)


def entrants(model: Model, liger_mlp: bool) -> dict[str, Model]:
    patches: dict[str, Callable[[Model], Any]] = {"unpatched": lambda model: None}
    if model.device.type == "cuda" and importlib.util.find_spec("liger_kernel"):
        patches["Liger"] = functools.partial(liger, module="swiglu", name="LigerSwiGLUMLP")
        if liger_mlp:
            patches["Liger's fused MLP"] = functools.partial(liger, module="mlp", name="LigerMLP")
    patches["swiglu-kit"] = swiglu_kit.patch
    patches["swiglu-kit, recompute"] = functools.partial(swiglu_kit.patch, recompute=True)
    shared = {id(tensor): tensor for tensor in itertools.chain(model.parameters(), model.buffers())}
    models = {name: copy.deepcopy(model, dict(shared)) for name in patches}
    for name, apply in patches.items():
        apply(models[name])
    return models


def seconds(calls: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Medians. The calls take turns, so that a change of clock speed hits them all."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _, (name, call) in itertools.product(range(rounds), calls.items()):
        began = time.perf_counter()
        call()  # each ends by reading a result, which waits for the device
        times[name].append(time.perf_counter() - began)
    return {name: statistics.median(each) for name, each in times.items()}


def train(model: Model, ids: torch.Tensor) -> float:
    """Forward and backward. No optimiser: it would cost every entrant the same."""
    loss = model.train()(ids, labels=ids, use_cache=False).loss
    loss.backward()
    model.zero_grad()
    return loss.item()


def decoder(model: Model, prompt: torch.Tensor, graphed: bool) -> Callable[[], Any]:
    """Returns a call that decodes NEW_TOKENS greedily, one at a time, after the prompt."""
    model.eval()
    cache = model(prompt, use_cache=True).past_key_values
    token, position = prompt[:, -1:].clone(), torch.full((1, 1), PROMPT, device=prompt.device)

    def step() -> None:
        # The context stays at the prompt's length, so that one step can be replayed.
        past = copy.copy(cache)
        past.layers = [copy.copy(layer) for layer in cache.layers]
        token.copy_(model(token, {"full_attention": None}, position, past).logits.argmax(-1))

    step()
    run = step
    if graphed:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        run = graph.replay

    def decode(step: Any = step) -> int:  # holds `step`, whose tensors the graph reads
        for _ in range(NEW_TOKENS):
            run()
        return int(token)

    return decode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="a very small model")
    parser.add_argument("--tokens", type=int, help="tokens in a training step; default 4096, or 64 with --tiny")
    parser.add_argument("--liger-mlp", action="store_true", help="add Liger's fused MLP, which first tunes itself")
    options = parser.parse_args()
    on_gpu, tokens = torch.cuda.is_available(), options.tokens or (64 if options.tiny else 4096)
    if not on_gpu and not options.tiny:
        parser.error("there is no GPU here; pass --tiny for a dry run")

    torch.manual_seed(0)
    with torch.device("cuda" if on_gpu else "cpu"):
        config = transformers.Qwen2Config(**(TINY if options.tiny else QWEN2_5_3B))
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        ids, prompt = (torch.randint(config.vocab_size, (1, length)) for length in (tokens, PROMPT))
    models = entrants(model, options.liger_mlp)

    columns: dict[str, dict[str, str]] = {"loss": {}, "peak GiB": {}}
    for name, each in models.items():
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        columns["loss"][name] = f"{train(each, ids):.3f}"
        columns["peak GiB"][name] = f"{torch.cuda.max_memory_allocated() / 2**30:.2f}" if on_gpu else "-"
    steps = seconds({name: functools.partial(train, each, ids) for name, each in models.items()}, rounds=5)
    columns["step ms"] = {name: f"{1e3 * value:.1f}" for name, value in steps.items()}
    with torch.no_grad():
        for title, graphed in [("decode tokens/s", False), *([("in a CUDA graph", True)] if on_gpu else [])]:
            times = seconds({name: decoder(each, prompt, graphed) for name, each in models.items()}, rounds=5)
            columns[title] = {name: f"{NEW_TOKENS / value:.1f}" for name, value in times.items()}

    table = Table("MLP", *columns, box=None)
    for name in models:
        table.add_row(name, *(column[name] for column in columns.values()))
    where = torch.cuda.get_device_name() if on_gpu else "the CPU"
    print(
        f"{model.num_parameters() / 1e9:.2f}B parameters in BF16 on {where}"
        f"; torch {torch.__version__}, transformers {transformers.__version__}.\n"
        f"A step is forward and backward over {tokens} tokens. Decoding is at batch 1 with {PROMPT} tokens of context."
    )
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
