"""Plants faults in a copy of the kernels, one at a time, and checks that a test catches each: `make faults`.

Arguments keep the faults whose label has all of those words, as in `python tests/plant_faults.py triton swapped`.
"""

import ast
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]


class Fault(NamedTuple):
    kind: str
    place: str  # module:function, in the package
    old: str
    new: str
    tests: str  # the file, or the one test, that must catch it

    @property
    def backend(self):
        return "ascend" if "pypto" in self.place else "triton"

    @property
    def file(self):
        return f"{self.place.partition(':')[0]}.py"

    @property
    def label(self):
        return f"{self.backend} {self.place}: {self.kind}, for {self.tests}"


PYPTO, TRITON = "atoms/swiglu_pypto", "atoms/swiglu_triton"
PYPTO_SWIGLU, TRITON_SWIGLU = "ops/swiglu/kernels_pypto", "ops/swiglu/kernels_triton"
PYPTO_FUSED, TRITON_FUSED = "ops/fused_swiglu/kernels_pypto", "ops/fused_swiglu/kernels_triton"
PYPTO_GMM, TRITON_GMM = "ops/gmm_swiglu_quant/kernels_pypto", "ops/gmm_swiglu_quant/kernels_triton"
PYPTO_FFN, TRITON_FFN = "ops/swiglu_ffn_w8a8/kernels_pypto", "ops/swiglu_ffn_w8a8/kernels_triton"
PYPTO_QUANT, TRITON_QUANT, TRITON_LINEAR = "atoms/quant_pypto", "atoms/quant_triton", "atoms/linear_triton"
TRITON_MXFP8, TRITON_SHIFTED, PATHS = "atoms/mxfp8_triton", "atoms/unaligned_triton", "test_triton_paths.py"
SWIGLU, FUSED, GRAD = "test_swiglu.py", "test_fused_swiglu.py", "test_fused_swiglu_grad.py"
GMM, FFN, QUANTIZE = "test_gmm_swiglu_quant.py", "test_swiglu_ffn_w8a8.py", "test_quantize.py"
PYPTO_MLP, MLP, CODES = "ops/swiglu_mlp/kernels_pypto", "test_swiglu_mlp.py", "test_gmm_swiglu_quant_codes.py"
IN_BF16 = ".to(tl.bfloat16).to(tl.float32)"
OVERFLOW, SWAP, SUM = "exp(g)/(1+exp(g))", "swapped gate and up", "BF16 running sum"

# fmt: off
FAULTS = [
    Fault(OVERFLOW, f"{PYPTO}:silu", "gate / (pypto.exp(gate * -1.0) + 1.0)",
          "gate * (pypto.exp(gate) / (pypto.exp(gate) + 1.0))", SWIGLU),
    Fault(OVERFLOW, f"{PYPTO}:silu_and_slope", "pypto.exp(gate * -1.0) + 1.0",
          "(pypto.exp(gate) + 1.0) / pypto.exp(gate)", SWIGLU),
    Fault(OVERFLOW, f"{TRITON}:sigmoid", "root * root", "tl.exp(gate) / (1.0 + tl.exp(gate))", SWIGLU),
    Fault(OVERFLOW, f"{TRITON}:swiglu_backward", 'sigmoid(clamped, "A")',
          "tl.exp(clamped) / (1.0 + tl.exp(clamped))", SWIGLU),

    Fault(SUM, f"{PYPTO_FUSED}:backward_weights", "_valid(gate_total, dw_gate) +",
          "fp32(cast(_valid(gate_total, dw_gate), pypto.DT_BF16)) +", GRAD),
    Fault(SUM, f"{PYPTO_FUSED}:backward_activation", "gate_total + gate_part",
          "fp32(cast(gate_total, pypto.DT_BF16)) + gate_part", GRAD),
    Fault(SUM, f"{TRITON_FUSED}:backward_saved", "gate_sum += d_gate_block",
          "gate_sum = (gate_sum + d_gate_block).to(tl.bfloat16).to(tl.float32)", GRAD),
    Fault(SUM, f"{TRITON_FUSED}:_project", "add_product(gate,",
          "add_product(gate.to(tl.bfloat16).to(tl.float32),", FUSED),
    Fault(SUM, "ops/fused_swiglu/on_triton:_shares", "n), torch.float32)", "n), torch.bfloat16)", GRAD),
    Fault(SUM, "ops/fused_swiglu/on_triton:_backward_merged", "torch.float32 if chunked else None", "None", GRAD),
    Fault(SUM, "ops/fused_swiglu/on_triton:_backward_merged", "add=dw if", "add=dw.bfloat16().float() if", GRAD),

    Fault(SWAP, f"{PYPTO_SWIGLU}:forward", "swiglu(gate_tile, up_tile", "swiglu(up_tile, gate_tile", SWIGLU),
    Fault(SWAP, f"{PYPTO_SWIGLU}:forward_b", "swiglu(gate_tile, up_tile", "swiglu(up_tile, gate_tile", SWIGLU),
    Fault(SWAP, f"{PYPTO_SWIGLU}:backward", "d_gate_tile, d_up_tile =", "d_up_tile, d_gate_tile =", SWIGLU),
    Fault(SWAP, f"{PYPTO_FUSED}:forward", "swiglu(gate, up", "swiglu(up, gate", FUSED),
    Fault(SWAP, f"{PYPTO_FUSED}:forward_b", "swiglu(gate, up", "swiglu(up, gate", FUSED),
    Fault(SWAP, f"{PYPTO_FUSED}:backward_activation", "d_gate_tile, d_up_tile =", "d_up_tile, d_gate_tile =", GRAD),
    Fault(SWAP, f"{PYPTO_FUSED}:backward_weights", "tile(d_gate,", "tile(d_up,", GRAD),
    Fault(SWAP, f"{PYPTO_FUSED}:backward_input", "), w_gate, ", "), w_up, ", GRAD),
    Fault(SWAP, f"{TRITON_SWIGLU}:_forward_block", "swiglu(gate_block, up_block",
          "swiglu(up_block, gate_block", SWIGLU),
    Fault(SWAP, f"{TRITON_SWIGLU}:_backward_block", "gate_block, up_block, limit",
          "up_block, gate_block, limit", SWIGLU),
    Fault(SWAP, f"{TRITON_FUSED}:forward", "swiglu(gate, up", "swiglu(up, gate", FUSED),
    Fault(SWAP, f"{TRITON_FUSED}:backward_saved", "gate_block, up_block, limit", "up_block, gate_block, limit", GRAD),
    Fault(SWAP, f"{TRITON_FUSED}:backward_recomputed", "gate, up, limit", "up, gate, limit", GRAD),

    Fault("no sigmoid", f"{PYPTO}:silu", "gate * pypto.sigmoid(gate)", "gate * 1.0", SWIGLU),
    Fault("no sigmoid", f"{TRITON}:swiglu", "gate * sigmoid(gate, variant)", "tl.maximum(gate, 0.0)", SWIGLU),
    Fault("no bias", f"{PYPTO_FUSED}:forward", "w_up, up_bias", "w_up, None", FUSED),
    Fault("no bias", f"{TRITON_FUSED}:_project", "up += up_bias", "up += 0.0", FUSED),
    Fault("no tail", f"{PYPTO_FUSED}:backward_weights", "x.shape[0] + tiles.tile_m - 1", "x.shape[0] + 1", GRAD),
    Fault("no tail", f"{TRITON_FUSED}:_project", "range(0, k, ", "range(0, k - k % block_k, ", FUSED),

    Fault("no sigmoid", f"{PYPTO_GMM}:_grouped", 'swiglu(gate, up, "A", limit)', "gate * up", GMM),
    Fault("no sigmoid", f"{TRITON_GMM}:grouped_swiglu", 'swiglu(gate, up, "A", limit)', "gate * up", GMM),
    Fault(SWAP, f"{PYPTO_GMM}:_grouped", "swiglu(gate, up", "swiglu(up, gate", GMM),
    Fault(SWAP, f"{TRITON_GMM}:grouped_swiglu", "swiglu(gate, up", "swiglu(up, gate", GMM),
    Fault("no tail", f"{PYPTO_GMM}:_grouped", "end - start + tile_m - 1", "end - start", GMM),
    Fault("no tail", f"{PYPTO_GMM}:_zero_rows", "end - start + tile_m - 1", "end - start", GMM),
    Fault("no tail", f"{TRITON_GMM}:grouped_swiglu", "tl.cdiv(ends - starts, block_m)",
          "(ends - starts) // block_m", GMM),
    Fault("no scale", f"{PYPTO_GMM}:_decode_tokens", "(x_scale, *span))", "(x_scale, *span)) * 0.0 - 6.0", GMM),
    Fault("no scale", f"{PYPTO_GMM}:_column_exponents", "block_exponents(scales)",
          "block_exponents(scales) * 0.0 - 6.0", GMM),
    Fault("no scale", f"{TRITON_MXFP8}:decode_tokens", "* decode_e8m0(", "+ 0.0 * decode_e8m0(", GMM),
    Fault("no scale", f"{TRITON_MXFP8}:scaled", " * scale.reshape(values.shape)", "", GMM),
    Fault("no BF16 rounding", f"{PYPTO_GMM}:_grouped", "pypto.DT_BF16", "pypto.DT_FP32", GMM),

    Fault("no sigmoid", f"{PYPTO_FFN}:forward", 'swiglu(gate, up, "A", limit)', "gate * up", FFN),
    Fault("no sigmoid", f"{TRITON_FFN}:_activated", 'swiglu(gate.to(tl.float32) * x_scale * gate_scale, '
          'up.to(tl.float32) * x_scale * up_scale, "A", limit)',
          "gate.to(tl.float32) * x_scale * gate_scale * up.to(tl.float32) * x_scale * up_scale", FFN),
    Fault(SWAP, f"{PYPTO_FFN}:forward", "swiglu(gate, up", "swiglu(up, gate", FFN),
    Fault(SWAP, f"{TRITON_FFN}:_activated", "    return swiglu(",
          "    gate, gate_scale, up, up_scale = up, up_scale, gate, gate_scale\n    return swiglu(", FFN),
    Fault("no tail", f"{PYPTO_FFN}:forward", "loop(0, x.shape[0],", "loop(0, x.shape[0] // tile_m * tile_m,", FFN),
    Fault("no tail", f"{TRITON_LINEAR}:linear", "start + share, k)", "start + share, k - k % block_k)", FFN),
    Fault("no tail", f"{TRITON_FFN}:activate", "range(block, n, block)", "range(block, 0, block)", FFN),
    Fault("no tail", f"{TRITON_QUANT}:quantize_row", "range(block, n, block)", "range(block, 0, block)", QUANTIZE),
    Fault("no scale", f"{PYPTO_QUANT}:dequantize", " * row_scale", "", FFN),
    Fault("no scale", f"{PYPTO_QUANT}:dequantize", " * fp32(column_scale)", "", FFN),
    Fault("no scale", f"{TRITON_FFN}:_activated", "w13_scale + n,", "w13_scale,", FFN),
    Fault("no scale", f"{TRITON_LINEAR}:_finished", " * load_column(x_scale, rows, m)", "", FFN),

    Fault("truncation", f"{PYPTO_QUANT}:quantize", "CAST_RINT", "CAST_TRUNC", QUANTIZE),
    Fault("truncation", f"{TRITON_QUANT}:to_int8", "127.0) + _ROUNDER",
          "127.0).to(tl.int32).to(tl.float32) + _ROUNDER", QUANTIZE),
    Fault("truncation", f"{PYPTO_QUANT}:quantize", "CAST_RINT", "CAST_TRUNC", FFN),
    Fault("truncation", f"{PYPTO_QUANT}:quantize", "CAST_RINT", "CAST_TRUNC", CODES),
    Fault("truncation", f"{TRITON_QUANT}:to_int8", "127.0) + _ROUNDER",
          "127.0).to(tl.int32).to(tl.float32) + _ROUNDER", FFN),
    Fault("truncation", f"{TRITON_QUANT}:to_int8", "127.0) + _ROUNDER",
          "127.0).to(tl.int32).to(tl.float32) + _ROUNDER", GMM),
    Fault("truncation", f"{TRITON_GMM}:_to_bf16", " + 0x7FFF + (bits >> 16 & 1)", "", GMM),
    Fault("no sigmoid", f"{PYPTO}:silu", " / (pypto.exp(gate * -1.0) + 1.0)", " * 1.0", SWIGLU),
    Fault("no sigmoid", f"{PYPTO}:silu_and_slope", "gate / denominator", "gate * 1.0", SWIGLU),
    Fault("no sigmoid", f"{PYPTO}:silu_and_slope", "gate / denominator", "gate * 1.0", GRAD),
    Fault("no sigmoid", f"{TRITON}:swiglu_backward", "clamped * sigma", "clamped", SWIGLU),
    Fault("no sigmoid", f"{TRITON}:swiglu_backward", "clamped * sigma", "clamped", GRAD),
    Fault("no sigmoid", f"{TRITON}:swiglu_backward", "clamped * sigma", "clamped", f"{GRAD}::test_recompute"),
    Fault("no sigmoid", f"{PYPTO_FUSED}:forward", 'swiglu(gate, up, "A", limit)', "gate * up", FUSED),
    Fault("no sigmoid", f"{PYPTO_FUSED}:forward_b", 'swiglu(gate, up, "B", limit)', "gate * up", FUSED),
    Fault("no sigmoid", f"{TRITON_FUSED}:forward", "swiglu(gate, up, variant, limit)", "gate * up", FUSED),
    Fault("no sigmoid", f"{PYPTO_MLP}:_mlp_rows", "swiglu(gate, up, variant, limit)", "gate * up", MLP),
    Fault("no sigmoid", f"{PYPTO_MLP}:backward_down", "= swiglu(", "= (lambda g, u, *_: g * u)(",
          f"{MLP}::test_weights_of_mixed_layouts"),
    Fault(SWAP, f"{PYPTO_MLP}:_mlp_rows", "swiglu(gate, up", "swiglu(up, gate", MLP),
    Fault(SWAP, f"{PYPTO_MLP}:backward_down", "gate, row, tiles.tile_m)), fp32(row_tile(up,",
          "up, row, tiles.tile_m)), fp32(row_tile(gate,", f"{MLP}::test_weights_of_mixed_layouts"),
    Fault("no bias", f"{PYPTO_FUSED}:forward_b", "w_gate, gate_bias", "w_gate, None", FUSED),
    Fault("no bias", f"{PYPTO_MLP}:_mlp_rows", "biases[2]", "None", f"{MLP}::test_weights_of_mixed_layouts"),
    Fault("no bias", f"{TRITON_FUSED}:backward_recomputed", "b_gate, b_up, row", "None, b_up, row", GRAD),
    Fault("no bias", f"{TRITON_LINEAR}:_finished", "+= load_block(add", "+= 0.0 * load_block(add", MLP),
    Fault("no scale", f"{TRITON_LINEAR}:_finished", " * load_column(weight_scale, columns, n).T", "", FFN),
    Fault("no scale", f"{TRITON_FFN}:_activated", "x_scale * up_scale", "up_scale", FFN),
    *(
        Fault("no tail", place, f"(0, {rows}.shape[0],", f"(0, {rows}.shape[0] // tiles.tile_m * tiles.tile_m,", tests)
        for place, rows, tests in [
            (f"{PYPTO_SWIGLU}:forward", "gate", SWIGLU),
            (f"{PYPTO_SWIGLU}:backward", "gate", SWIGLU),
            (f"{PYPTO_FUSED}:forward", "x", FUSED),
            (f"{PYPTO_FUSED}:backward_input", "dx", GRAD),
            (f"{PYPTO_MLP}:forward", "x", MLP),
            (f"{PYPTO_MLP}:backward_down", "dy", f"{MLP}::test_weights_of_mixed_layouts"),
            (f"{PYPTO_FFN}:quantize_rows", "x", QUANTIZE),
        ]
    ),
    Fault("no tail", f"{PYPTO_SWIGLU}:forward_b", "gate.shape[0],", "gate.shape[0] - tiles.tile_m + 1,", SWIGLU),
    Fault("no tail", f"{PYPTO_FUSED}:forward_b", "(0, x.shape[0],", "(0, x.shape[0] - tiles.tile_m + 1,", FUSED),
    Fault("no tail", f"{PYPTO_FUSED}:backward_activation", "dy.shape[0] + tiles.tile_m - 1",
          "dy.shape[0].max(tiles.tile_m)", GRAD),
    Fault("no tail", f"{PYPTO_MLP}:forward_static", "if tail > 0", "if end == 0",
          f"{MLP}::test_static_kernel_over_several_row_tiles"),
    Fault("no tail", "atoms/blocks_triton:_places", "(rows < height)", "(rows < height - 1)", SWIGLU),
    Fault("no tail", f"{TRITON_FUSED}:forward", "tl.cdiv(m, block_m)", "m // block_m", FUSED),
    Fault("no tail", f"{TRITON_FUSED}:backward_recomputed", "tl.cdiv(n, block_n)", "n // block_n", GRAD),
    Fault("no tail", f"{TRITON_FUSED}:backward_saved", "dy, rows, columns, m", "dy, rows, columns, m - m % 2", GRAD),
    Fault("no tail", f"{TRITON_FUSED}:add_sums", "range(0, count,", "range(0, count - count % block_m,", GRAD),
    Fault("no tail", f"{TRITON_LINEAR}:load_sums", "range(1, sums.splits)", "range(1, sums.splits - 1)", PATHS),
    Fault("no tail", f"{TRITON_MXFP8}:decode_tokens", "block * 32 < k", "block * 32 < k - k % 128", GMM),
    *(
        Fault(SUM, f"{PYPTO_FUSED}:{kernel}", "swiglu(gate,", "swiglu(fp32(cast(gate, pypto.DT_BF16)),", FUSED)
        for kernel in ("forward", "forward_b")
    ),
    Fault(SUM, f"{PYPTO_FUSED}:backward_input", "through_gate +", "fp32(cast(through_gate, pypto.DT_BF16)) +",
          f"{GRAD}::test_other_dtypes"),
    Fault(SUM, f"{PYPTO_MLP}:_mlp_rows", "swiglu(gate,", "swiglu(fp32(cast(gate, pypto.DT_BF16)),",
          f"{MLP}::test_fp32_with_recompute"),
    Fault(SUM, f"{PYPTO_GMM}:_grouped", "= product(e, row, rows)", "= fp32(cast(product(e, row, rows), pypto.DT_BF16))",
          GMM),
    Fault(SUM, f"{TRITON_FUSED}:add_sums", "tl.sum(total, 0)", f"tl.sum(total{IN_BF16}, 0)", GRAD),
    Fault(SUM, f"{TRITON_FUSED}:backward_recomputed", "tl.sum(d_gate_block,", f"tl.sum(d_gate_block{IN_BF16},", GRAD),
    Fault(SUM, f"{TRITON_LINEAR}:_finished", "result = sums\n", f"result = sums{IN_BF16}\n", MLP),
    Fault(SUM, f"{TRITON_LINEAR}:add_splits", "_finished(total", f"_finished(total{IN_BF16}", PATHS),
    Fault(SUM, f"{TRITON_GMM}:grouped_swiglu", "tokens, both)", f"tokens, both{IN_BF16})", GMM),
    Fault(SUM, "atoms/blocks_triton:wide_product", "weights, both,", f"weights, both{IN_BF16},", PATHS),
    Fault(SUM, f"{TRITON_GMM}:_add_half", "tokens, total)", f"tokens, total{IN_BF16})", PATHS),
    Fault("stale scales", f"{TRITON_GMM}:_products_in_turn", "depth // 64 + 1,", "depth // 64,", PATHS),
    Fault(SWAP, f"{TRITON_GMM}:_products_in_turn", "return gate, up", "return up, gate", PATHS),
    Fault("no offset", f"{TRITON_GMM}:_group_ends", "ends - first", "tl.minimum(ends, m)", PATHS),
    Fault(SWAP, f"{TRITON_FUSED}:_project", "= gate.T, up.T", "= up.T, gate.T", PATHS),
    Fault("no zeros", "backends/triton/cublas:padded_product", "a.shape[1] > len(b)", "False", PATHS),
    Fault("no zeros", "atoms/blocks_triton:copy", "columns < source_n", "columns >= 0", PATHS),
    Fault("no zeros", "backends/triton/halves:zero_gaps", "> 2 * n", "< 0", GRAD),
    Fault(SWAP, f"{TRITON_FFN}:gated_product", "gate, up = both", "up, gate = both", PATHS),
    Fault("no tail", "atoms/blocks_triton:wide_product", "range(0, k, ", "range(0, k - k % block_k, ", PATHS),
    Fault(SUM, f"{TRITON_SHIFTED}:shifted_linear", "tokens, block,", f"tokens, block{IN_BF16},", PATHS),
    Fault(SWAP, f"{TRITON_FUSED}:activate_sums", "swiglu(gate, up", "swiglu(up, gate", PATHS),
    Fault("no sigmoid", f"{TRITON_FUSED}:activate_sums", "swiglu(gate, up, variant, limit)", "gate * up", PATHS),
    Fault("no bias", f"{TRITON_FUSED}:activate_sums", "up += load_column", "up += 0.0 * load_column", PATHS),
    Fault("no tail", f"{TRITON_SHIFTED}:shifted_linear", "k + shift)", "k)", PATHS),
    Fault("no tail", f"{TRITON_SHIFTED}:arrange_tokens", "depth < k", "depth < k - 1", PATHS),
    Fault("neighbours leak", f"{TRITON_SHIFTED}:shifted_linear", "(steps >= shift)", "(steps >= 0)", PATHS),
    Fault("written twice", f"{TRITON_LINEAR}:linear", "rows < i * block_m", "rows < 0", PATHS),
]
# fmt: on


def planted(source, fault):
    """The source with the fault in its function, or None if the text to change has gone."""
    name = fault.place.partition(":")[2]
    function = next((node for node in ast.parse(source).body if getattr(node, "name", None) == name), None)
    body = function and ast.get_source_segment(source, function)
    return source.replace(body, body.replace(fault.old, fault.new)) if body and fault.old in body else None


def run_pytest(copy, *arguments):
    # No bytecode: a fault of the same length, planted within a second, would be read from the cache.
    environment = os.environ | {"PYTHONPATH": str(copy), "PYTHONDONTWRITEBYTECODE": "1", "COLUMNS": "1000"}
    command = [sys.executable, "-m", "pytest", "-q", "-rf", "--tb=no", "-p", "no:cacheprovider", *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def catcher(copy, fault):
    """The first test that finds wrong numbers, and a line to print. A kernel that no longer runs proves nothing."""
    path = copy / "swiglu_kit" / fault.file
    source = path.read_text()
    if (faulty := planted(source, fault)) is None:
        return None, f"STALE: the function no longer has {fault.old!r}"
    path.write_text(faulty)
    report = run_pytest(copy, "-x", "-m", fault.backend, f"tests/{fault.tests}").stdout
    path.write_text(source)
    if caught := re.search(r"^FAILED (.*?) - (AssertionError|assert)", report, re.MULTILINE):
        return caught[1], f"caught by {caught[1]}"
    return None, "NOT CAUGHT: " + " ".join(" ".join(report.splitlines()[-2:]).split())[:400]


def main(words):
    faults = [fault for fault in FAULTS if all(word in fault.label for word in words)]
    if not faults:
        sys.exit(f"no fault's label has all of {words}")
    catchers = []
    with tempfile.TemporaryDirectory(prefix="swiglu-faults-") as folder:
        copy = Path(folder)
        for source, target in ("src/swiglu_kit", ""), ("ops", "ops"), ("golden", "golden"), ("patterns", "patterns"):
            shutil.copytree(ROOT / source, copy / "swiglu_kit" / target, ignore=shutil.ignore_patterns("__pycache__"))
        for fault in faults:
            test, outcome = catcher(copy, fault)
            print(f"{fault.label}\n  {outcome}", flush=True)
            catchers += [test] if test else []
        if catchers and (control := run_pytest(copy, *sorted(set(catchers)))).returncode:
            sys.exit(f"some of those tests fail with no fault planted:\n{control.stdout}")
    print(f"{len(catchers)} of {len(faults)} planted faults were caught.")
    sys.exit(len(catchers) < len(faults))


if __name__ == "__main__":
    main(sys.argv[1:])
