"""The ways that the Triton backend takes only for large operands, here made to take small ones."""

import math

import pytest
import torch
from support import assert_right, assert_same_bits, backends, cases_of, guarded_outputs, step, with_biases

from swiglu_kit import outputs
from swiglu_kit.backends.triton.tiles import LinearTiles
from swiglu_kit.backends.triton.waves import GatedTiles
from swiglu_kit.ops.fused_swiglu import tiles as fused_tiles
from swiglu_kit.ops.gmm_swiglu_quant import tiles as gmm_tiles
from swiglu_kit.ops.swiglu_ffn_w8a8 import tiles as ffn_tiles
from swiglu_kit.tools.sweep_points import Point

on_triton = backends("triton")
in_both_orders = pytest.mark.parametrize("layout", ["weight.T", "[K, N]"])


@pytest.fixture
def in_place(target, monkeypatch):
    from swiglu_kit.backends.triton import linear

    monkeypatch.setattr(linear, "IN_PLACE", ((0, 128),))
    return linear


def laid_out(target, name, shape, layout):
    point = Point(cases_of(name), "forward", "", shape, target.half, layout, skewed=True, interface="")
    return point.trial("triton", target.device)


def whole_numbers(target, shape, dtype, transposed=False, offset=0):
    """Small integers, whose products are exact. All around them lies what would spoil a sum."""
    room = torch.full((math.prod(shape) + 64,), 127 if dtype == torch.int8 else math.nan, device=target.device)
    matrix = room.to(dtype)[16 + offset :][: math.prod(shape)].view(shape[::-1] if transposed else shape)
    matrix.copy_(torch.randint(-30, 31, matrix.shape, generator=torch.Generator().manual_seed(sum(shape))))
    return matrix.T if transposed else matrix


@on_triton
@pytest.mark.parametrize("k_major", [False, True])
@pytest.mark.parametrize(
    ("dtype", "k", "n", "offset"),
    [(torch.float16, 131, 67, 0), (torch.float16, 70, 66, 3), (torch.float32, 64, 64, 1), (torch.int8, 136, 72, 0)],
    ids=str,
)
def test_an_unaligned_weight_is_read_in_place(target, in_place, k_major, dtype, k, n, offset):
    x, weight = whole_numbers(target, (3, k), dtype), whole_numbers(target, (k, n), dtype, k_major, offset)
    if dtype.is_floating_point:
        weight[0, 5] = weight[-1, 9] = math.nan  # at the ends of lines, and so within their neighbours' loads
    y = outputs.empty(x, (3, n), torch.float32)
    assert in_place.reads_shifted(x, weight)
    in_place.project(LinearTiles(), x, weight, y)
    torch.testing.assert_close(y.cpu(), x.cpu().float() @ weight.cpu().float(), rtol=0, atol=0, equal_nan=True)


@on_triton
@in_both_orders
@pytest.mark.parametrize(
    ("name", "shape"), [("swiglu_mlp", {"m": 5, "h": 70, "i": 68}), ("swiglu_ffn_w8a8", {"m": 2, "h": 72, "i": 44})]
)
def test_operators_take_unaligned_weights_in_place(target, in_place, layout, name, shape):
    trial = with_biases(laid_out(target, name, shape, layout))
    assert_right(trial, step(trial))


@on_triton
@pytest.mark.parametrize("transposed", range(8), ids="{:03b}".format)
def test_products_of_unaligned_widths_in_every_order(target, monkeypatch, transposed):
    from swiglu_kit.backends.triton import cublas

    monkeypatch.setattr(cublas, "OURS_PAYS", 0)
    shapes = (131, 67), (67, 35), (131, 35)
    a, b, out = (whole_numbers(target, shape, torch.float16, transposed >> i & 1) for i, shape in enumerate(shapes))
    want = a.cpu().float() @ b.cpu().float() + out.cpu()
    cublas.product(a, b, out, add=out)
    assert torch.equal(out.cpu(), want.half())


@on_triton
@pytest.mark.parametrize("transposed", range(8), ids="{:03b}".format)
def test_padded_products_in_every_order(target, monkeypatch, transposed):
    from swiglu_kit.backends.triton import cublas

    def multiply(a, b, out, add, inner=cublas._multiply):
        assert all(map(cublas.suits_cublas, (a, b, out)))
        inner(a, b, out, add)

    monkeypatch.setattr(cublas, "_multiply", multiply)
    shapes = (131, 67), (67, 35), (131, 35)
    a, b, out = (whole_numbers(target, shape, torch.float16, transposed >> i & 1) for i, shape in enumerate(shapes))
    b.sign_()  # FP16 then holds every sum exactly. cuBLAS rounds a product before it adds a 16-bit matrix
    want = a.cpu().float() @ b.cpu().float() + out.cpu()
    cublas.padded_product(a, b, out, add=out)
    assert torch.equal(out.cpu(), want.half())


@on_triton
def test_a_padded_copy_takes_nothing_from_beside_a_slice(target):
    from swiglu_kit.backends.triton import cublas

    a, b = (whole_numbers(target, shape, torch.float16) for shape in ((5, 24), (24, 16)))
    a[:, 19:] = b[19:] = math.nan
    a, b, out = a[:, :19], b[:19], outputs.empty(a, (5, 16))
    cublas.padded_product(a, b, out)
    assert torch.equal(out.cpu(), (a.cpu().float() @ b.cpu().float()).half())


@on_triton
@in_both_orders
@pytest.mark.parametrize("recompute", [False, True], ids=["saved", "recomputed"])
@pytest.mark.parametrize(("h", "i"), [(43, 37), (40, 37), (43, 32)])
def test_many_tokens_of_unaligned_widths_are_padded_for_cublas(target, monkeypatch, layout, recompute, h, i):
    from swiglu_kit.backends.triton import cublas

    monkeypatch.setattr(cublas, "PADDING_PAYS", dict.fromkeys(cublas.PADDING_PAYS, 0))
    monkeypatch.setattr(cublas, "OURS_PAYS", 0)
    monkeypatch.setattr(cublas, "project", lambda *_, **__: pytest.fail("a product did not go to cuBLAS"))
    trial = with_biases(laid_out(target, "swiglu_mlp", {"m": 70, "h": h, "i": i}, layout))
    assert_right(trial, step(trial, trial.ours(recompute=recompute)))


@on_triton
def test_a_deep_product_is_split_and_then_scaled(target, in_place):
    x, weight = whole_numbers(target, (3, 3088), torch.int8), whole_numbers(target, (3088, 40), torch.int8, True)
    scales = tuple(torch.arange(1.0, size + 1, device=target.device) for size in (3, 40))
    y = outputs.empty(x, (3, 40), torch.float32)
    in_place.project(LinearTiles(16, 64, 512), x, weight, y, scales)
    assert torch.equal(y.cpu(), x.cpu().float() @ weight.cpu().float() * scales[0].cpu()[:, None] * scales[1].cpu())


@on_triton
@in_both_orders
@pytest.mark.parametrize(
    "way",
    [
        {"tail": 72},
        {"tail_rows": 5},
        {"tail": 72, "tail_rows": 40},
        {"tail_rows": 70},
        {"cublas": True},
        {"block_n": 128},
    ],
    ids=["tail", "tail of rows", "both tails", "all rows", "cuBLAS", "wide"],
)
def test_each_way_to_the_fused_forward(target, layout, way):
    trial = laid_out(target, "fused_swiglu", {"m": 70, "k": 72, "n": 200}, layout)
    trial.arguments["limit"] = 2.0
    tiles = GatedTiles(64, programs=1, **way)
    with fused_tiles.TRITON_FORWARD.forced(tiles), fused_tiles.TRITON_FORWARD_SAVING.forced(tiles):
        assert_right(trial)


@on_triton
@pytest.mark.parametrize(
    ("layout", "k", "n", "copied"),
    [("[K, N]", 80, 208, True), ("[K, N]", 75, 203, True), ("weight.T", 72, 208, True), ("weight.T", 80, 208, False)],
)
def test_many_rows_get_a_padded_k_major_copy_of_their_weights(target, monkeypatch, layout, k, n, copied):
    trial = laid_out(target, "fused_swiglu", {"m": 70, "k": k, "n": n}, layout)
    monkeypatch.setattr(GatedTiles, "wants_k_major", lambda *_: True)
    monkeypatch.setattr(fused_tiles, "STRADDLING_ROWS", 0)
    with guarded_outputs() as allocated:
        assert_right(trial, {"forward": trial.forward(trial.ours())})
    assert ((416, 128) in allocated) == copied
    assert_right(trial, step(trial))


def with_padded_saves(target, monkeypatch, name, m, n, layout="weight.T"):
    monkeypatch.setattr("swiglu_kit.ops.fused_swiglu.PADDED_ON", (target.device.type,))
    widths = {"k": 40, "n": n} if name == "fused_swiglu" else {"h": 40, "i": n}
    return with_biases(laid_out(target, name, {"m": m, **widths}, layout))


def saved_by(trial):
    """Gate and up, as a hook sees them."""
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda tensor: tensor):
        trial.start_backward(trial.ours())
    return kept[-2:]


@on_triton
@pytest.mark.parametrize("m", [9, 70], ids=["apart", "merged"])
@pytest.mark.parametrize("name", ["fused_swiglu", "swiglu_mlp"])
def test_nan_in_the_padding_of_saved_gate_and_up_reaches_no_gradient(target, monkeypatch, name, m):
    def spoil(n, saved):
        for room in saved:
            room[:, n:] = math.nan

    monkeypatch.setattr("swiglu_kit.ops.fused_swiglu.clear_padding", spoil)
    trial = with_padded_saves(target, monkeypatch, name, m, 13)
    assert_right(trial, step(trial))


@on_triton
@pytest.mark.parametrize("name", ["fused_swiglu", "swiglu_mlp"])
@pytest.mark.parametrize(("n", "padded"), [(16, 16), (13, 16), (65, 72), (520, 520), (515, 576)])
def test_saved_gate_and_up_are_padded_with_a_few_zeros(target, monkeypatch, in_place, name, n, padded):
    """Weights that are read in place lead to the one kernel that writes into the padding."""
    for room in saved_by(with_padded_saves(target, monkeypatch, name, 3, n, "[K, N]")):
        assert room.shape == (3, padded) and room.is_contiguous()
        assert room[:, :n].isfinite().all() and not room[:, n:].any()


@on_triton
def test_an_mlp_with_no_output_columns_saves_no_stale_memory(target, monkeypatch):
    trial = with_padded_saves(target, monkeypatch, "swiglu_mlp", 3, 13)
    trial.arguments |= {name: trial.arguments[name][..., :0] for name in ("w_down", "b_down")}
    assert [room.count_nonzero() for room in saved_by(trial)] == [0, 0]


@on_triton
@pytest.mark.parametrize("name", ["fused_swiglu", "swiglu_mlp"])
def test_a_compiled_step_may_offload_padded_gate_and_up(target, monkeypatch, name):
    """Offloading brings a view back dense, and a compiled backward asserts the strides that it was traced with."""
    trial = with_padded_saves(target, monkeypatch, name, 5, 13, "[K, N]")
    # A cached graph would be one that was traced with no padding.
    with torch._inductor.config.patch(force_disable_caches=True), torch.autograd.graph.save_on_cpu(pin_memory=True):
        results = step(trial, torch.compile(trial.ours(), fullgraph=True, dynamic=False))
    assert_right(trial, results)


@on_triton
@in_both_orders
def test_experts_with_many_tokens_decode_their_weights_once(target, monkeypatch, layout):
    monkeypatch.setattr(gmm_tiles, "DECODED_ROWS", 0)
    assert_right(laid_out(target, "gmm_swiglu_quant", {"e": 2, "m": 7, "k": 192, "n": 144}, layout))


@on_triton
def test_tall_blocks_take_gate_and_up_in_turn(target):
    trial = laid_out(target, "gmm_swiglu_quant", {"e": 2, "m": 40, "k": 192, "n": 144}, "weight.T")
    tiles = gmm_tiles.ScaledTiles(32, 64, 64)
    assert tiles.takes_halves_in_turn() and gmm_tiles.TRITON_GROUPED.choose(1, m=99, k=64, n=64).takes_halves_in_turn()
    with gmm_tiles.TRITON_GROUPED.forced(tiles):
        assert_right(trial)


@on_triton
@pytest.mark.parametrize(("kind", "groups"), [("counts", [200, 0, 313, 3]), ("cumsum", [256, 256, 300, 301])])
def test_rows_go_in_chunks_wherever_groups_end(target, monkeypatch, kind, groups):
    trial = laid_out(target, "gmm_swiglu_quant", {"e": 4, "m": 520, "k": 64, "n": 32}, "weight.T")
    trial.arguments |= {"group_list": groups, "group_list_type": kind}
    monkeypatch.setattr(gmm_tiles, "CHUNK_BYTES", 1)
    with guarded_outputs() as allocated:
        chunked = trial.forward(trial.ours())
    assert (256, 64) in allocated and (520, 64) not in allocated
    assert_right(trial, {"forward": chunked})


@on_triton
@pytest.mark.parametrize("limit", [None, 1.5])
def test_many_tokens_apply_swiglu_inside_the_int8_product(target, monkeypatch, limit):
    trial = laid_out(target, "swiglu_ffn_w8a8", {"m": 70, "h": 272, "i": 75}, "weight.T")
    trial.arguments["limit"] = limit
    apart = trial.forward(trial.ours())
    monkeypatch.setattr(ffn_tiles.GatedProductTiles, "suit", lambda *shape: True)
    with ffn_tiles.TRITON_GATED.forced(ffn_tiles.GatedProductTiles(64, 64, 128)):
        assert_right(trial)
        assert_same_bits(trial.forward(trial.ours()), apart)


@on_triton
def test_a_single_hidden_column_in_padded_rows(target, monkeypatch):
    """A view may give an axis of one element any stride, and a descriptor takes only aligned ones."""
    monkeypatch.setattr(ffn_tiles.GatedProductTiles, "suit", lambda *shape: True)
    monkeypatch.setattr(ffn_tiles, "TRANSPOSED_ROWS", 0)
    assert_right(laid_out(target, "swiglu_ffn_w8a8", {"m": 3, "h": 50, "i": 1}, "weight.T"))


@pytest.mark.parametrize("shared_kib", [99, 163, 227])
def test_blocks_are_cut_down_evenly_for_a_smaller_card(shared_kib):
    for wanted in GatedTiles(128, 128, warps=8, stages=4), GatedTiles(16, 256, 512), LinearTiles(256, 256):
        tiles = wanted.within(shared_kib << 10, 2)
        assert tiles.shared_bytes(2) <= shared_kib << 10
        assert tiles.block_m >= min(wanted.block_m, 64) and tiles.block_n >= 64


def test_tuned_blocks_are_not_used_for_another_number_of_row_blocks(tmp_path, monkeypatch):
    monkeypatch.setenv("SWIGLU_TILES", str(tmp_path / "tiles.json"))
    table, widths, tuned = fused_tiles.TRITON_FORWARD, {"k": 5120, "n": 1536}, GatedTiles(group=2)
    table.store(tmp_path / "tiles.json", 2, {"m": 640, **widths}, tuned, {"time_us": 1.0}, [])
    chosen = [table.choose(2, m=m, **widths) == tuned for m in (576, 577, 640, 641)]
    table.forget()
    assert chosen == [False, True, True, False]


@on_triton
def test_a_plan_needs_no_more_memory_than_the_launcher_held(target):
    from swiglu_kit.backends.triton.recording import Recorder

    like = torch.empty(1, dtype=torch.uint8, device=target.device)
    with Recorder([like]) as recorder:
        kept = like.new_empty(1024)[10:]
        for size in 4096, 2048, 512, 3072:
            like.new_empty(size)
    assert recorder.plan().scratch_bytes == 1024 + 4096 and len(kept) == 1014


@on_triton
def test_cublas_sums_in_fp32_whatever_torch_allows(target):
    from swiglu_kit.backends.triton.recording import torch_step

    settings, seen = torch.backends.cuda.matmul, []

    def look(*_):
        seen.append((settings.allow_fp16_accumulation, settings.allow_fp16_reduced_precision_reduction))

    settings.allow_fp16_accumulation = True
    try:
        torch_step(look, torch.empty(1, dtype=torch.float16))
        look()
    finally:
        settings.allow_fp16_accumulation = False
    assert seen == [(False, False), (True, True)]


def test_a_stored_tail_that_would_misalign_the_outputs_is_dropped():
    assert [GatedTiles(tail=tail).fitted({"m": 64, "k": 64, "n": 200}, 2).tail for tail in (72, 70, 264)] == [72, 0, 0]
