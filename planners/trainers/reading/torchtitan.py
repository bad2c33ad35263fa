"""Reads the TOML of TorchTitan up to 0.2. The keys are in `data/tools/torchtitan_toml.toml`."""

import math
import re
from itertools import pairwise
from typing import Any

from ....models.base.errors import InputError
from ....models.checkpoints.catalogue import is_shipped, load_model
from ....models.training.defaults import model_ranks
from ...engines.syntax import read_flags
from ...engines.table import load_table
from .commands import Launch
from .files import Files, TrainerFile, literal
from .layered import Settings, absent_settings, data_ranks, read_rows, set_mesh
from .results import JobRead

_PIPELINE = "parallelism.pipeline_parallel_"
_EVERY = "activation_checkpoint.selective_ac_option"


def read(files: Files, launch: Launch | None, given: Settings) -> JobRead:
    """Return the job of a TOML file, with the `--section.key` arguments of any command."""
    table = load_table("torchtitan_toml")
    arguments = _arguments(launch)
    file = _config(files, launch, arguments)
    stated = {_present_name(key): literal(own) for key, own in (file.settings | arguments).items()}
    settings = absent_settings(table) | stated
    job = read_rows("torchtitan", table, settings, file.path, given)
    options = job.options
    options |= {"framework": "torchtitan", "method": "full", "model": _model(settings)}
    _set_kernels(job, settings)
    _set_recompute(job, settings)
    rank_batch = options.pop("rank_batch")
    if options["pp"] > 1:
        _set_pipeline(job, settings, rank_batch)
    else:
        options["micro_batch"] = rank_batch
    if "global_batch" not in options:
        options["micro_batches"] = max(rank_batch // options["micro_batch"], 1)
    options["tp_overlap"] &= options["tp"] > 1

    set_mesh(job, launch.gpus if launch else None, given)
    is_sharded = options["cp"] > 1 or (options["zero"] and data_ranks(job, given) != 1)
    is_mixed = options["dtype"] == "bf16" and "weight_dtype" not in options
    if is_mixed and options["cp"] == 1 and model_ranks(options) > 1:
        job.fewest_ranks = 2
    if is_mixed and not is_sharded and model_ranks(options) > 1:
        options["dtype"] = "fp32"
        job.notes.append(
            "With no GPUs left to shard over, TorchTitan turns mixed precision off under tensor "
            "or pipeline parallelism, and computes in fp32."
        )
    # The later release whose rules roofcast knows has neither of these.
    has_experts = is_shipped(options["model"]) and load_model(options["model"]).experts
    splits_experts = has_experts and options["ep"] < options["tp"]
    if splits_experts or (options["dtype"] == "fp8" and options.get("fp8_recipe") != "mxfp8"):
        options["patched"] = True
    return job


def _arguments(launch: Launch | None) -> dict[str, Any]:
    """A switch is turned off as `--section.no-key`."""
    flags = read_flags(launch.words) if launch else {}
    named = {name[2:].replace("-", "_"): value for name, value in flags.items() if "." in name}
    return {name.replace(".no_", "."): ".no_" not in name and own for name, own in named.items()}


def _config(files: Files, launch: Launch | None, arguments: Settings) -> TrainerFile:
    if own := files.of("torchtitan"):
        return own[-1]
    name = launch and (arguments.get("job.config_file") or launch.environment.get("CONFIG_FILE"))
    if launch and (file := files.named(str(name), launch.path)):
        return file
    raise InputError(
        "The TOML file that TorchTitan's command names is not here, and its recipes in Python are "
        "never run. Give the TOML file as another --config."
    )


def _present_name(key: str) -> str:
    """Return the name that a key has in release 0.2."""
    for old, new in load_table("torchtitan_toml").facts["renamed"].items():
        key = re.sub(f"^{old}", new, key)
    return key


def _model(settings: Settings) -> str:
    package, flavor = str(settings["model.name"]), str(settings["model.flavor"])
    flavor = re.sub(r"_(flex|varlen|irope)\w*$", "", flavor)  # These only choose the attention.
    flavors = load_table("torchtitan").facts["models"].get(package, {}).get("flavors", {})
    flavors = flavors | load_table("torchtitan_toml").facts["models"].get(package, {})
    return str(flavors.get(flavor, f"{package}-{flavor}"))


def _listed(value: object) -> list[str]:
    return list(map(str, value)) if isinstance(value, list) else str(value).split(",")


def _set_kernels(job: JobRead, settings: Settings) -> None:
    options = job.options
    compiled = _listed(settings["compile.components"]) if settings["compile.enable"] else []
    options["compile"] = "model" in compiled
    if compiled == ["loss"]:
        options["loss"] = "fused"
    converters = _listed(settings["model.converters"])
    if settings.get("quantize.linear.float8.enable_float8_linear"):
        converters.append("float8")
    kinds = {name.rpartition(".")[2] for name in converters if name}
    if kinds - {"float8", "mx"}:
        job.leave("model.converters")
    if kinds & {"float8", "mx"}:
        is_rowwise = "rowwise" in str(settings.get("quantize.linear.float8.recipe_name"))
        recipe = "mxfp8" if "mx" in kinds else "rowwise" if is_rowwise else "tensorwise"
        options |= {"dtype": "fp8", "fp8_recipe": recipe}
    else:  # Without a converter, its settings do nothing.
        job.unmodelled = [key for key in job.unmodelled if not key.startswith("quantize.")]


def _set_recompute(job: JobRead, settings: Settings) -> None:
    """Selective checkpointing is by operator, or else of every so many whole layers."""
    mode, every = settings["activation_checkpoint.mode"], str(settings[_EVERY])
    if mode == "memory_budget":
        job.leave("activation_checkpoint.memory_budget")
    if mode != "selective" or every == "op":
        return
    job.options["recompute"] = {"1": "full", "2": "selective"}.get(every, "none")
    if every != "1":
        job.leave(_EVERY)
        job.notes.append(
            "Recomputing only some of the layers is not modelled, so the job is sized with "
            f"--recompute {job.options['recompute']}."
        )


def _set_pipeline(job: JobRead, settings: Settings, rank_batch: int) -> None:
    """A rank's batch is cut into micro-batches, and the model into stages."""
    options = job.options
    pp = options["pp"]
    if count := _whole(settings, "microbatches"):
        options["micro_batch"] = max(rank_batch // count, 1)
    if settings["parallelism.fsdp_reshard_after_forward"] == "default":
        options["zero"] = 2
    schedule = str(settings[f"{_PIPELINE}schedule"]).lower()
    if schedule == "gpipe":
        options["schedule"] = "gpipe"
    elif schedule not in ("1f1b", "interleaved1f1b"):
        job.leave(f"{_PIPELINE}schedule")
    chunks = pp if schedule in ("1f1b", "gpipe") else 2 * pp
    if is_shipped(options["model"]):
        options["stage_layers"] = _stage_layers(
            load_model(options["model"]).layers, chunks, settings
        )
        chunks = len(options["stage_layers"])
    options["virtual_stages"] = max(chunks // pp, 1)


def _whole(settings: Settings, key: str) -> int:
    value = settings.get(_PIPELINE + key) or 0
    if type(value) is not int or value < 0:
        raise InputError(f"{_PIPELINE}{key} is not a whole number. Write one there.")
    return value


def _stage_layers(layers: int, chunks: int, settings: Settings) -> list[int]:
    """Unless the file cuts the model, the embedding and the output count as layers in even cuts."""
    if points := re.findall(r"layers\.(\d+)", str(settings.get(f"{_PIPELINE}split_points"))):
        return [end - start for start, end in pairwise([0, *map(int, points), layers])]
    if isinstance(parts := settings.get("parallelism.module_fqns_per_model_part"), list) and parts:
        return [str(part).count("layers.") for part in parts]
    first, last = (_whole(settings, f"{end}_stage_less_layers") for end in ("first", "last"))
    if each := _whole(settings, "layers_per_stage"):
        chunks = math.ceil((layers + first + last) / each)
    each, spare = divmod(layers + first + last, chunks)
    counts = [each + (chunk < spare) for chunk in range(chunks)]
    counts[0] -= first
    counts[-1] -= last
    return counts
