"""The trainer of each framework, and the options that a trainer's settings give."""

from ...models.base.errors import InputError, check_choice
from ...models.hardware.devices import Device
from ...models.llm.architecture import Architecture
from ...models.training.job import OFFLOAD_PARTS, Training
from ...models.training.rollout import Rollout
from ..engines.table import ParsedSettings
from .huggingface import DeepSpeed, Transformers
from .megatron import Megatron
from .torchtitan import TorchTitan
from .trainer import Trainer

_TRAINERS: dict[str, type[Trainer]] = {
    "megatron": Megatron,
    "deepspeed": DeepSpeed,
    "torchtitan": TorchTitan,
    "transformers": Transformers,
}
# The facts that rows read, and that are an option under another name.
_OPTION_OF_FACT = {
    "model.source": "model",
    "dtypes.gradient": "grad_dtype",
    "dtypes.master": "master_weights",
    "dtypes.moment": "optimizer_state",
}


def trainer_for(
    model: Architecture, job: Training, device: Device | None = None, rollout: Rollout | None = None
) -> Trainer:
    """Return the job as its framework would run it, on this GPU if one is given."""
    return _TRAINERS.get(job.framework, Trainer)(model, job, device, rollout)


def read_settings(framework: str, gpus: int, settings: str, code: str = "") -> ParsedSettings:
    """Invert `Trainer.settings`, into the options of `train`.

    No tool's settings hold the number of GPUs, from which the data-parallel degree follows.
    """
    check_choice("framework", framework, _TRAINERS)
    read, unmodelled = _TRAINERS[framework].read(settings, code)
    options = {_OPTION_OF_FACT.get(name, name): value for name, value in read.items()}
    tp, pp, cp = (options.get(degree, 1) for degree in ("tp", "pp", "cp"))
    dp, spare_gpus = divmod(gpus, tp * pp * cp)
    if spare_gpus:
        raise InputError(
            f"The settings need a multiple of {tp * pp * cp} GPUs, not {gpus}. Change --gpus."
        )
    options |= {"framework": framework, "dp": dp}

    micro_batches = options.pop("micro_batches", 1)
    if "micro_batch" in options:
        options.setdefault("global_batch", micro_batches * dp * options["micro_batch"])
    if "stage_layers" in options:
        options["virtual_stages"] = len(options["stage_layers"]) // pp
    if (replicas := options.pop("shard_replicas", 1)) > 1 and options["zero"]:
        options["shard_group"] = dp * cp // replicas
    if "cpu_update_share" in options:
        options["gpu_update_share"] = round(1 - options.pop("cpu_update_share"), 6)
    tiers = {part: options.pop(f"tiers.{part}", None) for part in OFFLOAD_PARTS}
    offloaded = [f"{part}:{tier}" for part, tier in tiers.items() if tier]
    options["offload"] = "+".join(offloaded) or "none"
    return ParsedSettings(options, unmodelled)
