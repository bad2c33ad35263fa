"""A row of a training or a memory table as the job that it describes."""

import math
from dataclasses import replace
from typing import Any

from ...models.base.errors import InputError
from ...models.files.csv_tables import Row
from ...models.hardware.devices import load_device
from ...models.llm.architecture import Architecture
from ...models.scenarios.options import parse_options
from ...models.training.defaults import training_job
from ...models.training.job import GENERIC, Training, frameworks
from ...models.training.stages import check_stages
from .serving import ModelLoader, read_design

_MOST_CHUNKS = 8  # on a stage, where a row leaves the interleaving unstated


def read_job(row: Row, models: ModelLoader) -> tuple[Architecture, Training]:
    if not (name := row.text("model")):
        raise InputError("model is empty. Fill it in.")
    model = models(name)
    options: dict[str, Any] = {
        **read_design(row, Training),
        **{key: row.count(key) for key in ("tp", "pp", "ep")},
        "train": row.text("method"),
        "weight_dtype": row.text("weight_dtype"),
        "context": row.count("seq_len"),
        "batch": row.count("micro_batch"),
    }
    if str(options.get("framework")).lower() not in frameworks():
        options["framework"] = GENERIC
    if (options["train"] or "full").lower() == "full":
        options = {key: value for key, value in options.items() if not key.startswith("lora_")}
    if "dp" not in options and (gpus := row.count("gpus")):
        options["dp"] = gpus // max(1, math.prod(row.count(key) or 1 for key in ("tp", "pp", "cp")))
    if (pp := options["pp"] or 1) == 1:
        options.pop("virtual_stages", None)
    if options["batch"] is None and (sequences := row.count("global_batch")):
        own = int(max(sequences // max(options.get("dp", 1), 1), 1))
        options["batch"] = max(1, own // pp)  # one micro-batch for each stage
        if pp > 1 and "virtual_stages" not in options:  # wholly unstated, so taken to be tuned
            options["batch"] = 1
            if own % pp == 0:
                options["virtual_stages"] = min(max(model.layers // pp // 2, 1), _MOST_CHUNKS)
    if options["weight_dtype"]:  # a table records how the weights were stored, experts and all
        options.setdefault("quantised_experts", True)
    job = training_job(parse_options(options), load_device(row.text("gpu") or ""))
    model.check_parallel(replace(job.parallel, tp=1))
    check_stages(model, job)
    return model, job
