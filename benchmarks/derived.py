"""How often a model that is derived from Transformers is right. It needs the torch extra.

python benchmarks/derived.py [known | new]

`known` derives each distinct config of ../shared/models, and the default one of each family, as if
its family were not in data/families.toml, and compares that with what the family's reader gives.
`new` derives each causal language model that Transformers has and roofcast lacks. It compares the
parameters with Transformers' count, and the state with the cache of a real forward pass.
"""

import json
import os
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

os.environ["HF_HUB_OFFLINE"] = "1"

import numpy as np
import torch
import transformers
from torch.utils._pytree import tree_leaves
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from roofcast import InputError
from roofcast.models.base.dtypes import Precision
from roofcast.models.checkpoints.config import families, has_family
from roofcast.models.checkpoints.derived.building import build
from roofcast.models.checkpoints.derived.reader import from_trace
from roofcast.models.checkpoints.derived.tracing import trace_config
from roofcast.models.checkpoints.hf_reader import read_config
from roofcast.models.llm.architecture import Architecture
from roofcast.models.llm.blocks import SINGLE_GPU
from roofcast.models.llm.sizes import SequenceState, fullest_stage

MODELS = Path(__file__).resolve().parents[2] / "shared" / "models"
LAYERS = 6  # of a small copy, which then has each kind of layer that most models have
Document = dict[str, Any]

# What some default configs need before Transformers can run them, or before they have the kinds
# of layer that the family's checkpoints have.
COMPLETED: dict[str, Document] = {
    "bamba": {"attn_layer_indices": [1]},
    "bert": {"architectures": ["BertModel"]},
    "deepseek_v2": {"num_experts_per_tok": 6},
    "dots1": {"n_routed_experts": 16, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gemma4": {"hidden_size_per_layer_input": 0},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 16},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 16, "moe_topk": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "ministral": {"head_dim": 128},
    "modernbert": {"architectures": ["ModernBertModel"]},
    "nemotron": {"num_key_value_heads": 8},
    "roberta": {"architectures": ["RobertaModel"]},
    "step3p5": {"architectures": ["Step3p7TextModel"], "sliding_window": 512},
    "step3p7": {"sliding_window": 512},
    "t5": {"architectures": ["T5Model"]},
    "vit": {"architectures": ["ViTModel"]},
    "xlm-roberta": {"architectures": ["XLMRobertaModel"]},
}


def default_config(model_type: str) -> Document:
    config = transformers.CONFIG_MAPPING[model_type]()
    document: Document = json.loads(config.to_json_string(use_diff=False))
    (document.get("text_config") or document).update(COMPLETED.get(model_type, {}))
    return document


def with_layers(document: Document, layers: int) -> Document:
    """The config with only its first layers, and with few in its towers."""
    names = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth")
    before = next((document[name] for name in names if document.get(name)), 0)
    result: Document = {}
    for key, value in document.items():
        if key == "per_layer_config" and value:
            value = {index: own for index, own in value.items() if int(index) < layers}
        elif key.endswith("_config") and isinstance(value, dict):
            value = with_layers(value, layers if key == "text_config" else 1)
        elif key in names and value:
            value = min(value, layers)
        elif isinstance(value, list) and len(value) == before > layers:
            value = value[:layers]
        result[key] = value
    return result


def narrowed(document: Document) -> Document:
    """The config with sizes that a CPU runs at once, and with a window that a prompt outgrows."""
    most = {"vocab_size": 256, "sliding_window": 5, "chunk_size": 8, "mamba_chunk_size": 8}
    result: Document = {}
    for key, value in document.items():
        if isinstance(value, dict):
            value = narrowed(value)
        elif type(value) is int and key.endswith("pad_token_id"):
            value = 0
        elif type(value) is int:
            value = min(value, 1024 if "intermediate_size" in key else most.get(key, value))
        result[key] = value
    return result


def derived(document: Document) -> Architecture:
    return from_trace(trace_config(document), document, "model", "model")


def state_of(model: Architecture) -> SequenceState:
    return fullest_stage(model, SINGLE_GPU, Precision()).state


def differences(model: Architecture, known: Architecture) -> list[str]:
    """A tower that the family's reader says it has not counted is no difference."""
    uncounted = sum(b.parameters for b in model.outer if b.vector_role == "towers")
    facts = {
        "parameters": lambda m: m.parameters - (uncounted if known.caveats and m is model else 0),
        "state": state_of,
        "idle experts": lambda m: m.parameters - m.active_parameters,
        "matrices": lambda m: Counter(
            matrix for layer in m.stack for block in layer for matrix in block.matrices(SINGLE_GPU)
        ),
        "blocks": lambda m: list(map(Counter, m.stack)),
        "quantisation": lambda m: (m.precision.formats, m.precision.layer_formats),
    }
    return [name for name, fact in facts.items() if fact(model) != fact(known)]


def cached_values(document: Document, lengths: tuple[int, ...]) -> list[int]:
    """The numbers that real forward passes leave in the cache, whatever holds them.

    Transformers keeps a token more than a convolution needs, and one less than a full window.
    """
    model = build(document)
    zeros = torch.from_numpy(np.zeros(max(p.numel() for p in model.parameters()), np.float32))
    for module in model.modules():  # All weights share one block of zeros, which takes no memory.
        for name, each in list(module.named_parameters(recurse=False)):
            setattr(module, name, torch.nn.Parameter(zeros[: each.numel()].view(each.shape)))
        for name, each in list(module.named_buffers(recurse=False)):
            setattr(module, name, torch.zeros_like(each, device="cpu"))
    model.set_experts_implementation("eager")
    counts = []
    for tokens in lengths:
        with torch.no_grad():
            output = model(input_ids=torch.ones(1, tokens, dtype=torch.long), use_cache=True)
        cache = next(each for each in output.values() if isinstance(each, transformers.Cache))
        counts.append(sum(_values(holder, tokens) for holder in (cache, *cache.layers)))
    return counts


def _values(holder: Any, tokens: int) -> int:
    values = 0
    for name, held in vars(holder).items():
        for tensor in filter(torch.is_tensor, tree_leaves(held)):
            if name == "conv_states":
                values += tensor[..., 1:].numel()
            elif name in ("keys", "values") and tensor.numel() and tensor.shape[-2] < tokens:
                values += tensor.numel() + tensor[..., 0, :].numel()
            elif tensor.is_floating_point() and name != "compression_tails":
                values += tensor.numel()
    return values


def verdict_on_new(document: Document) -> str:
    """The derivation is of the whole model, and the real passes are of a small copy."""
    model = derived(document)
    if model.parameters != build(document).num_parameters():
        return "WRONG parameters"
    small = narrowed(with_layers(document, LAYERS))
    lengths = (4, 8)
    try:
        cached = cached_values(small, lengths)
        state = state_of(derived(small))
    except Exception as error:
        return f"state unchecked ({error!r:.100})"
    return "right" if [state.size_bytes(n) / 2 for n in lengths] == cached else "WRONG state"


def verdict_on_known(document: Document) -> str:
    found = differences(derived(document), read_config(document, "model", "model"))
    return f"other {', '.join(found)}" if found else "same"


def known_configs() -> Iterator[tuple[str, Document]]:
    for family in families():
        if family in transformers.CONFIG_MAPPING:
            yield family, default_config(family)
    seen = set()
    for path in sorted(MODELS.glob("*/config.json")):
        document = json.loads(path.read_text())
        if (beside := path.with_name("hf_quant_config.json")).exists():
            scheme = json.loads(beside.read_text()).get("quantization")
            document.setdefault("quantization_config", scheme)
        model = read_config(document, "model", "model")
        key = document["model_type"], model.all_blocks, model.precision
        if key not in seen and document["model_type"] in transformers.CONFIG_MAPPING:
            seen.add(key)
            yield path.parent.name, document


def new_configs() -> Iterator[tuple[str, Document]]:
    for model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            document = default_config(model_type)
        except Exception:  # Its class has no usable defaults.
            continue
        if not has_family(document):
            yield model_type, document


def main(parts: list[str]) -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    runs = {"known": (known_configs, verdict_on_known), "new": (new_configs, verdict_on_new)}
    for part in parts or runs:
        configs, verdict_on = runs[part]
        names = defaultdict(list)
        for name, document in configs():
            try:
                verdict = verdict_on(document)
            except InputError as error:
                verdict = f"refused ({error})"
            names[verdict.partition(" (")[0]].append(name)
            if verdict not in ("same", "right"):
                print(f"{name}: {verdict}", flush=True)
        print(f"\n{part}:", ", ".join(f"{len(each)} {key}" for key, each in names.items()), "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
