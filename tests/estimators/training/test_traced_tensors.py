"""The count at real sizes, against Transformers' and PEFT's own code traced on fake tensors."""

import json

import pytest

import roofcast
from roofcast.models.checkpoints.catalogue import shipped_models

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

NOT_SHAPES = ("ids", "quantization_config", "layer_types", "torch_dtype", "architectures")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama-2-7b", {"train": "lora", "lora_dropout": 0.05}),
        ("qwen3-8b", {"train": "full", "weight_dtype": "fp32", "batch": 4}),
        ("gemma-2-9b", {"train": "lora", "attention": "eager", "recompute": "full"}),
        ("qwen3-30b-a3b", {"train": "lora", "context": 512}),
    ],
)
def test_the_count_is_within_3_percent_of_a_trace(name, options, tmp_path):
    options = {"batch": 2, "context": 4096} | options
    shape = {key: value for key, value in shipped_models()[name].items() if key not in NOT_SHAPES}
    shape["num_hidden_layers"] = 2
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**shape),
            dtype=torch.float32 if "weight_dtype" in options else torch.bfloat16,
            attn_implementation=options.get("attention", "sdpa"),
        )
        if "recompute" in options:
            model.gradient_checkpointing_enable()
        if options["train"] == "lora":
            dropout = options.get("lora_dropout", 0)
            adapters = peft.LoraConfig(r=16, target_modules="all-linear", lora_dropout=dropout)
            model = peft.get_peft_model(model, adapters)
    ones = torch.ones(options["batch"], options["context"], dtype=torch.long)
    inputs = {"input_ids": ones, "labels": ones, "attention_mask": ones, "use_cache": False}
    traced = roofcast.memory(model.train(), inputs, optimizer="adamw", gpu="h100", dtype="bf16")

    (tmp_path / "config.json").write_text(json.dumps(shape))
    counted = roofcast.memory(tmp_path, framework="transformers", **options)
    assert counted.peak_tensor_bytes == pytest.approx(traced.peak_tensor_bytes, rel=0.03)
