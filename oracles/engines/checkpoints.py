"""Lays out config.json files so that an engine finds a printed Hugging Face id with no network."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from roofcast.models.checkpoints.catalogue import load_model, shipped_models
from roofcast.models.checkpoints.hub import QUANTISATION_FILE

# A folder of published configs, each in a subfolder named ORGANISATION--MODEL. It is optional.
PUBLISHED = Path(os.environ.get("PUBLISHED_CONFIGS") or "../shared/models").resolve()
# The configs to be had for these are their base models', which have a longer context.
_COPIED_FROM_BASE = ("Qwen/Qwen2.5-32B-Instruct", "Qwen/Qwen2.5-72B-Instruct")
_OUTER_KEYS = ("model_type", "vision_config", "quantization_config")


@contextlib.contextmanager
def among_checkpoints() -> Iterator[None]:
    """Work in a temporary folder that has a subfolder named like each id of the catalogue.

    Each published config is also there, as published/ORGANISATION--MODEL.
    """
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for entry in shipped_models().values():
            for hub_id in entry["ids"]:
                _write_checkpoint(hub_id, entry)
        for published in PUBLISHED.glob("*--*"):
            _copy_checkpoint(published, f"published/{published.name}")
        yield


def write_draft_head(model_folder: str) -> str:
    """Write the config of an EAGLE-3 head for the model, and return its folder."""
    model = load_model(model_folder)
    head = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "num_attention_heads": 64,
        "num_key_value_heads": 16,
        "head_dim": 128,
        "intermediate_size": 16384,
        "draft_vocab_size": 32000,
        "torch_dtype": "bfloat16",
        "hidden_size": model.embedding.hidden,
        "vocab_size": model.embedding.vocabulary,
        "max_position_embeddings": model.context,
    }
    folder = Path(f"{model_folder}-head")
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(head))
    return str(folder)


def _write_checkpoint(hub_id: str, entry: dict[str, Any]) -> None:
    """Prefer the published config, since one rebuilt from the catalogue repeats its mistakes."""
    published = PUBLISHED / hub_id.replace("/", "--")
    if not published.is_dir():  # Another precision of the model has the same config.json.
        published = PUBLISHED / published.name.replace("-BF16", "-FP8").removesuffix("-it")
    if published.is_dir() and hub_id not in _COPIED_FROM_BASE:
        _copy_checkpoint(published, hub_id)
        if "quantization_config" not in entry:
            Path(hub_id, QUANTISATION_FILE).unlink(missing_ok=True)
        config = Path(hub_id, "config.json")
        config.write_text(json.dumps(_as_engines_read_it(json.loads(config.read_text()), entry)))
        return
    Path(hub_id).mkdir(parents=True)
    Path(hub_id, "config.json").write_text(json.dumps(_rebuilt_config(entry)))


def _as_engines_read_it(config: dict[str, Any], entry: dict[str, Any]) -> dict[str, Any]:
    """Two of the configs are summaries, which get a form that the engines load. Step's tower and
    n-gram tables are left out, as they take the repository's own code or its tokenizer."""
    if entry["model_type"] == "minimax_m3_vl":
        text = {key: config[key] for key in config.keys() - {"model_type", "architectures"}}
        outer = {key: entry[key] for key in ("model_type", "vision_config")}
        classes = ["MiniMaxM3SparseForConditionalGeneration"]
        return {**outer, "architectures": classes, "torch_dtype": "bfloat16", "text_config": text}
    if entry["model_type"] == "step3p7":
        config |= {"model_type": "step3p5", "architectures": ["Step3p5ForCausalLM"]}
        config |= {"need_fp32_gate": True, "norm_expert_weight": True}
        config["layer_types"] += ["sliding_attention"] * config["num_nextn_predict_layers"]
    if "engram_layer_ids" in entry:
        config["text_config"] |= {"engram_layer_ids": [], "engram_num_embeddings": []}
    return config


def _copy_checkpoint(published: Path, folder: str) -> None:
    """A repository's own code is not here, so the engines are left to use their own classes."""
    Path(folder).mkdir(parents=True)
    for file in published.glob("*.json"):
        document = json.loads(file.read_text())
        document.pop("auto_map", None)
        Path(folder, file.name).write_text(json.dumps(document))


def _rebuilt_config(entry: dict[str, Any]) -> dict[str, Any]:
    from transformers.models.auto import modeling_auto

    config = {"torch_dtype": "bfloat16", **entry}
    del config["ids"]
    classes = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if "vision_config" in config:
        classes = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        outer = {key: config.pop(key) for key in _OUTER_KEYS if key in config}
        config = {**outer, "torch_dtype": config["torch_dtype"], "text_config": config}
    # Kimi K2 is DeepSeek V3's architecture under a type that Transformers lacks.
    config["model_type"] = config["model_type"].replace("kimi_k2", "deepseek_v3")
    return {"architectures": [classes[config["model_type"]]], **config}
