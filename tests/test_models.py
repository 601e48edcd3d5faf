"""Patched Hugging Face models against unpatched ones."""

import copy
import os
import re
import runpy
from pathlib import Path

import pytest
import torch
from fusion import gradients, operators_run, patched_copy

from swiglu_kit import patch, swiglu_mlp
from swiglu_kit.golden import swiglu_mlp as golden
from swiglu_kit.nn import SwiGLUMLP
from swiglu_kit.tolerances import relative_l2

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

ROOT = Path(__file__).parents[1]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BACKEND = None if DEVICE.type == "cuda" else "torch"  # the CPU takes the fused path only when asked
LAYERS = 2
TEXT = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 88,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.2,  # so that gates leave SiLU's linear part
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def tokens():
    ids = torch.randint(3, 90, (2, 12), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    return {"input_ids": ids, "labels": ids}


def text_model(kind="llama", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **TEXT | settings)
    return transformers.AutoModelForCausalLM.from_config(config).to(DEVICE)


def assert_same_model(model, inputs, count, **options):
    patched = patched_copy(model, count, BACKEND, **options)
    with operators_run() as counts:
        got = patched(**inputs)
    assert counts == {"swiglu_mlp": count}
    want = model(**inputs)
    got.loss.backward()
    want.loss.backward()
    torch.testing.assert_close(got.logits, want.logits, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(gradients(patched), gradients(model), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "settings"), [("llama", {}), ("llama", {"mlp_bias": True}), ("qwen3", {}), ("phi3", {})]
)
def test_logits_and_gradients(kind, settings):
    assert_same_model(text_model(kind, **settings), tokens(), LAYERS)


def test_qwen2_5_vl_with_an_image():
    torch.manual_seed(0)
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 54, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen2_5_VLConfig(
        text_config=TEXT | {"rope_parameters": rope},
        vision_config=vision | {"patch_size": 2, "fullatt_block_indexes": [0], "initializer_range": 0.2},
        image_token_id=95,
        vision_start_token_id=94,
    )
    inputs = tokens()
    inputs["input_ids"][0, :5] = torch.tensor([94, 95, 95, 95, 95])
    inputs |= {
        "pixel_values": torch.randn(16, 24, device=DEVICE),
        "image_grid_thw": torch.tensor([[1, 4, 4]], device=DEVICE),
        "mm_token_type_ids": (inputs["input_ids"] == 95).int(),
    }
    assert_same_model(transformers.Qwen2_5_VLForConditionalGeneration(config).to(DEVICE), inputs, LAYERS + 1)


def test_gradient_checkpointing_with_recompute():
    model = text_model()
    model.gradient_checkpointing_enable()
    assert_same_model(model, tokens(), LAYERS, recompute=True)


@pytest.mark.parametrize(
    ("kind", "settings"), [("gemma", {}), ("llama", {"hidden_act": "relu"}), ("bitnet", {"hidden_act": "silu"})]
)
def test_other_mlps_are_left_alone(kind, settings):
    assert patch(text_model(kind, **settings)) == 0


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_the_module_takes_a_models_state_dict(kind):
    theirs, x = text_model(kind).model.layers[0].mlp, torch.randn(5, 32, device=DEVICE)
    module = SwiGLUMLP(32, 88, backend=BACKEND, device=DEVICE)
    module.load_state_dict(theirs.state_dict())
    assert list(module.state_dict()) == list(theirs.state_dict())
    torch.testing.assert_close(module(x), theirs(x), rtol=1e-4, atol=1e-4)


def losses(model, autocast=False):
    torch.manual_seed(1)
    optimiser, history = torch.optim.SGD(model.train().parameters(), lr=0.02), []
    for _ in range(6):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=autocast):
            loss = model(**tokens()).loss
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        history.append(loss.item())
    assert history[-1] < history[0] - 0.1
    return history


def with_lora(model, *targets):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, lora_dropout=0.1, target_modules=list(targets)))


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize(
    ("targets", "runs"), [(("gate_proj", "up_proj", "down_proj"), "swiglu"), (("q_proj", "v_proj"), "swiglu_mlp")]
)
def test_lora_follows_the_unpatched_loss(patch_first, targets, runs):
    if patch_first:
        patched = with_lora(patched_copy(text_model(), LAYERS, BACKEND), *targets)
    else:
        patched = patched_copy(with_lora(text_model(), *targets), LAYERS, BACKEND)
    assert losses(patched) == pytest.approx(losses(with_lora(text_model(), *targets)), rel=1e-4)
    with operators_run() as counts:
        logits = patched.eval()(**tokens()).logits
    assert counts == {runs: LAYERS}
    merged = patched.merge_and_unload()
    with operators_run() as counts:
        torch.testing.assert_close(merged(**tokens()).logits, logits, rtol=1e-4, atol=1e-4)
    assert counts == {"swiglu_mlp": LAYERS}


def test_autocast_follows_the_unpatched_loss():
    model = text_model()
    patched = patched_copy(model, LAYERS, BACKEND)
    assert losses(patched, autocast=True) == pytest.approx(losses(model, autocast=True), rel=2**-7)
    with torch.autocast(DEVICE.type, torch.bfloat16), operators_run() as counts:
        assert patched.model.layers[0].mlp(torch.ones(1, 32, device=DEVICE)).dtype == torch.bfloat16
    assert counts == {"swiglu_mlp": 1}


def test_saving_and_reloading(tmp_path):
    model = text_model()
    patched = patched_copy(model, LAYERS, BACKEND)
    files = []
    for name, each in ("plain", model), ("patched", patched):
        each.save_pretrained(tmp_path / name)
        files.append({path.name: path.read_bytes() for path in (tmp_path / name).iterdir()})
    assert files[0] == files[1]
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "patched").to(DEVICE)
    assert patch(reloaded, backend=BACKEND) == LAYERS
    torch.save(patched, tmp_path / "whole.pt")
    for each in reloaded, torch.load(tmp_path / "whole.pt", weights_only=False):
        assert torch.equal(each(**tokens()).logits, patched(**tokens()).logits)


def test_weights_that_accelerate_offloads():
    import accelerate

    model = text_model().eval()
    offloaded = accelerate.cpu_offload(copy.deepcopy(model), DEVICE)
    assert patch(offloaded, backend=BACKEND) == LAYERS
    with torch.no_grad(), operators_run() as counts:
        torch.testing.assert_close(offloaded(**tokens()).logits, model(**tokens()).logits, rtol=1e-4, atol=1e-4)
    assert counts == {"swiglu": LAYERS}


def test_a_whole_model_compiles():
    model = text_model().eval()
    compiled = torch.compile(patched_copy(model, LAYERS, BACKEND), fullgraph=True, backend="eager")
    ids = tokens()["input_ids"]
    torch.testing.assert_close(compiled(ids).logits, model(ids).logits, rtol=1e-4, atol=1e-4)


@pytest.fixture(scope="module")
def smol():
    """The trained model in FP32, and a prompt."""
    try:
        transformers.utils.cached_file(SMOL, "config.json")
    except Exception as error:  # which one depends on the version of the hub's HTTP client
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"cannot download {SMOL}: {error}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    return model.to(DEVICE).requires_grad_(False), tokenizer, prompt.to(DEVICE)


def test_smollm_logits_and_greedy_text(smol):
    model, tokenizer, prompt = smol
    patched = patched_copy(model, 30, BACKEND)
    with operators_run() as counts:
        logits = patched(**prompt).logits
    assert counts == {"swiglu_mlp": 30}
    torch.testing.assert_close(logits, model(**prompt).logits, rtol=1e-4, atol=1e-3)
    got, want = (
        tokenizer.decode(m.generate(**prompt, max_new_tokens=10, do_sample=False)[0]) for m in (patched, model)
    )
    assert got == want and "Paris" in got


@pytest.mark.usefixtures("numbers_only")
@pytest.mark.parametrize("variant", ["A", "B"])
@pytest.mark.parametrize("target", ["ascend"], indirect=True)
def test_a_trained_layer_in_pypto(smol, target, variant):
    model, _, prompt = smol
    mlp, seen = model.model.layers[11].mlp, []  # the layer that makes this model's largest activations
    with mlp.register_forward_pre_hook(lambda _, args: seen.append(args[0][0])):
        model(**prompt)
    weights = [projection.weight.T for projection in (mlp.gate_proj, mlp.up_proj, mlp.down_proj)]
    inputs = [tensor.to(target.device, torch.bfloat16) for tensor in (seen[0], *weights)]
    y = swiglu_mlp(*inputs, variant=variant, backend="ascend")
    # Row by row, or the first token's huge values would hide all the others.
    assert max(map(relative_l2, y, golden.swiglu_mlp(*inputs))) <= 2**-7


def test_the_documented_examples(smol, capsys):
    page = (ROOT / "docs/models.md").read_text()
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, {})
    assert capsys.readouterr().out.split() == ["30", "Paris", "torch.Size([2,", "7,", "576])"]


def test_the_benchmark_runs(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["patched_model.py", "--tiny"])
    runpy.run_path(str(ROOT / "benchmarks/patched_model.py"), run_name="__main__")
    losses = dict(re.findall(r"^ (unpatched|swiglu-kit) +([\d.]+)", capsys.readouterr().out, re.MULTILINE))
    assert float(losses["swiglu-kit"]) == pytest.approx(float(losses["unpatched"]), rel=2**-7)
