import json
import sys
from dataclasses import replace

import pytest

import roofcast
from roofcast import InputError
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.checkpoints.config import families
from roofcast.models.checkpoints.derived import reader
from roofcast.models.checkpoints.derived.remainder import Remainder
from roofcast.models.checkpoints.derived.steps import Kind, Step
from roofcast.models.llm.blocks import SINGLE_GPU

transformers = pytest.importorskip("transformers")
checks = pytest.importorskip("benchmarks.derived")

SMALL = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 128,
    "max_position_embeddings": 8192,
    "pad_token_id": 0,
}
LFM2 = SMALL | {"model_type": "lfm2", "layer_types": ["conv", "full_attention"]}


@pytest.fixture
def in_process(monkeypatch):
    """Saves the seconds that another process takes to import torch."""
    monkeypatch.setattr(reader, "_trace", lambda text: checks.trace_config(json.loads(text)))


def small(model_type):
    layers = checks.LAYERS if model_type in ("gemma3", "gemma4", "jamba", "kimi_linear") else 4
    return checks.with_layers(checks.default_config(model_type), layers)


def test_known_families_are_derived_as_they_are_read():
    verdicts = {}
    for family in filter(transformers.CONFIG_MAPPING.__contains__, families()):
        try:
            verdicts[family] = checks.verdict_on_known(small(family))
        except InputError:
            verdicts[family] = "refused"
    assert len(verdicts) > 70
    # An encoder's windows are in its mask alone, where a trace does not see them.
    assert {family: verdict for family, verdict in verdicts.items() if verdict != "same"} == {
        "modernbert": "other blocks",
        "t5": "refused",
        "vit": "refused",
    }


@pytest.mark.parametrize(
    "document",
    [
        LFM2,
        SMALL | {"model_type": "minimax", "num_local_experts": 4, "head_dim": 16},
        SMALL | {"model_type": "vaultgemma", "head_dim": 8, "sliding_window": 5},
        SMALL
        | {"model_type": "falcon_h1", "mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 6},
        SMALL | {"model_type": "qwen4_text", "num_hidden_layers": 4, "hc_lowrank": 4},
    ],
    ids=lambda document: document["model_type"],
)
def test_new_families_have_the_state_of_a_real_pass_and_can_be_timed(document, write, in_process):
    assert checks.verdict_on_new(document) == "right"
    path = write("new/config.json", document)
    answer = roofcast.estimate(path, gpu="h100", input_tokens=100, output_tokens=10)
    assert 0 < answer.tpot_ms < 10


def test_every_command_says_that_the_model_is_derived(write, run, in_process):
    path = write("new/config.json", LFM2 | {"wobble_heads": 3})
    cases = write("cases.csv", f"model,gpu,batch,input_tokens,output_tokens\n{path},h100,1,9,9\n")
    for command, options in {
        "memory": "",
        "simulate": "--workload chat --rate 1 --requests 5",
        "train": "--gpus 1 --seq-len 128 --global-batch 4",
    }.items():
        words = command, path, "--gpu h100", options
        assert "is derived from Lfm2ForCausalLM" in " ".join("".join(run(*words)[1:]).split())
        assert "ignores these keys of its config: wobble_heads." in run(*words, "--json").out
    assert "is derived from" in run("predict serving", cases).err
    scenario = write("run.toml", "model = 'new'\ngpu = 'h100'\nworkload = 'chat'\nrequests = 5\n")
    swept = run("sweep", scenario, "--vary rate=1,2 --workers 1 --store", path.with_name("store"))
    assert " ".join(swept.out.split()).count("is derived from") == 1


def test_weights_that_no_block_has_a_place_for_are_kept():
    model = checks.derived(SMALL | {"model_type": "bitnet"})  # It has a norm inside each branch.
    assert [(b, n) for b, n in model.blocks if isinstance(b, Remainder)] == [
        (Remainder(64, 64 + 96), 2)
    ]


def test_a_shared_expert_of_no_width_is_no_block():
    assert checks.verdict_on_known(small("glm4_moe") | {"n_shared_experts": 0}) == "same"


def test_a_skip_list_is_matched_against_the_modules_own_names():
    scheme = {"quant_method": "fp8", "modules_to_not_convert": ["conv.in_proj", "feed_forward.w2"]}
    model = checks.derived(LFM2 | {"quantization_config": scheme})
    matrices = (matrix for block, _ in model.blocks for matrix in block.matrices(SINGLE_GPU))
    assert {matrix.name: model.precision.of(matrix) for matrix in matrices} == {
        **dict.fromkeys(("mixer_in", "mlp_down"), "bf16"),
        **dict.fromkeys(("mixer_out", "mlp_up", "qkv", "attention_output"), "fp8"),
    }


def test_no_code_that_a_repository_holds_or_names_is_run(write, run, monkeypatch, tmp_path):
    trap = f"open({str(tmp_path / 'ran')!r}, 'w')"
    for name in ("modeling_own.py", "torch.py", "sitecustomize.py"):
        folder = write(f"repository/{name}", trap).parent
    classes = dict.fromkeys(("AutoConfig", "AutoModelForCausalLM"), "modeling_own.Own")
    kernels = dict.fromkeys(("attn_implementation", "_experts_implementation"), "no/such-kernel")
    awq = {"quant_method": "awq", "bits": 4, "group_size": 32}
    keys = {"auto_map": classes, "architectures": ["OwnForCausalLM"], "quantization_config": awq}
    write("repository/config.json", LFM2 | keys | kernels)
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend("")
    outcome = run("memory . --gpu h100 --json")
    assert (outcome.status, outcome.err) == (0, "")
    assert not (tmp_path / "ran").exists()
    model = load_model(".")
    assert (model.parameters, model.precision.quantised) == (
        checks.build(LFM2).num_parameters(),
        "int4",
    )


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (
            SMALL | {"model_type": "newest", "wobble_heads": 3, "rms_norm_eps": 0.1},
            r"'newest', nor these keys: wobble_heads\. .* does not know it either",
        ),
        (LFM2 | {"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000. Give"),
        (LFM2 | {"hidden_size": "wide"}, "Transformers cannot build it .*hidden_size"),
        (LFM2 | {"architectures": ["OwnForRewards"]}, "has no class for it"),
        (SMALL | {"model_type": "rwkv"}, "returns no cache"),
        (SMALL | {"model_type": "diffllama"}, "self_attn.* attends in an unknown way"),
        ({"model_type": "helium", "n_layer": 2}, "builds 24 layers .* its config has 2"),
    ],
)
def test_what_cannot_be_accounted_for_is_refused(write, in_process, document, message):
    with pytest.raises(InputError, match=message):
        load_model(write("new/config.json", document))


def test_a_parameter_that_two_layers_use_is_refused():
    trace = checks.trace_config(SMALL | {"model_type": "llama"})
    steps = [
        step._replace(weights=tuple(name.replace(".1.mlp", ".0.mlp") for name in step.weights))
        for step in trace.steps
    ]
    kept = {name: shape for name, shape in trace.parameters.items() if ".1.mlp" not in name}
    with pytest.raises(InputError, match="share weights"):
        reader.from_trace(replace(trace, steps=steps, parameters=kept), LFM2, "", "")


def test_a_state_that_no_block_would_keep_is_refused():
    trace = checks.trace_config(SMALL | {"model_type": "mixtral"})
    index, experts = next((i, s) for i, s in enumerate(trace.steps) if s.kind == Kind.EXPERTS)
    kept = Step(Kind.CONVOLVED, experts.layer, frozenset([index]), (64, 4))
    with pytest.raises(InputError, match="keeps a state in an unknown way"):
        reader.from_trace(replace(trace, steps=[*trace.steps, kept]), LFM2, "", "")


def test_without_torch_the_refusal_names_the_extra(write, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InputError, match=r"wobble_heads.* no torch.*install 'roofcast\[torch\]'"):
        load_model(write("new/config.json", LFM2 | {"wobble_heads": 3}))
