"""Reads verl's Hydra configs and commands. The keys are in `data/tools/verl.toml`."""

import os
from typing import Any

from ...engines.table import load_table
from .commands import Launch
from .files import Files, TrainerFile
from .layered import (
    Settings,
    absent_settings,
    data_ranks,
    flag_value,
    interpolated,
    lora_targets,
    overridden,
    read_rows,
)
from .results import JobRead

_ACTOR = "actor_rollout_ref.actor."
_MODULES = "actor_rollout_ref.model.target_modules"
_CLUSTER = ("trainer.nnodes", "trainer.n_gpus_per_node")
_DEEPEST = 4  # of files that start from others


def read(files: Files, launch: Launch | None, given: Settings) -> JobRead:
    """Return the job of verl's trainer for GRPO and its kin."""
    table = load_table("verl")
    words = launch.words if launch else ()
    configs = files.of("verl") or _named_config(files, launch)
    stated = {key: own for file in configs for key, own in _composed(files, file).items()}
    absent = absent_settings(table)
    bases = (str(stated.get("defaults")), *(word for word in words if "_trainer" in word))
    if any("ppo_megatron_trainer" in base for base in bases):
        absent[f"{_ACTOR}strategy"] = "megatron"
    settings = interpolated(overridden(absent | stated, words))
    settings = {key: value for key, value in settings.items() if value != "???"}
    # A script often leaves the cluster's size to its environment.
    cluster = [settings.pop(key, None) for key in _CLUSTER]
    path = launch.path if launch else configs[-1].path
    job = read_rows("verl", table, settings, path, given)
    facts = {key[1:]: job.options.pop(key) for key in list(job.options) if key.startswith("_")}
    # What verl starts is for verl to say, and not the rules of the framework that stands for it.
    job.options |= {"objective": "grpo", "patched": True}
    _set_trainer(job, settings, facts)
    _set_gpus(job, facts, *cluster)
    _set_rollout(job, facts)
    _set_batches(job, facts, given)
    _name_other_models(job, settings)
    return job


def _named_config(files: Files, launch: Launch | None) -> list[TrainerFile]:
    """Return the config that a command names, unless that is verl's own, of its defaults."""
    words = launch.words if launch else ()
    name, folder = (flag_value(words, key) for key in ("--config-name", "--config-path"))
    file = launch and name and _beside(files, os.path.join(folder, name), launch.path)
    return [file] if file else []


def _beside(files: Files, name: str, path: str) -> TrainerFile | None:
    name = name.removesuffix(".yaml") + ".yaml"
    return files.named(name, path) or files.named(f"config/{os.path.basename(name)}", path)


def _composed(files: Files, file: TrainerFile, depth: int = 0) -> dict[str, Any]:
    """Return a file's settings, over those of the files in its `defaults` that are at hand."""
    names = file.settings.get("defaults")
    settings: dict[str, Any] = {}
    for name in names if isinstance(names, list) and depth < _DEEPEST else ():
        if isinstance(name, str) and (base := _beside(files, name, file.path)):
            settings |= _composed(files, base, depth + 1)
    return settings | file.settings


def _set_trainer(job: JobRead, settings: Settings, facts: Settings) -> None:
    options = job.options
    strategy = settings.get(f"{_ACTOR}strategy")
    options["method"] = "lora" if "lora_rank" in options else "full"
    if "lora_rank" in options and (targets := lora_targets(job, _MODULES, settings.get(_MODULES))):
        options["lora_targets"] = targets
    offloaded = ["activations"] * facts.get("offloads_activations", False)
    # FSDP always keeps the reference model on the host between its passes.
    reference = "offloaded"
    if strategy == "megatron":
        options |= {key[9:]: own for key, own in facts.items() if key.startswith("megatron_")}
        options |= {"framework": "megatron", "loss": options.get("loss", "fused"), "dropout": False}
        offloaded[:0] = ["optimizer"] * facts.get("updates_on_cpu", False)
        reference = "offloaded" if facts.get("offloads_reference") else "copy"
    else:
        options |= {key[5:]: own for key, own in facts.items() if key.startswith("fsdp_")}
        options |= {"framework": "verl", "loss": options.get("loss", "plain")}
        if options.get("cp", 1) > 1:
            options["cp_exchange"] = "all_to_all"
        if facts.get("offloads_state") and strategy == "fsdp2":
            offloaded[:0] = ["optimizer", "gradients", "weights"]
        elif facts.get("offloads_state"):
            job.notes.append("verl ignores offload_policy unless the actor's strategy is fsdp2.")
    options["offload"] = "+".join(offloaded) or "none"
    if "lora_rank" in options:
        reference = "base"
    options["reference"] = reference if facts.get("has_reference") else "none"


def _set_gpus(job: JobRead, facts: Settings, nodes: object, node_gpus: object) -> None:
    options = job.options
    if "rollout_nodes" in facts:
        gpus = facts["rollout_nodes"] * facts.get("rollout_node_gpus", 8)
        options |= {"rollout": "server", "rollout_gpus": gpus, "rollout_async": True}
    if type(nodes) is int and type(node_gpus) is int and min(nodes, node_gpus) > 0:
        options["gpus"] = nodes * node_gpus + options.get("rollout_gpus", 0)
        options |= {"gpus_per_node": node_gpus} if nodes > 1 else {}


def _set_rollout(job: JobRead, facts: Settings) -> None:
    options = job.options
    options["seq_len"] = facts["prompt_tokens"] + options["completion_tokens"]
    if options.setdefault("rollout", "colocate") == "colocate":
        options["rollout_sleep"] = facts.get("sleeps", False)
        parts = [part for part in ("optimizer", "weights") if facts.get(f"parks_{part}")]
        if parts and "weights" not in options["offload"]:
            options["rollout_offload"] = "+".join(parts)
    if options["rollout"] != "generate":
        options |= {f"rollout_{k[7:]}": own for k, own in facts.items() if k.startswith("engine_")}


def _set_batches(job: JobRead, facts: Settings, given: Settings) -> None:
    """verl's larger batches count prompts, and its micro-batches completions or their tokens."""
    options = job.options
    samples = options["num_generations"]
    options["rollout_batch"] = facts["prompts"] * samples
    options["global_batch"] = min(facts["step_prompts"], facts["prompts"]) * samples
    dp = data_ranks(job, given) or 1
    if options.get("shard_group", 0) >= dp * options.get("cp", 1):
        del options["shard_group"]
    if facts.get("is_dynamic"):
        tokens = facts["micro_batch_tokens"] * options.get("cp", 1)
        sequences = tokens // given.get("seq_len", options["seq_len"])
        options["micro_batch"] = max(min(sequences, options["global_batch"] // dp), 1)
        job.has_uneven_batches = True
        job.notes.append(
            f"A micro-batch has up to {tokens:,} tokens, and is sized as "
            f"{options['micro_batch']} of the longest sequences."
        )
    elif "world_micro_batch" in facts:
        options["micro_batch"] = max(facts["world_micro_batch"] // dp, 1)
    elif "micro_batch" not in options and "micro_batch" not in given:
        job.notes.append(f"{_ACTOR}ppo_micro_batch_size_per_gpu is not set, and verl needs it.")


def _name_other_models(job: JobRead, settings: Settings) -> None:
    has_critic = settings.get("critic.enable")
    if settings.get("algorithm.adv_estimator") == "gae" if has_critic is None else has_critic:
        job.leave("critic")
        job.notes.append(
            "This is PPO, whose critic is a second trained model. roofcast does not model it, so "
            "the real job needs more memory and time than this. For GRPO, set "
            "algorithm.adv_estimator to grpo."
        )
    if any(key.endswith("reward_model.enable") for key in job.unmodelled):
        job.notes.append("The reward model's memory and time are not counted.")
    if any(key.endswith("multi_turn.enable") for key in job.unmodelled):
        job.notes.append("The time that tools and further turns take is not counted.")
