"""`--model config.json`."""

import json

import pytest
from commands import rows_of, swiglu
from support import backends, cases_of

from swiglu_kit import KernelError, model_config

DENSE = {"hidden_size": 64, "intermediate_size": 96}
VISION = {"vision_config": {"hidden_size": 8, "intermediate_size": 24}}


@pytest.fixture
def saved(tmp_path):
    def save(config, encoding="utf-8", newline="\n"):
        path = tmp_path / "模型 a" / "config.json"
        path.parent.mkdir(exist_ok=True)
        text = config if isinstance(config, str) else json.dumps(config, indent=1)
        path.write_text(text, encoding=encoding, newline=newline)
        return path

    return save


@pytest.mark.parametrize(
    ("kind", "hidden", "dense", "experts", "expert", "shared"),
    [
        ("deepseek_v3", 7168, 18432, 256, 2048, 2048),
        ("mixtral", 4096, 14336, 8, 14336, 14336),
        ("qwen2_moe", 2048, 1408, 60, 1408, 5632),  # every layer has experts, so intermediate_size is unused
        ("qwen3_moe", 2048, 768, 128, 768, 768),
        ("qwen3_vl_moe", 2048, 1408, 60, 1408, 1408),
        ("llama4", 5120, 16384, 16, 8192, 8192),
        ("ernie4_5_moe", 2560, 12288, 64, 1536, 3072),
    ],
)
def test_configs_as_transformers_saves_them(tmp_path, kind, hidden, dense, experts, expert, shared):
    pytest.importorskip("transformers").AutoConfig.for_model(kind).save_pretrained(tmp_path)
    model = model_config.read(tmp_path)
    for name, shape in {
        "silu": {"n": dense},
        "swiglu": {"n": dense},
        "fused_swiglu": {"k": hidden, "n": dense},
        "swiglu_mlp": {"h": hidden, "i": dense},
        "swiglu_ffn_w8a8": {"h": hidden, "i": shared},
        "gmm_swiglu_quant": {"e": experts, "k": hidden, "n": 2 * expert},
    }.items():
        assert cases_of(name).from_model(model) == shape


@pytest.mark.parametrize(
    "config",
    [
        VISION | DENSE,
        VISION | {"hidden_size": 8, "text_config": DENSE},
        {"thinker_config": VISION | {"text_config": DENSE}},
        DENSE | {"text_config": {"model_type": "qwen2"}},
        {"hidden_size": 64.0, "intermediate_size": [96, 96], "num_experts": None},
    ],
)
@pytest.mark.parametrize("form", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_forms_of_one_config(saved, config, form):
    model = model_config.read(saved(config, *form))
    assert (model.hidden, model.intermediate) == (64, 96)


@pytest.mark.parametrize("command", ["check", "bench"])
def test_shape_overrides_the_model(saved, command):
    rows = rows_of(command, "swiglu_ffn_w8a8 --backend torch --shape m=3,i=32 --model", saved(DENSE))
    assert all(row["shape"] == {"m": 3, "h": 64, "i": 32} for row in rows)


def test_a_dense_model_leaves_out_the_grouped_matmul(saved):
    result = swiglu("check gmm_swiglu_quant silu --backend torch --shape m=2 --model", saved(DENSE))
    assert "Leaving out gmm_swiglu_quant" in result.stderr and "silu m=2,n=96" in result.stdout
    assert "has no experts" in swiglu("tune gmm_swiglu_quant --model", saved(DENSE), status=2).stderr


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('{"hidden_size": 64,\n}', "is not valid JSON"),
        ("[]", "one JSON object"),
        (VISION | {"text_config": {"model_type": "llama"}}, "gives none of hidden_size"),
        (DENSE | {"hidden_size": "64"}, 'hidden_size = "64"'),
        (DENSE | {"hidden_size": True}, "hidden_size = true"),
        (DENSE | {"hidden_size": -64}, "hidden_size = -64"),
        (DENSE | {"intermediate_size": [96, 128]}, "intermediate_size = [96, 128]"),
    ],
)
def test_a_bad_config_is_named_with_the_cause(saved, config, message):
    error = swiglu("check fused_swiglu --model", saved(config), status=2).stderr
    assert message in error and "config.json" in error


def test_a_missing_config(tmp_path):
    assert "cannot read" in swiglu("bench --model", tmp_path, status=2).stderr


@backends("ascend")
def test_the_simulators_memory_is_bounded(simulated, saved, monkeypatch):
    monkeypatch.setenv("SWIGLU_SIM_MEMORY", "0.01")
    deepseek = saved({"hidden_size": 7168, "moe_intermediate_size": 2048, "n_routed_experts": 256})
    for command in "check", "bench", "tune":
        for sizes in ("--model", deepseek), ("--shape", "e=256,k=7168,n=4096"):
            error = swiglu(command, "gmm_swiglu_quant --backend ascend", *sizes, status=2).stderr
            assert "e=256,k=7168,n=4096 has 7,394.3 MiB" in error and "SWIGLU_SIM_MEMORY" in error
    with pytest.raises(KernelError, match=r"takes over 0\.01 GiB"):
        simulated.trial(cases_of("fused_swiglu"), {"m": 300, "k": 96, "n": 160}).check("forward")
