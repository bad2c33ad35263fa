"""Lists of modules, against Python's own regular expressions."""

import re

import pytest

import roofcast
from roofcast.models.checkpoints.module_lists import ModuleList

MODULES = ["lm_head"] + [
    f"model.layers.{layer}.{name}"
    for layer in (0, 1, 7, 12, 47, 100)
    for name in ("self_attn.q_proj", "self_attn.o_proj", "linear_attn.in_proj_a", "mlp.gate", "mlp.gate_proj", "mlp.experts.3.up_proj", "mlp.shared_expert.down_proj")
]  # fmt: skip


@pytest.mark.parametrize(
    "expression",
    [
        r".*attn.*",
        r".*mlp\.\w+_proj$",
        r"model\.layers\.[^.]+\.mlp\.[^.]+$",
        r".*mlp\.gate$",
        r"^model\.layers\.[0-9]+\.self_attn\..*",
        r"model\.layers\.\d\.mlp",
        r"model.layers.\d{2}.self_attn",
        r"model\.layers\.(0|1|47)\.(self_attn|mlp)\.(q|gate)_proj",
        r"model\.layers\.([0-6]|1[0-9])\..*?proj$",
        r"lm_head|.*self_attn.*|.*shared_expert\.\w+",
        r".*(?:mlp\.(gate|experts\.\d+\.up)(_proj)?)$",
    ],
)
def test_an_expression_covers_what_it_matches(expression):
    listed = ModuleList([f"re:{expression}"])
    matched = [name for name in MODULES if re.match(expression, name)]
    assert 0 < len(matched) < len(MODULES)
    assert [name for name in MODULES if listed.has([name])] == matched


@pytest.mark.parametrize(
    "expression", [r"^(?!.*mtp).*", r"(a+)+$", "(a|b)" * 20, "(" * 50, "a)b", r"\bq"]
)
def test_what_globs_cannot_express_is_refused(expression):
    with pytest.raises(ValueError):
        ModuleList([f"re:{expression}"])


def test_gptqs_dynamic_rules_skip_and_override_modules(write):
    config = {"model_type": "llama", "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4, "num_attention_heads": 8, "vocab_size": 1000}  # fmt: skip

    def by_role(name, **scheme):
        scheme = {"quant_method": "gptq", "bits": 4, **scheme}
        return roofcast.memory(
            write(name, config | {"quantization_config": scheme})
        ).weights_by_role

    dynamic = by_role(
        "a.json", dynamic={"-:.*attn.*": {}, r"+:.*\.mlp\..*": {"bits": 8}, "lm_head": {}}
    )
    assert dynamic["attention"] == 4 * 4 * 1024 * 1024 * 2
    assert dynamic["output"] == 1000 * 1024 * 2
    assert dynamic["mlp"] == by_role("b.json", bits=8)["mlp"]
