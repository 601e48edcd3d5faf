"""Two processes over gloo against one process, in outputs and gradients."""

import copy
import datetime

import pytest
import torch
import torch.distributed as dist
from fusion import gradients, operators_run, patched_copy
from test_patch import LlamaStyle
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from swiglu_kit import patch
from swiglu_kit.nn import SwiGLUMLP


def shard_each_mlp(model, mesh):
    for mlp in model:
        fully_shard(mlp, mesh=mesh)
    fully_shard(model, mesh=mesh)


def shard_each_projection(model, mesh):
    for linear in [module for module in model.modules() if isinstance(module, nn.Linear)]:
        fully_shard(linear, mesh=mesh)
    fully_shard(model, mesh=mesh)


def split(model, mesh, local=True):
    for mlp in model:
        columns = ColwiseParallel(use_local_output=local)
        parallelize_module(mlp, mesh, {"gate_proj": columns, "up_proj": columns, "down_proj": RowwiseParallel()})


# How a model is spread, whether each process takes half of the batch, and the operator that each MLP should run.
PLANS = {
    "fsdp": (shard_each_mlp, True, "swiglu_mlp"),
    "fsdp by projection": (shard_each_projection, True, "swiglu"),
    "tensor parallel": (split, False, "swiglu"),
    "tensor parallel on DTensors": (lambda model, mesh: split(model, mesh, local=False), False, None),
}
KINDS = ("SwiGLUMLP", "patched before", "patched after")


def problem():
    torch.manual_seed(0)
    return nn.Sequential(LlamaStyle(), LlamaStyle()), 3 * torch.randn(2, 5, 16), torch.randn(2, 5, 16)


def spread(original, kind, distribute, mesh):
    if kind == "SwiGLUMLP":
        model = nn.Sequential(*(SwiGLUMLP(16, 40, bias=True, backend="torch") for _ in original))
        model.load_state_dict(original.state_dict())
    else:
        model = patched_copy(original, 2) if kind == "patched before" else copy.deepcopy(original)
    distribute(model, mesh)
    if kind == "patched after":
        assert patch(model, backend="torch") == 2
    return model


def process(rank, folder):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(minutes=3)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2, timeout=timeout)
    mesh, results = init_device_mesh("cpu", (2,)), {}
    for plan, (distribute, halved, _) in PLANS.items():
        for kind in KINDS:
            original, x, dy = problem()
            model, rows = spread(original, kind, distribute, mesh), rank if halved else slice(None)
            x = x[rows].requires_grad_()
            with operators_run() as counts:
                y = model(x)
            (y * dy[rows]).sum().backward()
            whole = {name: gradient.full_tensor() for name, gradient in gradients(model).items()}
            assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
            results[plan, kind] = dict(counts), torch.tensor(y.tolist()), torch.tensor(x.grad.tolist()), whole
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.skipif(not dist.is_available(), reason="this torch has no torch.distributed")
def test_two_processes_match_one(tmp_path):
    """One test for every plan, since starting the processes takes far longer than the work."""
    torch.multiprocessing.spawn(process, (tmp_path,), nprocs=2)
    original, x, dy = problem()
    y = original(x.requires_grad_())
    y.backward(dy)
    for rank in 0, 1:
        results = torch.load(tmp_path / f"{rank}.pt")
        assert len(results) == len(PLANS) * len(KINDS)
        for (plan, kind), (counts, *got) in results.items():
            _, halved, runs = PLANS[plan]
            rows, share = (rank, 0.5) if halved else (slice(None), 1)  # FSDP averages the processes' gradients
            want = [y[rows], x.grad[rows], {name: share * gradient for name, gradient in gradients(original).items()}]
            assert counts == ({runs: 2} if runs else {}), (plan, kind)
            torch.testing.assert_close({(plan, kind): got}, {(plan, kind): want}, rtol=1e-4, atol=1e-5)
