"""What follows from how a tool loads a model: its attention kernel and its adapted layers."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from .....models.llm.architecture import Architecture
from .....models.training.spellings import module_names, peft_targets, projections_of
from ..results import JobRead

_Facts = Mapping[str, Any]


def read_model_code(job: JobRead, facts: _Facts, is_scripted: bool) -> None:
    """Add the options that depend on the kernel or on the model.

    A job `is_scripted` if the user's own Python loads its model and makes its batches.
    """
    options, kernel = job.options, facts.get("attention_kernel")
    job.by_model.append(partial(_attention, facts))
    if options["method"] != "full":
        job.by_model.append(partial(_targets, facts))
    # Only PyTorch's own kernel takes a dense mask. The tools pad a batch unless they pack it.
    is_packed = "objective" not in options and (facts.get("packing") or facts.get("padding_free"))
    if options.get("attention") == "eager":
        return
    if kernel not in (None, "sdpa"):
        options["padded"] = False
    elif (kernel or not is_scripted) and not is_packed:
        options["padded"] = True


def _attention(facts: _Facts, model: Architecture) -> dict[str, Any]:
    if model.model_type in facts.get("own_kernel_for", ()):
        return {"attention": "fused", "padded": False}
    is_eager = model.defaults_to_eager and "attention_kernel" not in facts
    return {"attention": "eager"} if is_eager else {}


def _targets(facts: _Facts, model: Architecture) -> dict[str, Any]:
    modules = "all-linear" if facts.get("adapts_all") else facts.get("modules")
    if modules in ("all", ["all"], ["all-linear"]):
        modules = "all-linear"
    if modules not in (None, "all-linear"):
        return {}
    # The experts' parameters may be named beside the linear layers.
    experts = [name for name in map(str, facts.get("parameters", ())) if projections_of(name)]
    linear = peft_targets(model.model_type, modules) if modules or not experts else []
    named = [linear] if isinstance(linear, str) else linear
    return {"lora_targets": module_names("lora_targets", [*named, *experts])}
