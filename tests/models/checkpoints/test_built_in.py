"""Every built-in model against the config that its publisher wrote."""

from dataclasses import fields, replace

import pytest

from roofcast.models.base.dtypes import Precision
from roofcast.models.checkpoints.catalogue import load_model, shipped_models
from roofcast.models.llm.blocks import SINGLE_GPU, Tower
from roofcast.models.llm.sizes import fullest_stage

# The ids whose own config is not among the references, and a sibling of the same shape.
SIBLINGS = {
    "google/gemma-4-26B-A4B-it": "nvidia/Gemma-4-26B-A4B-NVFP4",
    "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-BF16": "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-FP8",
}
# The references of these are their base models' configs, which have a longer context.
CONTEXTS = dict.fromkeys(("Qwen/Qwen2.5-32B-Instruct", "Qwen/Qwen2.5-72B-Instruct"), 32_768)
# The references of these are summaries with no tower. The truth's notes count the real models.
SUMMARIES = ("MiniMaxAI/MiniMax-M3", "stepfun-ai/Step-3.7-Flash")
IDS = [hub_id for entry in shipped_models().values() for hub_id in entry["ids"]]


def facts(model):
    own = {each.name: getattr(model, each.name) for each in fields(model)}
    checkpoint = model.checkpoint._replace(rope_type="", rope_theta=None)
    return own | {"name": "", "source": "", "caveats": len(model.caveats), "checkpoint": checkpoint}


@pytest.mark.parametrize("hub_id", [each for each in IDS if each not in SUMMARIES])
def test_a_built_in_model_is_the_published_one(shared_model, hub_id):
    own, real = load_model(hub_id.upper()), load_model(shared_model(SIBLINGS.get(hub_id, hub_id)))
    if hub_id in SIBLINGS:
        plain = real.checkpoint._replace(quant_method="", group_size=1)
        real = replace(real, precision=Precision(), checkpoint=plain)
    if context := CONTEXTS.get(hub_id):
        rotary_values = real.rotary_values * context // real.context
        real = replace(real, context=context, rotary_values=rotary_values)
    assert own.source == hub_id
    assert facts(own) == facts(real)


def test_the_summarised_models_have_the_parts_that_their_summaries_lack(shared_model):
    minimax, step = map(load_model, SUMMARIES)
    assert minimax.stack == load_model(shared_model(SUMMARIES[0])).stack
    assert minimax.parameters == 427_040_132_864
    towers = sum(block.parameters for block in step.outer if isinstance(block, Tower))
    assert towers > 0 and step.parameters - towers == 196_956_118_272
    summary = load_model(shared_model(SUMMARIES[1]))
    states = (fullest_stage(each, SINGLE_GPU, Precision()).state for each in (step, summary))
    assert len(set(states)) == 1


def test_no_id_is_listed_twice():
    assert len(set(map(str.lower, IDS))) == len(IDS)
