"""Works out roofcast's options from the facts that a job's settings give together."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from .....models.base.errors import InputError
from .....models.base.settings import Several
from .....models.training.job import OFFLOAD_PARTS, OPTIMIZER_MOMENTS
from .....models.training.spellings import (
    LORA_TARGETS,
    end_names,
    joined_targets,
    optimizer_name,
    projections_of,
)
from ....engines.syntax import flattened
from ....engines.table import load_table
from ..commands import Launch
from ..files import BESIDE, Files, TrainerFile
from ..results import JobRead
from .facts import read_facts
from .model_code import read_model_code
from .sources import Sources, completed, gather

_Facts = dict[str, Any]
# These are options, or what `JobRead` takes in their place, just as the rows set them.
_PLAIN = (
    *("model", "seq_len", "micro_batch", "micro_batches", "global_batch", "gpus", "tp", "cp"),
    *("zero", "recompute", "attention", "fused_ops", "compile", "use_cpu", "grad_dtype"),
    *("epochs", "packing", "pad_to_seq_len", "max_steps", "loads_whole"),
)
_ENGINE = ("rollout_tp", "rollout_memory_fraction", "rollout_cuda_graphs")
_ENDS = ("embed", "head")
_ON_THE_CPU = ("adam", "adamw", "lion", "sgd", "sgd_momentum")  # the optimizers that can run there
_USUAL_PROMPT_TOKENS = 512  # TRL's limit, while it had one


def read(files: Files, launch: Launch | None, given: Mapping[str, Any]) -> JobRead:
    """Return the job that a trainer's, accelerate's and DeepSpeed's files describe."""
    sources = gather(files, launch)
    job = read_facts(sources)
    # What accelerate is told counts for more than the GPUs that it can see.
    is_direct = launch and launch.launcher in ("torchrun", "deepspeed")
    if launch and launch.gpus and (is_direct or "gpus" not in job.options):
        job.options["gpus"] = launch.gpus
    if launch and (launch.nodes or 1) > 1:
        job.options["nodes"] = launch.nodes
    if (path := job.options.get("dataset")) and path.lower().endswith((".jsonl", ".json", ".csv")):
        job.options["dataset_file"] = files.find(path, job.origins["dataset"].path)
    # TrainingArguments have no keys for adapters, and TRL's scripts are configured in YAML.
    is_json = all(file.text.lstrip().startswith("{") for file in sources.trainers)
    is_partial = job.tool not in ("axolotl", "llama-factory") and is_json
    has_model_keys = job.options.get("has_adapters") or any(
        "dtype" in file.settings for file in sources.trainers
    )
    if is_partial and "method" not in given and not has_model_keys:
        left = "adapters" if sources.trainers else "adapters, the loss or recomputation"
        job.notes.append(
            f"No file says anything of {left}, so this is full training. Give what your script "
            "sets as options, such as --method lora."
        )
    facts = job.options
    job = _settled(job, sources, given)
    read_model_code(job, facts, is_partial)
    return job


def read_objects(
    arguments: Mapping[str, Any],
    objective: str = "sft",
    peft: Mapping[str, Any] | None = None,
    quantization: Mapping[str, Any] | None = None,
    dtype: str | None = None,
    attn_implementation: str | None = None,
) -> JobRead:
    """Return the job that a script's objects describe, each given as its `to_dict()`.

    They are the `TrainingArguments` or one of TRL's configs, a `LoraConfig`, and a
    `BitsAndBytesConfig`. `dtype` is that of the loaded weights, such as "bfloat16".
    """
    loading = {"dtype": dtype, "attn_implementation": attn_implementation}
    settings = flattened({**arguments, **{key: own for key, own in loading.items() if own}})
    for name, inner in (("peft", peft), ("quantization_config", quantization)):
        settings |= flattened(inner or {}, f"{name}.")
    # An enum's value is what a file would hold.
    settings = {key: _plain(value) for key, value in settings.items()}
    is_trl = objective != "sft" or "packing" in settings
    file = TrainerFile("trl" if is_trl else "transformers", "the arguments", "", settings)
    sources = completed(Sources(file.tool, [], [], [file], [], []), Files([]))
    job = read_facts(sources)
    job.options |= {"objective": objective, "has_adapters": bool(peft)}
    if quantization is None:
        job.options.pop("bits", None)
    return _settled(job, sources, {})


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple | set):
        return [_plain(each) for each in value]
    return getattr(value, "value", value)


def _those(facts: _Facts, *keys: str) -> _Facts:
    return {key: facts[key] for key in keys if key in facts}


def _settled(job: JobRead, sources: Sources, given: Mapping[str, Any]) -> JobRead:
    """Replace the job's facts with its options."""
    facts = job.options
    job.options = options = _those(facts, *_PLAIN)
    options["framework"] = "deepspeed" if job.tool == "deepspeed" else "transformers"
    if facts.get("dataset_file"):
        options["dataset"] = os.path.relpath(facts["dataset_file"])
    if facts.get("rank_batch"):
        options["micro_batches"] = max(facts["rank_batch"] // options["micro_batch"], 1)
    if facts.get("checkpoints_layers"):
        options["recompute"] = "full"
    if "unknown_objective" in facts and "objective" not in given:
        path, key = job.origins["unknown_objective"]
        raise InputError(
            f"{path}: {key} asks for {facts['unknown_objective']}, which is not modelled. Give the "
            "nearest --objective: sft, dpo or grpo."
        )
    objective = facts.get("objective") or _objective(job, facts, sources.names)
    options |= _adapters(job, facts, objective)
    options |= _sharding(job, facts)
    options |= _optimizer(job, facts)
    options |= _precision(job, facts, options["method"])
    options |= _loss(facts, objective)
    job.adapted = _loss(facts, given.get("objective", objective))
    if job.tool in BESIDE and given.get("objective", "sft") != "sft" and "framework" not in given:
        job.adapted |= {"framework": "transformers", "loss": "tiled"}  # Only TRL has these losses.
        job.notes += [load_table("trl").facts["newest_note"]] * ("loss" not in given)
    if (method := given.get("method", options["method"])) != options["method"]:
        own = {"bits": 4 if method == "qlora" else None, "double_quant": True}
        job.adapted |= {"autocast": True} if "autocast" in options else {}
        job.adapted |= _precision(job, facts | own, method)
    # Evaluation is not counted, and with a larger batch it may need more than training does.
    if facts.get("evaluates") and facts.get("eval_batch", 0) > options.get("micro_batch", 1):
        job.leave(job.origins["eval_batch"].key)
    if objective != "sft":
        options |= {"objective": objective, **_reference(job, facts, objective)}
        options.pop("packing", None)
        if facts.get("disables_dropout", objective == "dpo"):
            options.pop("lora_dropout", None)
    if objective == "grpo":
        options |= _generation(job, facts)
    elif objective == "dpo" and "seq_len" not in job.origins and "completion_tokens" in job.origins:
        both = facts.get("prompt_tokens", _USUAL_PROMPT_TOKENS) + facts["completion_tokens"]
        options["seq_len"] = min(options.get("seq_len", both), both)
    job.origins = {key: origin for key, origin in job.origins.items() if key in options}
    return job


def _objective(job: JobRead, facts: _Facts, names: Sequence[str]) -> str:
    """In TRL the script decides, so its name tells, or else the keys that only its config has."""
    if job.tool != "trl":
        return "sft"
    if "is_grpo" in facts:
        return "grpo"
    meanings = load_table("trl").facts["objectives"]
    words = (word for name in names for word in re.findall("[a-z]+", name.lower())[::-1])
    named = (word for word in words if word in meanings)
    word = next((own for own in named if own != "sft" or "has_pairs" not in facts), None)
    if word:
        facts |= meanings[word]
        if word != facts["objective"]:
            job.notes.append(f"{word.upper()} is answered as {facts['objective'].upper()}.")
        return str(facts["objective"])
    return "dpo" if "has_pairs" in facts else "sft"


def _adapters(job: JobRead, facts: _Facts, objective: str) -> _Facts:
    if not facts.get("has_adapters"):
        return {"method": "full"}
    method = "dora" if facts.get("has_dora") else "qlora" if facts.get("bits") == 4 else "lora"
    modules = ["all-linear"] if facts.get("adapts_all") else _names(facts.get("modules", "q,v"))
    named = [*modules, *_names(facts.get("parameters", []))]
    targets = {name for module in named for name in _projections(module)}
    if not all(map(_projections, modules)):
        job.leave(job.origins["modules"].key)
    options = {
        "method": method,
        "lora_rank": facts.get("lora_rank", 8),
        "lora_targets": joined_targets(targets or LORA_TARGETS),
    }
    saved = {end_names("trained_modules", name) for name in _names(facts.get("saved_modules", []))}
    if saved.difference(_ENDS):
        job.leave(job.origins["saved_modules"].key)
    if ends := [end for end in _ENDS if end in saved]:
        options["trained_modules"] = "+".join(ends)
    # Axolotl turns its kernels on by itself, where they work and the file does not choose.
    tries = facts.get("tries_adapter_kernels") and not facts.get("chooses_adapter_kernels")
    if facts.get("fuses_adapters") or (tries and objective == "sft" and facts.get("bits") != 8):
        options["fused_adapters"] = True
    if facts.get("lora_dropout"):
        options["lora_dropout"] = facts["lora_dropout"]
    return options


def _names(listed: str | Sequence[object]) -> list[str]:
    return listed.replace(",", " ").split() if isinstance(listed, str) else list(map(str, listed))


def _projections(module: str) -> list[str]:
    """PEFT also takes a regular expression. That is never run, and its words tell the modules."""
    if re.fullmatch(r"[\w.-]+", module):
        return projections_of(module)
    return [name for word in re.findall(r"\w+", module) for name in projections_of(word)]


def _sharding(job: JobRead, facts: _Facts) -> _Facts:
    options: _Facts = {"zero": 0} if job.tool != "deepspeed" else {}
    sharder = facts.get("sharder")
    if sharder == "deepspeed":
        options["zero"] = facts.get("zero", 2)
        if options["zero"] == 3 and facts.get("declines_zero_init"):
            job.notes.append(
                "From release 1.0, accelerate shards the weights as they load, even with "
                "zero3_init_flag off. For an earlier release, add --loads-whole."
            )
        # DeepSpeed passes over what its stage cannot offload.
        for part, stage in (("weights", 3), ("optimizer", 1)):
            if options["zero"] < stage:
                facts.pop(f"tiers.{part}", None)
        if facts.get("cpu_update_share", 1) < 1 and facts.get("tiers.optimizer"):
            options["gpu_update_share"] = round(1 - facts["cpu_update_share"], 6)
    else:
        is_offloaded = sharder == "fsdp" and facts.get("fsdp_offloads")
        facts |= {f"tiers.{part}": is_offloaded and "host" for part in OFFLOAD_PARTS[:3]}
    if sharder == "fsdp":
        options["zero"] = 3 if facts.get("fsdp_offloads") else facts.get("fsdp_stage", 3)
        if facts.get("fsdp_offloads") and facts.get("fsdp_stage", 3) != 3:
            job.leave(job.origins["fsdp_stage"].key)
        if facts.get("shards_by_node") and facts.get("nodes", 1) > 1 and "gpus" in facts:
            options["shard_group"] = facts["gpus"] // facts["nodes"]
        elif facts.get("shard_replicas", 1) > 1 and "shard_size" in facts:
            options["shard_group"] = facts["shard_size"] * facts.get("cp", 1)
        elif facts.get("shards_by_node") and "gpus" not in facts:
            job.leave(job.origins["shards_by_node"].key)
    if "shard_size" in facts and "gpus" not in facts:
        degrees = _those(facts, "shard_size", "shard_replicas", "tp", "cp")
        options["gpus"] = math.prod(degrees.values())
    if "shard_group" in options or facts.get("tp", 1) * facts.get("cp", 1) > 1:
        options["patched"] = True  # These tools go beyond what roofcast prints for the Trainer.
    tiers = {part: facts.get(f"tiers.{part}") for part in OFFLOAD_PARTS}
    if tiers["optimizer"] and options["zero"] >= 2:
        tiers["gradients"] = tiers["gradients"] or "host"
    parts = [part if tier == "host" else f"{part}:{tier}" for part, tier in tiers.items() if tier]
    return options | {"offload": "+".join(parts) or "none"}


def _optimizer(job: JobRead, facts: _Facts) -> _Facts:
    """The optimizer of a DeepSpeed config comes first, and one that is offloaded is for the CPU."""
    options = _those(facts, "optimizer", "fused_optimizer")
    if name := facts.get("optimizer_name"):
        parsed = optimizer_name("optimizer", name)
        options = parsed if isinstance(parsed, Several) else {"optimizer": parsed}
        if options["optimizer"] not in OPTIMIZER_MOMENTS:
            job.leave(job.origins["optimizer_name"].key)
            options = {"optimizer": "adamw8bit" if "8bit" in name else "adamw"}
    if facts.get("tiers.optimizer"):
        own = options.get("optimizer")
        return {"optimizer": own if own in _ON_THE_CPU else "adamw"}
    if facts.get("has_galore"):
        options |= _those(facts, "optimizer_rank", "optimizer_in_backward")
    if job.options["method"] != "full":
        options.pop("optimizer_rank", None)
    return dict(options)


def _precision(job: JobRead, facts: _Facts, method: str) -> _Facts:
    """Return the types of the passes, the weights and their master copy.

    Mixed precision, as by `bf16: true`, only turns on autocast, and the weights stay as they were
    loaded. But DeepSpeed then casts them and keeps an fp32 copy, and accelerate widens what FSDP
    trains to fp32.
    """
    is_full, bits = method == "full", facts.get("bits")
    sharder = facts.get("sharder")
    stated = facts.get("dtype") if facts.get("dtype") != "tf32" else None
    mixed = stated or facts.get("usual_dtype") or facts.get("launcher_dtype")
    if not mixed and "engine_dtype" in facts and job.tool == "deepspeed":
        mixed = facts["engine_dtype"]
    loaded = facts.get("weight_dtype") or facts.get("loaded", "auto")
    if loaded == "mixed":
        loaded = mixed or facts.get("unmixed", "auto")
    if loaded == "auto":  # The loss scaling of fp16 needs fp32 weights.
        loaded = "fp32" if mixed == "fp16" and is_full else mixed or "bf16"
    master = None
    if sharder == "deepspeed" and "weight_dtype" not in facts:
        loaded = mixed or "fp32"
        master = facts.get("dtypes.master", "fp32") if mixed else None
    elif is_full and (facts.get("widens_trained") or (sharder == "fsdp" and mixed)):
        loaded = "fp32"
    elif is_full and loaded != "fp32" and (sharder == "fsdp" or (loaded == "fp16" and not mixed)):
        master = "none"
    elif not is_full and not (sharder == "fsdp" and mixed):
        is_narrow = bits and mixed == "bf16" and facts.get("narrows_quantised_adapters")
        master = "none" if is_narrow or facts.get("keeps_adapters_narrow") else None

    dtype = mixed or loaded
    options: _Facts = {"dtype": "tf32" if dtype == "fp32" and facts.get("uses_tf32") else dtype}
    if dtype == "bf16" and not stated and facts.get("falls_back_to_fp16"):
        del options["dtype"]  # So does roofcast, on a GPU without bf16.
    if facts.get("uses_fp8"):
        options["dtype"] = "fp8"
    if master:
        options["master_weights"] = master
    if master == "bf16" and "dtypes.moment" in facts:
        options["optimizer_state"] = facts["dtypes.moment"]
    # Unsharded adapters count as fp32, so it takes autocast to give them DeepSpeed's 16-bit GEMMs.
    is_cast = sharder == "deepspeed" and (is_full or job.options.get("zero") != 0)
    if loaded != "fp32" and (not mixed or is_cast):
        options["autocast"] = False
    if bits and is_full:
        job.leave(job.origins["bits"].key)
    if bits and not is_full:
        if bits == 8 or method == "dora":
            options["weight_dtype"] = "int8_weights" if bits == 8 else "nf4"
        if bits == 4 and not facts.get("double_quant"):
            options["double_quant"] = False
        # PEFT's prepare_model_for_kbit_training widens what is not quantised.
        is_prepared = facts.get("prepares_for_kbit") and not (bits == 4 and mixed == "bf16")
        if loaded == "fp32" or (is_prepared and not sharder):
            options["unquantised_dtype"] = "fp32"
    elif loaded != dtype:
        options["weight_dtype"] = loaded
    return options


def _loss(facts: _Facts, objective: str) -> _Facts:
    """A fused cross-entropy mostly serves only SFT, since the other losses ask for logits."""
    is_shared = objective == "sft" or (facts.get("shares_liger_loss") and "loss" in facts)
    loss = facts.get("loss" if is_shared else "preference_loss", "plain")
    return {"loss": facts.get("own_loss") or loss} if facts.get("has_model_code") else {}


def _reference(job: JobRead, facts: _Facts, objective: str) -> _Facts:
    needs_none = facts.get("is_reference_free") or (objective == "grpo" and not facts.get("beta"))
    is_copied = job.options["method"] == "full" or facts.get("copies_reference")
    return {"reference": "none" if needs_none else "copy" if is_copied else "base"}


def _generation(job: JobRead, facts: _Facts) -> _Facts:
    """Return the options of TRL's GRPO, whose batches count completions."""
    completion_tokens = facts["completion_tokens"]
    seq_len = facts.get("prompt_tokens", _USUAL_PROMPT_TOKENS) + completion_tokens
    if "prompt_tokens" not in facts:
        stated = facts.get("engine_tokens") or ("seq_len" in job.origins and facts["seq_len"])
        if stated > completion_tokens:
            seq_len = stated
        else:
            job.notes.append(
                f"No key limits the prompts, which count as {_USUAL_PROMPT_TOKENS} tokens. "
                "--seq-len gives a prompt and its completion together."
            )
    place = facts["rollout"] if facts.get("uses_vllm") else "generate"
    options = _those(facts, "num_generations", "rollout_epochs")
    options |= {"seq_len": seq_len, "completion_tokens": completion_tokens, "rollout": place}
    if place == "colocate":
        options |= _those(facts, *_ENGINE, "rollout_sleep")
    elif place == "server":  # The server's own command has its settings, except in early releases.
        options |= {key: facts[key] for key in (*_ENGINE, "rollout_gpus") if key in job.origins}
        if "gpus" in job.options:  # A launcher counts only the trainer's processes.
            options["rollout_gpus"] = options.get("rollout_tp", 1)
            options["gpus"] = job.options["gpus"] + options["rollout_gpus"]
            job.notes.append(
                "vLLM needs GPUs beside the launcher's processes, and --gpus counts them too."
            )
    steps = facts.get("steps_per_generation", job.options["micro_batches"])
    if steps != job.options["micro_batches"]:
        options["rollout_micro_batches"] = steps
    elif "rollout_batch" in facts and "steps_per_generation" not in facts:
        options["rollout_batch"] = facts["rollout_batch"]
    # A batch that is used up within one optimizer step needs no scores from before it.
    is_stale = job.options["micro_batches"] % (steps * facts.get("rollout_epochs", 1))
    corrects = place != "generate" and facts.get("corrects_sampling")
    return options | {"old_log_probs": bool(is_stale or corrects or "rollout_batch" in options)}
