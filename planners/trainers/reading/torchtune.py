"""Reads a torchtune config, and `tune run`. The keys are in `data/tools/torchtune.toml`."""

import re

from ....models.base.errors import InputError
from ....models.training.defaults import model_ranks
from ...engines.table import load_table
from .commands import Launch
from .files import Files, TrainerFile
from .layered import (
    Settings,
    data_ranks,
    flag_value,
    interpolated,
    lora_targets,
    overridden,
    read_rows,
    set_mesh,
)
from .results import JobRead

_COMPONENT = "._component_"
_SIZE = re.compile(r"_(\d+(?:_\d)?)b(?![a-z])")


def read(files: Files, launch: Launch | None, given: Settings) -> JobRead:
    """Return the job of one of torchtune's recipes."""
    table = load_table("torchtune")
    file = _config(files, launch)
    # An argument that names a section replaces its component.
    words = [
        word.replace("=", f"{_COMPONENT}=", 1)
        if word.partition("=")[0] + _COMPONENT in file.settings
        else word
        for word in (launch.words if launch else ())
    ]
    settings = interpolated(overridden(file.settings, words))
    if not {f"model{_COMPONENT}", f"optimizer{_COMPONENT}"} <= settings.keys():
        raise InputError(
            f"{file.path}: is not a recipe that trains one model, and roofcast models neither PPO "
            "nor evaluation. Give a config with a `model` and an `optimizer`."
        )
    builder = str(settings[f"model{_COMPONENT}"])
    # A component can be imported by several paths, so the rows have only its last name.
    short = {k: str(v).rpartition(".")[2] for k, v in settings.items() if k.endswith(_COMPONENT)}
    job = read_rows("torchtune", table, settings | short, file.path, given)
    job.unmodelled = [key for key in job.unmodelled if f"${{{key}}}" not in file.text]
    options = job.options
    options |= {"framework": "torchtune", "model": _model(builder, settings)}
    _set_method(job, builder, settings)
    parts = [p for p in ("optimizer", "gradients", "weights", "activations") if options.pop(p, 0)]
    options["offload"] = "+".join(parts) or "none"
    options["optimizer"] = options.pop("algorithm", "adamw")
    if options["optimizer"] == "sgd" and settings.get("optimizer.momentum"):
        options["optimizer"] = "sgd_momentum"
    if samples := options.get("num_generations"):  # Its batch counts prompts.
        options["micro_batch"] *= samples
    if options.get("tp", 1) > 1:
        options["sequence_parallel"] = True

    set_mesh(job, launch.gpus if launch else None, given)
    names = f"{launch.program if launch else file.path} {settings.get('output_dir')}"
    if "single" in names or "low_cpu_ram" in settings:
        options.setdefault("gpus", 1)
    if (data_ranks(job, given), model_ranks(options)) == (1, 1) and "weights" not in parts:
        options["zero"] = 0
    # Its Gemma 2 caps the scores in plain PyTorch.
    job.by_model.append(lambda model: {"attention": "eager"} if model.capped_scores else {})
    if f"teacher_model{_COMPONENT}" in settings:
        job.notes.append("The teacher model's memory and time are not counted.")
    return job


def _config(files: Files, launch: Launch | None) -> TrainerFile:
    if own := files.of("torchtune"):
        return own[-1]
    name = flag_value(launch.words, "--config") if launch else ""
    for each in (name, f"{name}.yaml", f"recipes/configs/{name}.yaml"):
        if launch and (file := files.named(each, launch.path)):
            return file
    raise InputError(
        "The config that `tune run` names is not here. Copy it with `tune cp`, and give it as "
        "another --config."
    )


def _model(builder: str, settings: Settings) -> str:
    """Return the Hub id of a builder's model, or else the folder that its checkpoint lies in."""
    *packages, name = builder.split(".")
    name = re.sub(r"^q?lora_", "", name)
    ids = load_table("torchtune").facts["models"]
    if "{}" not in ids.get(name, "{}"):
        return str(ids[name])
    for family in packages:
        if family in ids and (size := _SIZE.match(name.removeprefix(family))):
            return str(ids[family]).format(size[1].replace("_", "."))
    return str(settings.get("checkpointer.checkpoint_dir", name))


def _set_method(job: JobRead, builder: str, settings: Settings) -> None:
    """The builder's name says whether there are adapters. They have the model's own type."""
    options = job.options
    name = builder.rpartition(".")[2]
    if not name.startswith(("lora_", "qlora_")):
        options["method"] = "full"
        options.pop("lora_rank", None)
        options.pop("lora_dropout", None)
        return
    key = "model.lora_attn_modules"
    modules = settings.get(key) or []
    if isinstance(modules, list) and settings.get("model.apply_lora_to_mlp"):
        modules = [*modules, "gate", "up", "down"]
    if targets := lora_targets(job, key, modules):
        options["lora_targets"] = targets
    options["method"] = "dora" if settings.get("model.use_dora") else "lora"
    if settings.get("model.quantize_base", name.startswith("qlora_")):
        options |= {"method": "qlora"} if options["method"] == "lora" else {"weight_dtype": "nf4"}
    if options.get("dtype") != "fp32":
        options["master_weights"] = "none"
