"""What an engine loads for a model: its checkpoint, its drafter, and any stretched context."""

import math
import re
from functools import lru_cache
from typing import Any

from ...models.llm.architecture import Architecture
from ...models.llm.feed_forward import Experts
from ...models.llm.sparse import Indexer
from ...models.serving.engine_config import EngineConfig
from ...models.serving.mechanisms import GenerationConfig
from .table import load_table

# These shell variables stand for files that a plan cannot name.
CHECKPOINT = "$CHECKPOINT"
TOKENIZER = "$TOKENIZER"
# The types that have one usual format of checkpoint: the tool that makes it, and its group size.
USUAL_FORMATS = {"fp8": ("modelopt", 1), "nvfp4": ("modelopt", 16), "mxfp4": ("quark", 32)}
# The model types whose publisher supports a longer context by YaRN, and by how much at most.
_YARN_TYPES = ("qwen2", "qwen3", "qwen3_moe")
_MOST_YARN_FACTOR = 4


def served_checkpoint(config: EngineConfig) -> str:
    """Return the name that the server loads the model by.

    It is a shell variable if the engine cannot make the planned type from the checkpoint.
    """
    model = config.architecture
    wanted = config.precision.quantised
    stored = model.precision.quantised
    if loads_gguf(config.engine.name):
        is_own = config.precision.weight_dtype == model.precision.weight_dtype
        return model.source if is_own and model.is_gguf else CHECKPOINT
    can_make = not stored and wanted in load_table(config.engine.name).facts["quantises_to"].split()
    return model.source if wanted == stored or can_make else CHECKPOINT


def client_model(config: EngineConfig) -> str:
    """Return the name that a benchmark asks for, and that it loads its tokenizer by.

    A server of one GGUF file answers to any name, but the client cannot read that file.
    """
    if not loads_gguf(config.engine.name):
        return served_checkpoint(config)
    return TOKENIZER if config.architecture.is_gguf else config.architecture.source


def loads_gguf(engine: str) -> bool:
    """Whether the engine serves GGUF files, in place of Hugging Face checkpoints."""
    return bool(load_table(engine).facts.get("loads_gguf"))


def drafter(
    model: Architecture, generation: GenerationConfig, engine: str, version: str | None = None
) -> str | None:
    """Return what drafts the speculative tokens: mtp, eagle, eagle3, model or ngram.

    A head that is not named is the checkpoint's own MTP head if the engine loads one, and else an
    EAGLE-3 head. A named checkpoint is told from a whole model by its name, as vLLM does.
    """
    if not generation.draft_tokens:
        return None
    if generation.draft_layers == 0:
        return "ngram"
    if generation.draft_model:
        name = generation.draft_model.lower()
        return "eagle3" if re.search("eagle.?3", name) else "eagle" if "eagle" in name else "model"
    is_own = not generation.draft_vocabulary and has_own_head(model, engine, version)
    return "mtp" if is_own else "eagle3"


def has_own_head(model: Architecture, engine: str, version: str | None = None) -> bool:
    """Whether checkpoints of this type have an MTP head that the engine drafts with."""
    return load_table(engine).applies("mtp_heads", model_facts(model), version or "")


@lru_cache(maxsize=64)
def model_facts(model: Architecture) -> dict[str, Any]:
    """Return a model's type, and what tells it from the first models of that type."""
    indexers = sum(count for block, count in model.blocks if isinstance(block, Indexer))
    return {
        "model_type": model.model_type,
        "takes_images": model.takes_images,
        "has_prediction_layer": bool(model.prediction_layer),
        "has_latent_experts": any(isinstance(b, Experts) and b.latent for b, _ in model.blocks),
        "shares_indexers": 0 < indexers < model.layers,
    }


def longest_context(model: Architecture) -> int | None:
    """Return the most tokens that an engine can serve the model with, by YaRN if it takes that."""
    checkpoint = model.checkpoint
    takes_yarn = model.model_type in _YARN_TYPES and checkpoint.rope_theta
    if model.context and takes_yarn and not (checkpoint.rope_type or checkpoint.has_length_limit):
        return _MOST_YARN_FACTOR * _trained_context(model.context)
    return model.context


def _trained_context(context: int) -> int:
    """Qwen3's configs add room for an answer to the power of two that it was trained at."""
    return 1 << (context.bit_length() - 1)


def yarn_overrides(config: EngineConfig, key: str, has_theta: bool) -> dict[str, Any] | None:
    """Return the changes to config.json that stretch the model's context, if it is too short.

    The rotary scaling goes under `key`, and includes the base frequency if `has_theta`.
    """
    model = config.architecture
    if not model.context or config.context <= model.context:
        return None
    trained = _trained_context(model.context)
    factor = math.ceil(config.context / trained)
    scaling = {
        "factor": float(factor),
        "original_max_position_embeddings": trained,
        **({"rope_theta": model.checkpoint.rope_theta} if has_theta else {}),
        "rope_type": "yarn",
    }
    return {"max_position_embeddings": factor * trained, key: scaling}
