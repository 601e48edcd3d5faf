"""The grouped matmul's results and routing. Its number formats are in test_gmm_swiglu_quant_codes.py."""

import functools
import itertools

import pytest
import torch

from swiglu_kit import backends, gmm_swiglu_quant, quantize_mxfp8
from swiglu_kit.ops.gmm_swiglu_quant.cases import GMM_SWIGLU_QUANT as CASES
from swiglu_kit.tools.trial import Trial

pytestmark = pytest.mark.usefixtures("numbers_only")

# On the GPU, few tokens per expert and many get different tiles.
FEW = {"e": 4, "m": 21, "k": 192, "n": 160}
MANY = FEW | {"m": 533}
KERNELS = [("torch", FEW), ("ascend", FEW), ("triton", FEW), ("triton", MANY)]
on_gpu = pytest.mark.parametrize("target", ["triton"], indirect=True)
both_sizes = pytest.mark.parametrize("shape", [FEW, MANY], ids=["few", "many"])


def each_kernel(test):
    ids = [f"{name}-m{shape['m']}" for name, shape in KERNELS]
    parametrised = pytest.mark.parametrize(("target", "shape"), KERNELS, indirect=["target"], ids=ids)(test)
    return pytest.mark.usefixtures("affordable")(parametrised)


def misses(trial, results=None):
    verdicts = trial.check("forward") if results is None else trial.verdicts("forward", results)
    return [verdict for verdict in verdicts if not verdict.passed]


def routed(trial, entries, kind="counts", dtype=torch.int64):
    trial.arguments |= {"group_list": torch.tensor(entries, dtype=dtype, device=trial.device), "group_list_type": kind}
    return trial


def routings(m):
    return {
        "first and last empty": [0, m - 3, 3, 0],
        "all on one": [0, 0, 0, m],
        "rows left over": [1, m // 2, 0, 2],
        "all empty": [0, 0, 0, 0],
    }


def same(first, second):
    return all(torch.equal(first[name], second[name]) for name in CASES.outputs)


def test_reference_case(target):
    if target.interpreted and target.backend == "triton":
        pytest.skip("too large for Triton's interpreter")
    trial = target.trial(CASES, CASES.reference)
    assert trial.arguments["group_list"].tolist() == [7, 9]
    assert not misses(trial)


@pytest.mark.parametrize("shape", [*CASES.ragged, MANY], ids=str)
def test_tails_and_groups_of_several_tiles(target, shape):
    assert not misses(target.trial(CASES, shape))


@each_kernel
@pytest.mark.parametrize("routing", routings(0))
def test_routing(target, shape, routing):
    counts = routings(shape["m"])[routing]
    trial = routed(target.trial(CASES, shape), counts)
    results = trial.forward(trial.ours())
    assert not misses(trial, results)
    assert (results["scale"][: sum(counts)] > 0).all()
    assert not results["q"][sum(counts) :].any() and not results["scale"][sum(counts) :].any()


@each_kernel
def test_cumsum_in_int32_and_a_list_mean_the_same_as_counts(target, shape):
    counts = routings(shape["m"])["rows left over"]
    trial = routed(target.trial(CASES, shape), list(itertools.accumulate(counts)), "cumsum", torch.int32)
    by_ends = trial.forward(trial.ours())
    assert not misses(trial, by_ends)
    trial.arguments |= {"group_list": counts, "group_list_type": "counts"}
    assert same(by_ends, trial.forward(trial.ours()))


@each_kernel
def test_n_major_weights(target, shape):
    trial = target.trial(CASES, shape)
    assert trial.arguments["weight"].stride(1) == 1
    trial.arguments["weight"] = trial.arguments["weight"].contiguous()
    assert not misses(trial)


@each_kernel
def test_strided_operands(target, shape):
    trial = target.trial(CASES, shape)
    for name, tensor in trial.arguments.items():
        plain = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
        trial.arguments[name] = torch.stack([plain + 1, plain], -1).view(tensor.dtype)[..., 1]
    assert not misses(trial)


@each_kernel
def test_limit(target, shape):
    trial = target.trial(CASES, shape)
    trial.arguments["x_scale"] += 3
    unclamped = trial.golden("forward")
    trial.arguments["limit"] = 7.0
    assert misses(trial, unclamped)
    assert not misses(trial)


@each_kernel
def test_a_zero_row_and_a_nan_row_leave_the_others_alone(target, shape):
    trial = target.trial(CASES, shape)
    before = trial.forward(trial.ours())
    codes = trial.arguments["x"].view(torch.uint8)
    codes[2], codes[5, 70] = 0, 0x7F
    after = trial.forward(trial.ours())
    assert not after["q"][2].any() and after["scale"][2] == 0
    assert not after["scale"][5].isfinite()
    others = [row for row in range(shape["m"]) if row not in (2, 5)]
    assert all(torch.equal(before[name][others], after[name][others]) for name in before)


@each_kernel
def test_scales_that_differ_by_1024_from_block_to_block(target, shape):
    trial = target.trial(CASES, shape)
    trial.arguments["x_scale"][..., 1] += 10
    trial.arguments["weight_scale"][..., 1] -= 10
    assert not misses(trial)


def guarded(tensor, fill):
    """A copy of the tensor in the middle of a buffer of `fill`, and the buffer's two ends."""
    band = 1 << 16
    buffer = torch.full((tensor.numel() + 2 * band,), fill, dtype=tensor.dtype, device=tensor.device)
    return buffer[band:-band].as_strided(tensor.shape, tensor.stride()).copy_(tensor), (buffer[:band], buffer[-band:])


@each_kernel
@pytest.mark.parametrize(
    ("kind", "entries", "meant"),
    [
        ("counts", [-5, 3, 2**62, 2**62], lambda m: [0, 3, m - 3, 0]),
        ("counts", [2**32 + 1, -(2**63), 1, 1], lambda m: [m, 0, 0, 0]),
        ("cumsum", [9, 4, -(2**40), 2**32 + 10], lambda m: [9, 0, 0, m - 9]),
    ],
    ids=["overflowing", "past int32", "decreasing"],
)
def test_a_group_list_that_nobody_checked_stays_in_bounds(target, shape, kind, entries, meant):
    """Calls the backend itself, as the public function does with a tensor on an accelerator."""
    trial, m = routed(target.trial(CASES, shape), meant(shape["m"])), shape["m"]
    # Every byte around the inputs is a NaN in both formats, so a stray read shows in the result.
    x, weight, x_scale, weight_scale = (
        guarded(trial.arguments[name].view(torch.uint8), 0xFF)[0].view(trial.arguments[name].dtype)
        for name in ("x", "weight", "x_scale", "weight_scale")
    )
    q, q_bands = guarded(torch.full((m, shape["n"] // 2), -128, dtype=torch.int8, device=target.device), 77)
    scale, scale_bands = guarded(torch.full((m,), torch.nan, device=target.device), 77)
    group_list = torch.tensor(entries, device=target.device)
    kernels = backends.load(gmm_swiglu_quant.__module__, target.backend, target.device)
    kernels.forward(x, weight, x_scale, weight_scale, group_list, kind == "cumsum", q, scale, None)
    assert all((band == 77).all() for band in (*q_bands, *scale_bands))
    assert not misses(trial, {"q": q, "scale": scale})


@on_gpu
@both_sizes
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_one_cuda_graph_serves_every_routing(accelerator, shape, backend):
    trial = accelerator.trial(CASES, shape)
    function = functools.partial(gmm_swiglu_quant, backend=backend)
    trial.forward(function)  # compiles, which a capture does not allow
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = trial.forward(function)
    for counts in [*routings(shape["m"]).values(), [-4, 5, 2**40, 3]]:
        trial.arguments["group_list"].copy_(torch.tensor(counts))
        graph.replay()
        assert not misses(trial, results), counts


@on_gpu
@pytest.mark.parametrize("m", [64, 256 * 130], ids=["few", "many"])
def test_256_experts_past_2_to_the_31(whole_device, m):
    e, k, n = 256, 4096, 2112
    trial = whole_device.trial(CASES, {"e": 2, "m": m, "k": k, "n": n})
    weight = torch.zeros(e, n, k, dtype=torch.uint8, device=trial.device).transpose(1, 2)
    weight_scale = weight.new_zeros(e, k // 64, n, 2)
    weight[-2:], weight_scale[-2:] = trial.arguments["weight"].view(torch.uint8), trial.arguments["weight_scale"]
    assert weight[-2].storage_offset() > 2**31
    trial.arguments |= {"weight": weight.view(torch.float8_e4m3fn), "weight_scale": weight_scale}
    assert not misses(routed(trial, [0] * (e - 2) + [m - 9, 9]))


@pytest.fixture
def on_cpu():
    return Trial(CASES, FEW, "torch", torch.device("cpu"))


def test_the_tolerances_refuse_wrong_results(on_cpu):
    right = on_cpu.golden("forward")
    assert not misses(on_cpu, right)
    assert misses(on_cpu, right | {"q": torch.zeros_like(right["q"])})
    assert misses(on_cpu, right | {"q": right["q"] - right["q"].sign()})
    assert misses(on_cpu, right | {"scale": right["scale"] * (1 + 2**-8)})
    assert misses(on_cpu, right | {"scale": right["scale"] * torch.nan})
    swapped = {name: on_cpu.arguments[name].roll(FEW["n"] // 2, 2) for name in ("weight", "weight_scale")}
    assert misses(on_cpu, dict(zip(right, CASES.golden(**on_cpu.arguments | swapped), strict=True)))


def test_from_floats_to_the_unquantised_result():
    generator = torch.Generator().manual_seed(0)
    x, w = torch.randn(2, 5, 128, generator=generator), torch.randn(2, 128, 64, generator=generator) / 6
    (x8, x_scale), (w8, w_scale) = quantize_mxfp8(x, -1), quantize_mxfp8(w, 1)
    q, scale = gmm_swiglu_quant(x8, w8, x_scale, w_scale, [5, 5])
    want = torch.nn.functional.silu(x @ w[..., :32]) * (x @ w[..., 32:])
    assert (q.shape, scale.shape) == ((2, 5, 32), (2, 5))
    assert (q * scale[..., None] - want).norm() < 0.1 * want.norm()


def test_compiled_once_for_every_routing(on_cpu):
    compiled = torch.compile(lambda **arguments: gmm_swiglu_quant(**arguments), fullgraph=True, backend="aot_eager")
    on_cpu.forward(compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        on_cpu.arguments["group_list"] = torch.tensor([0, 3, 0, 9])
        assert not misses(on_cpu, on_cpu.forward(compiled))
    on_cpu.arguments["group_list"] = [4, 0, 8, 1]
    assert not misses(on_cpu, on_cpu.forward(compiled))


def fp8(*shape):
    return torch.zeros(shape, dtype=torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"group_list": [5, -1, 3, 3]}, ValueError, "group_list .* negative entry -1$"),
        ({"group_list": [5, 10, 15, 21]}, ValueError, "covers 51 rows, but x has 21.*group_list_type='cumsum'"),
        ({"group_list": torch.tensor([9, 9, 9, 1])}, ValueError, "covers 28 rows, but x has 21$"),
        ({"group_list": [9, 7, 3, 2], "group_list_type": "cumsum"}, ValueError, "9 to 7.*group_list_type='counts'"),
        ({"group_list": [1, 2, 3, 22], "group_list_type": "cumsum"}, ValueError, "covers 22 rows, but x has 21$"),
        ({"group_list": [0, 5, 10, 15, 21]}, ValueError, "group_list .* 4 experts.*leading 0"),
        ({"group_list": []}, ValueError, "group_list .* 4 experts"),
        ({"group_list": [5.0, 5, 5, 6]}, TypeError, "group_list holds a float"),
        ({"group_list": torch.ones(4)}, TypeError, "group_list is torch.float32"),
        ({"group_list": None}, TypeError, "group_list is a NoneType"),
        ({"group_list": torch.ones(4, dtype=torch.int64, device="meta")}, ValueError, "group_list is on meta"),
        ({"group_list_type": 0}, ValueError, "group_list_type is 0"),
        ({"x": torch.zeros(21, 192)}, TypeError, "x is torch.float32"),
        ({"x": fp8(21, 96)}, ValueError, "x is .* multiple of 64"),
        ({"weight": fp8(4, 160, 192)}, ValueError, r"weight is .*transpose\(1, 2\)"),
        ({"weight": fp8(4, 192, 161)}, ValueError, "weight is .* even"),
        ({"weight": fp8(4, 192, 160).to("meta")}, ValueError, "weight is on meta"),
        ({"x_scale": torch.zeros(21, 6, dtype=torch.uint8)}, ValueError, r"x_scale .* must be \[21, 3, 2\]"),
        ({"weight_scale": torch.ones(4, 3, 160, 2)}, TypeError, "weight_scale is torch.float32"),
    ],
)
def test_bad_arguments_are_named(on_cpu, change, error, message):
    with pytest.raises(error, match=message):
        gmm_swiglu_quant(**on_cpu.arguments | change)
