"""Rows name options and facts in strings, which no type checker follows."""

from string import Formatter

import pytest

from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.serving.deployment import Deployment
from roofcast.models.serving.resolve import resolve
from roofcast.models.training.job import Training
from roofcast.planners.engines import launch
from roofcast.planners.engines.pairing import Pair
from roofcast.planners.engines.table import load_table
from roofcast.planners.trainers.launch import trainer_for


def names_in(file, but=()):
    for section, rows in load_table(file).sections.items():
        for row in rows if section not in but else ():
            for condition in (row.means, row.implies, row.when, row.unless, row.any_of):
                yield from condition
            yield from [*row.below, *row.above, *filter(None, (row.option, row.computed))]
            yield from (name for _, name, *_ in Formatter().parse(row.text) if name)


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm", "llama.cpp"])
def test_every_name_in_an_engines_table_is_an_option_or_a_fact(engine):
    deployment = Deployment(gpu="h100", engine=engine)
    config = resolve(load_model("llama-3.1-8b"), deployment)
    replica = launch._replica(config, deployment)
    for name in {*names_in(engine, but=["pairing_refusals"]), *names_in("engines")}:
        replica[name]  # raises KeyError for an unknown name
    for name in set(names_in(engine)) - set(names_in(engine, but=["pairing_refusals"])):
        Pair(config, config)[name]


@pytest.mark.parametrize("framework", ["megatron", "torchtitan", "deepspeed", "transformers"])
def test_every_name_in_a_trainers_tables_is_an_option_or_a_fact(framework):
    trainer = trainer_for(load_model("llama-3.1-8b"), Training(framework=framework, pp=2))
    shared = ["deepspeed", "liger"] if "huggingface" in trainer.files else []
    only_read = ["absent", "reading"]  # These have the reader's facts.
    for name in {name for file in (*trainer.files, *shared) for name in names_in(file, only_read)}:
        trainer[name]  # raises AttributeError for an unknown name
