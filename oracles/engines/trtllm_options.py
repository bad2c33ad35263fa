"""Checks printed commands against TensorRT-LLM's own definitions of its options.

TensorRT-LLM does not install without a GPU's libraries, so its parser cannot run here. The names,
types, choices and defaults in `tests/oracles/answers/trtllm_options.json` were transcribed from
the source files and commits that it names. A real shell runs each command, with stand-ins for the
programs, and a real YAML parser reads the file that the command writes.
"""

import argparse
import subprocess
from collections import ChainMap
from pathlib import Path
from typing import Any

import yaml

from oracles.answers import read_answers
from roofcast.planners.engines.syntax import flattened

_TYPES = {"str": str, "int": int, "float": float, "bool": bool, "list": list}
_DEFINITIONS = ChainMap(*read_answers("trtllm_options"))
_DRAFTERS = {"MTP": "mtp", "Eagle3": "eagle3", "Draft_Target": "model", "NGram": "ngram"}
_VARIABLES = {
    "CHECKPOINT": "/models/a checkpoint",
    "DRAFT_HEAD": "/models/a head",
    "PREFILL_URLS": "http://127.0.0.1:8001 http://127.0.0.1:8002",
    "DECODE_URLS": "http://127.0.0.1:8003",
}


def _words(command: str, folder: Path) -> list[str]:
    """Run the command in the folder, and return the words that reach its first program."""
    for name in ("srun", "trtllm-serve"):
        if not (program := folder / name).exists():
            program.write_text(f"#!/bin/sh\nprintf '%s\\0' {name} \"$@\"\n")
            program.chmod(0o700)
    variables = _VARIABLES | {"PATH": f"{folder}:/usr/bin:/bin"}
    output = subprocess.check_output(["sh", "-c", command], cwd=folder, env=variables, text=True)
    return output.split("\0")[:-1]


def _checked_file(path: Path, definitions: dict[str, Any]) -> dict[str, Any]:
    """TensorRT-LLM's classes forbid any field that they do not define."""
    settings = flattened(yaml.safe_load(path.read_text()))
    for name, value in settings.items():
        kind = definitions.get(name, [])
        if not (value in kind if isinstance(kind, list) else type(value) is _TYPES[kind]):
            raise ValueError(f"TensorRT-LLM does not take {name}: {value!r}.")
    return settings


def _parsed(words: list[str], flags: dict[str, Any]) -> dict[str, Any]:
    parser = argparse.ArgumentParser(allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("operand")
    for names, kind in flags.items():
        if kind == "bool":
            parser.add_argument(*names.split(), action="store_true")
        elif isinstance(kind, list):
            parser.add_argument(*names.split(), choices=kind)
        else:
            parser.add_argument(*names.split(), type=_TYPES[kind])
    return vars(parser.parse_args(words))


def server_settings(command: str, folder: Path) -> dict[str, Any]:
    """Return the settings of a server by TensorRT-LLM's names, and those of srun under `slurm`."""
    words = _words(command, folder)
    start = words.index("trtllm-serve")
    flags = _parsed(words[start + 1 :], _DEFINITIONS["flags"])
    in_file = _checked_file(folder / flags.pop("extra_llm_api_options"), _DEFINITIONS["fields"])
    counts = dict.fromkeys(("--nodes", "--ntasks", "--ntasks-per-node"), "int")
    slurm = start and _parsed(words[1:start], counts | {"--gres": "str", "--mpi": ["pmix"]})
    settings: dict[str, Any] = _DEFINITIONS["defaults"] | in_file | flags | {"slurm": slurm or {}}
    return settings


def server_answer(settings: dict[str, Any]) -> dict[str, Any]:
    """Return what those settings amount to, under the keys of `serving_cases.sized`."""
    tp, pp = settings["tensor_parallel_size"], settings["pipeline_parallel_size"]
    verified = settings.get("speculative_config.max_draft_len", 0) + 1
    graph_batch = settings["cuda_graph_config.max_batch_size"]
    return {
        "tp": tp,
        "pp": pp,
        "ep": settings.get("moe_expert_parallel_size", 1),
        "attention_dp": tp if settings.get("enable_attention_dp") else 1,
        "nodes": settings["slurm"].get("nodes", 1),
        "node_gpus": settings["slurm"].get("ntasks_per_node", 1),
        "drafter": _DRAFTERS.get(settings.get("speculative_config.decoding_type", "")),
        "verified": verified,
        "context": settings.get("max_seq_len"),
        "budget": settings["max_num_tokens"],
        "sequences": settings["max_batch_size"],
        # Without padding, most sizes of batch have no graph.
        "graph": graph_batch * verified if settings["cuda_graph_config.enable_padding"] else None,
        "block": settings["kv_cache_config.tokens_per_block"],
        "fraction": settings["kv_cache_config.free_gpu_memory_fraction"],
        "fp8_cache": settings.get("kv_cache_config.dtype") == "fp8",
        "prefixes": settings["kv_cache_config.enable_block_reuse"],
        "chunked": settings.get("enable_chunked_prefill", False),
        "host_gib": settings.get("kv_cache_config.host_cache_size", 0) * tp * pp / 2**30,
    }


def router_settings(command: str, folder: Path) -> dict[str, Any]:
    """Return the settings of the router for separate pools."""
    program, *words = _words(command, folder)
    flags = _parsed(words, {"-c --config_file": "str"})
    if (program, flags["operand"]) != ("trtllm-serve", "disaggregated"):
        raise ValueError(f"{command} does not start TensorRT-LLM's router.")
    return _checked_file(folder / flags["config_file"], _DEFINITIONS["router_fields"])
