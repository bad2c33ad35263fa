"""What `memory` and `train` take from the job that --config reads."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ....models.base.errors import InputError, error_context
from ....models.base.settings import build, parse
from ....models.checkpoints.catalogue import load_model
from ....models.files import StrPath, path_text
from ....models.records.results import ConfigRead
from ....models.scenarios.training import (
    TRAINING_OPTIONS,
    as_arguments,
    as_fields,
)
from ....models.training.defaults import data_ranks
from ....models.training.job import Training
from ....models.training.rollout import ROLLOUT_OPTIONS, Rollout
from ...engines.reading.model_names import load_error, model_from
from .jobs import read_job
from .results import JobRead

_WORK = ("tokens", "dataset", "budget_usd")
_ENGINE = [key for key in ROLLOUT_OPTIONS if key.startswith("rollout_")]
_STORAGE = ("weight_dtype", "unquantised_dtype", "double_quant")
_ADAPTERS = ("lora_rank", "lora_targets", "lora_dropout", "trained_modules", "fused_adapters")
# When the user changes one of these options, the file's values of those beside it no longer hold.
_DISPLACES = {
    "method": (*_STORAGE, "master_weights", "reference", "optimizer_rank"),
    "optimizer": ("optimizer_state", "optimizer_rank", "optimizer_in_backward", "fused_optimizer"),
    "objective": ("reference", "completion_tokens", *ROLLOUT_OPTIONS),
    "rollout": [key for key in _ENGINE if key not in ("rollout_batch", "rollout_epochs")],
    "offload": ("swapped_share", "gpu_update_share"),
    "framework": ("patched",),
    "gpus": ("shard_group",),
    "dp": ("shard_group",),
    "pp": ("stage_layers", "virtual_stages"),
}


def apply_configs(
    command: str, paths: Sequence[StrPath], given: Mapping[str, Any], taken: Collection[str]
) -> tuple[dict[str, Any], ConfigRead]:
    """Return the files' options under the `given` ones, and the record of what was read.

    `taken` are the options of the command.
    """
    job = read_job(paths, parsed_options(given))
    with error_context(", ".join(map(path_text, paths))):
        return job_options(job, command, given, taken)


def job_options(
    job: JobRead, command: str, given: Mapping[str, Any], taken: Collection[str] = TRAINING_OPTIONS
) -> tuple[dict[str, Any], ConfigRead]:
    """Return what `apply_configs` does, for a job that is already read."""
    own = parsed_options(given)
    read, notes = {"method": "full", **job.options}, list(job.notes)
    _recognise_model(job, read, notes, is_needed="model" not in given)
    _choose_by_model(job, read, notes, given)
    if not (read | own).keys() & {"seq_len", "dataset"}:
        notes.append("No file limits the length of a sequence. Give the longest as --seq-len.")
    _count_ranks(read, own, notes, None if command == "train" else job.fewest_ranks)
    if job.has_uneven_batches and command == "train":
        _even_batch(read, own)
    _count_work(read, own, notes, taken)
    if command == "memory" and read.get("offload") == "none":
        del read["offload"]  # That is the default, and advice may then offload.
    read = {key: read[key] for key in TRAINING_OPTIONS if key in read and key in {*taken, "model"}}
    for key, value in parse(read, TRAINING_OPTIONS).items():
        TRAINING_OPTIONS[key].check(key, value)

    changed = [key for key in own if own[key] != read.get(key)]
    displaced = [*own, *(other for key in changed for other in _DISPLACES.get(key, ()))]
    if own.get("rollout") == "server" and "rollout_gpus" not in own:
        displaced = [key for key in displaced if key != "rollout_gpus"]  # `gpus` counts them.
    if own.get("method") == "full":
        displaced += _ADAPTERS
    if own.get("zero") == 0:
        displaced.append("shard_group")
    options = {key: value for key, value in read.items() if key not in displaced}
    options |= {key: value for key, value in job.adapted.items() if key not in own}
    if command == "memory":
        options = as_fields(options)
    return options | dict(given), ConfigRead(job.tool, read, list(job.unmodelled), notes)


def parsed_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the user's options under the names of `train`."""
    named = as_arguments(given)
    return parse({key: named[key] for key in named if key != "gpu"}, TRAINING_OPTIONS)


def _recognise_model(job: JobRead, read: dict[str, Any], notes: list[str], is_needed: bool) -> None:
    """A path on another machine may name a known model."""
    if not isinstance(name := read.pop("model", None), str):
        return
    if name.startswith("{"):  # a config, made of a command's own sizes
        read["model"] = name
        return
    folder = Path(job.files[0].path).parent if job.files else None
    found = model_from(name, (), folder)
    if is_needed and found.model and (error := load_error(found.model)):
        raise InputError(f"{error} Or give MODEL, such as the model that it was tuned from.")
    if found.model:
        read["model"] = found.model
    if found.note and is_needed:
        notes.append(found.note)


def _choose_by_model(
    job: JobRead, read: dict[str, Any], notes: list[str], given: Mapping[str, Any]
) -> None:
    """Add what the tool chooses once it sees the model. The command reports a missing one."""
    name = given.get("model", read.get("model"))
    if not (job.by_model and name) or load_error(path_text(name)):
        return
    model = load_model(name)
    read |= {key: value for choose in job.by_model for key, value in choose(model).items()}
    if read.get("attention") == "eager" and "attention" not in {*job.options, *given}:
        notes.append(
            f"Unless it is told another kernel, {model.name} runs eager attention. If yours runs "
            "FlashAttention or flex attention, add --attention fused."
        )


def _count_ranks(
    read: dict[str, Any], own: dict[str, Any], notes: list[str], fewest: int | None
) -> None:
    """Work out the data-parallel ranks, and from them the batches that the tool would run.

    If nothing states them, there are at least `fewest`. With None, they are left to a search.
    """
    known, searches = read | own, fewest is None
    stated_engine_gpus = read.get("rollout_gpus", 0)  # The files' count of GPUs has only these.
    if known.get("rollout") == "server" and known.get("objective") == "grpo":
        read.setdefault("rollout_gpus", known.get("rollout_tp", 1))
    is_served = "rollout_gpus" in read | own and known.get("rollout", "server") == "server"
    engine_gpus = (read | own)["rollout_gpus"] if is_served else 0
    degrees = {key: known.get(key, 1) for key in ("tp", "pp", "cp")}
    replica_gpus = math.prod(degrees.values())
    gpus, dp = read.pop("gpus", None), read.pop("dp", None)
    if "dp" in own:
        dp = own["dp"]
    elif "gpus" in own:
        dp = data_ranks({**degrees, "gpus": own["gpus"], "rollout_gpus": engine_gpus})
    elif gpus:
        dp = data_ranks({**degrees, "gpus": gpus, "rollout_gpus": stated_engine_gpus})
    batch = known.get("micro_batch", 1)
    steps, generated = read.pop("micro_batches", None), read.pop("rollout_micro_batches", None)
    if fewest and not dp:
        # A generated batch holds whole groups of completions, and a stage whole groups of experts.
        group = known.get("num_generations", 1) if steps and "rollout_batch" not in known else 1
        ep = known.get("ep", 1)
        dp = math.lcm(
            group // math.gcd(group, batch * (generated or steps or 1)),
            ep // math.gcd(ep, degrees["tp"] * degrees["cp"]),
            fewest,
        )
        notes.append(
            f"No file says how many GPUs train, so this is for {dp * replica_gpus}, the fewest "
            "that can. Give --gpus for more."
        )
    if dp:
        read |= {"dp": dp, "gpus": own.get("gpus", dp * replica_gpus + engine_gpus)}
    if steps and dp and "global_batch" in read and "micro_batch" not in read:
        read["micro_batch"] = max(read["global_batch"] // (steps * dp), 1)  # as DeepSpeed does
    if "accumulation_steps" in own:
        read.pop("global_batch", None)
    elif steps and "global_batch" not in read:
        read |= {"global_batch": batch * steps * dp} if dp else {}
        # With these steps, the batch follows a count of GPUs that is searched or advised.
        if "global_batch" not in own and not (dp and searches):
            read |= {"accumulation_steps": steps, "micro_batch": read.get("micro_batch", 1)}
    if generated and dp:
        read["rollout_batch"] = batch * generated * dp


def _even_batch(read: dict[str, Any], own: dict[str, Any]) -> None:
    """A step is timed as equal micro-batches, so they must divide a rank's part of it."""
    known = read | own
    if {"micro_batch", "global_batch", "dp"} <= read.keys():
        share = max(known["global_batch"] // known["dp"], 1)
        sizes = range(min(read["micro_batch"], share), 0, -1)
        read["micro_batch"] = next(size for size in sizes if share % size == 0)


def _count_work(
    read: dict[str, Any], own: dict[str, Any], notes: list[str], taken: Collection[str]
) -> None:
    """Keep one measure of the run's length. A number of steps overrides epochs, as in the tools."""
    steps, known = read.pop("max_steps", None), read | own
    if own.keys() & _WORK:
        read.pop("tokens", None)
        read.pop("dataset", None)
    elif steps and "tokens" in taken and {"global_batch", "seq_len"} <= known.keys():
        read["tokens"] = steps * known["global_batch"] * _example_tokens(known)
        read.pop("dataset", None)
    elif steps and "tokens" in taken:
        read.pop("dataset", None)
        notes.append(
            f"What its {steps:,} steps train on depends on the number of GPUs. For the whole run's "
            "time and cost, give --gpus or --tokens."
        )
    elif "tokens" in taken and not read.keys() & set(_WORK):
        notes.append("For the whole run's time and cost, give its examples as --dataset.")
    if "dataset" not in read | own:
        for key in ("epochs", "packing", "pad_to_seq_len"):
            read.pop(key, None)


def _example_tokens(known: Mapping[str, Any]) -> int:
    """Return the tokens that a run counts for a sequence, a pair or a completion."""
    objective = known.get("objective", "sft")
    job = Training(context=known["seq_len"], objective=objective)
    if objective != "grpo":
        return job.example_sequences * job.context
    job = replace(job, completion_tokens=known.get("completion_tokens"))
    rollout = build(Rollout, {key: known[key] for key in known if key.startswith("mean_")})
    return rollout.mean_prompt(job) + rollout.mean_tokens(job)
