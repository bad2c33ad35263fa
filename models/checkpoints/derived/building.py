"""Builds a config's model on the meta device, with Transformers' own classes and no others."""

import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from .keys import keys_outside, words_in
from .steps import UnexplainedError

# These keys name code, kernels or files to load, or ask for other outputs. None changes a shape.
_DROPPED = re.compile(
    r"_.*|.*_implementation|auto_map|custom_pipelines|(quantization|compression|fusion)_config"
    r"|(torch_)?dtype|use_cache|return_dict|output_(attentions|hidden_states|router_logits)"
)
_GENERATING = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")


def build(document: Mapping[str, Any]) -> Any:
    """The model that the config names, with no memory behind its parameters."""
    model_type = document["model_type"]
    if model_type not in transformers.CONFIG_MAPPING:
        raise UnexplainedError(f"Transformers {transformers.__version__} does not know it either")
    config_class = transformers.CONFIG_MAPPING[model_type]
    config = config_class(**_without_code(config_class._decode_special_floats(document)))
    model_class = _model_class(config)
    with torch.device("meta"):
        model = model_class._from_config(config, attn_implementation="eager", dtype=torch.float32)
    return model.eval()


def _without_code(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_code, value))
    if isinstance(value, Mapping):
        return {k: _without_code(v) for k, v in value.items() if not _DROPPED.fullmatch(str(k))}
    return value


def _model_class(config: Any) -> Any:
    """The class in `architectures`, or else the one that generates text from this config."""
    if config.is_encoder_decoder:
        raise UnexplainedError("it has both an encoder and a decoder")
    name = str((config.architectures or _GENERATING)[0])
    named = getattr(transformers, name, None)
    if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
        return named
    for classes in (
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    ):
        if type(config) in classes and name.endswith(_GENERATING):
            return classes[type(config)]
    raise UnexplainedError(f"Transformers {transformers.__version__} has no class for it")


def ignored_keys(document: Mapping[str, Any], model: Any) -> list[str]:
    """The config's keys that the source of the model's classes never mentions.

    A publisher's own code may read them, and so build another model than Transformers does.
    """
    classes = {type(module) for module in model.modules()}
    classes |= {type(getattr(module, "config", model.config)) for module in model.modules()}
    files = {
        Path(inspect.getfile(each))
        for each in (*classes, transformers.PreTrainedConfig, transformers.GenerationConfig)
        if each.__module__.startswith("transformers.")
    }
    return keys_outside(document, words_in(files))
