"""The names of Transformers, PEFT and their front ends give the answers of roofcast's own."""

import pytest

import roofcast
from roofcast.models.base.errors import InputError
from roofcast.models.base.shipped import shipped_toml


def sized(**options):
    return roofcast.memory("llama-3.1-8b", gpu="h100", **options)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"optimizer": "adamw_torch"}, {"optimizer": "adamw"}),
        ({"optimizer": "adamw_8bit"}, {"optimizer": "adamw8bit"}),
        (
            {"optimizer": "paged_adamw_8bit"},
            {"optimizer": "paged_adamw", "optimizer_state": "int8"},
        ),
        ({"lora_targets": "all-linear"}, {}),
        ({"lora_targets": ["self_attn.v_proj", "q_proj"]}, {"lora_targets": "q+v"}),
        ({"lora_targets": "qkv_proj, gate_up_proj"}, {"lora_targets": "q+k+v+gate+up"}),
        ({"framework": "LLaMA_Factory"}, {"framework": "transformers"}),
    ],
)
def test_a_name_from_a_config_means_our_options(theirs, ours):
    answer, expected = sized(train="lora", **theirs), sized(train="lora", **ours)
    assert (answer.at_peak, answer.offloaded_bytes) == (expected.at_peak, expected.offloaded_bytes)


def test_an_option_wins_over_what_a_name_implies_in_either_order():
    first = sized(train="full", optimizer_state="fp32", optimizer="lion_8bit")
    last = sized(train="full", optimizer="lion_8bit", optimizer_state="fp32")
    assert first.optimizer_bytes == last.optimizer_bytes == 4 * first.parameters


@pytest.mark.parametrize("name", shipped_toml("spellings.toml")["optimizer"])
def test_every_optimizer_keeps_at_most_two_moments_of_32_bits(name):
    answer = sized(train="full", optimizer=name)
    assert answer.optimizer_bytes <= 8 * answer.parameters


@pytest.mark.parametrize("name", ["awq", "GPTQ"])
def test_a_quantiser_stands_for_its_type(name):
    assert sized(weight_dtype=name).weights_bytes == sized(weight_dtype="int4").weights_bytes


def test_a_framework_without_runs_says_whose_answer_it_has():
    assert "answered as transformers" in sized(train="lora", framework="unsloth").warnings[0]
    assert not sized(train="lora", framework="transformers").warnings


def test_an_unknown_module_is_refused_by_name():
    with pytest.raises(InputError, match="lm_head"):
        sized(train="lora", lora_targets="q_proj,lm_head")
