"""The commands that start a planned deployment, and the options that such a command gives."""

import itertools
import re
from typing import Any, NamedTuple

from ...models.base.errors import InputError
from ...models.checkpoints.catalogue import load_model
from ...models.serving.deployment import Deployment
from ...models.serving.engine_config import EngineConfig
from ...models.traffic.sharing import RequestTraits
from .refusals import ENGINES, engine_title
from .settings import launch_values, replica_facts
from .sglang import GB_PER_GIB, sglang_values
from .syntax import command_line, read_flags, shell_words
from .table import is_between, load_table
from .vllm import vllm_values

_NO_TRAITS = RequestTraits()


class ParsedCommand(NamedTuple):
    """What one replica's command says. `ParsedSettings` explains the first two fields."""

    options: dict[str, Any]
    unmodelled: dict[str, Any]
    role: str | None  # prefill or decode, for a replica of separate pools


def _values(
    config: EngineConfig,
    deployment: Deployment,
    traits: RequestTraits = _NO_TRAITS,
    role: str | None = None,
) -> dict[str, Any]:
    """Return all that a row may name: the options as given, then what sizing made of them."""
    values = {
        **dict.fromkeys(deployment.option_values()),
        **deployment.given(),
        **launch_values(config),
        **replica_facts(config),
        "role": role,
        "has_priorities": traits.priorities is not None,
        "has_peers": deployment.replicas > 1 or deployment.prefill,
    }
    is_vllm = config.engine.name == "vllm"
    return values | (vllm_values(config) if is_vllm else sglang_values(config, values))


def launch_refusal(
    config: EngineConfig, deployment: Deployment, traits: RequestTraits = _NO_TRAITS
) -> str:
    """Return why the engine would not start this replica, whatever its memory, or else ""."""
    engine = config.engine
    table = load_table(engine.name)
    values = _values(config, deployment, traits, config.role)
    for row in table.rows("settings"):
        is_too_new = row.provides and not is_between(engine.version, since=row.since)
        if is_too_new and row.written(values) is not None:
            release = f"{engine_title(engine.name)} {engine.version}"
            return f"{release} has no option for {row.provides}; {row.since} has"
    return next(iter(table.texts("refusals", values, engine.version)), "")


def serve_command(
    config: EngineConfig, deployment: Deployment, traits: RequestTraits, role: str | None
) -> str:
    """Return the shell command of one replica. `role` is prefill or decode, in separate pools."""
    table = load_table(config.engine.name)
    version = config.engine.version
    values = _values(config, deployment, traits, role)
    (start,) = table.texts("start", values, version)
    command = command_line(start.split(), table.write("settings", values, version))
    return " ".join([*table.texts("environment", values, version), command])


def router_command(config: EngineConfig, deployment: Deployment) -> str | None:
    """Return the command of the engine's router, or None if a plain load balancer will do."""
    routes_by_prefix = deployment.router == "prefix_aware" and deployment.replicas > 1
    if not (deployment.prefill or routes_by_prefix):
        return None
    return " ".join(load_table(config.engine.name).texts("router", _values(config, deployment)))


def launch_notes(config: EngineConfig, deployment: Deployment) -> list[str]:
    """Return what the commands hold for, and what the user must add to them, in sentences."""
    return load_table(config.engine.name).texts("notes", _values(config, deployment))


def read_command(command: str, version: str | None = None) -> ParsedCommand:
    """Invert `serve_command`. With no `version`, the flags of every release are understood.

    The shell's assignments before the command are returned as unmodelled.
    """
    words = shell_words(command)
    assignments = list(itertools.takewhile(re.compile(r"\w+=").match, words))
    engine, arguments = _engine_and_arguments(words[len(assignments) :])
    options, unmodelled = load_table(engine).read("settings", read_flags(arguments), version)
    options["engine"] = engine
    if version:
        options["engine_version"] = version
    if rank_cache_gb := options.pop("rank_host_cache_gb", None):
        options["kv_offload_gib"] = rank_cache_gb * options["tp"] / GB_PER_GIB
    # An engine converts only a plain checkpoint. A quantised one keeps the types that it stores.
    cast_to = options.pop("cast_to", None)
    dtype = options.pop("quantise_to", cast_to)
    if dtype and not ("model" in options and load_model(str(options["model"])).precision.quantised):
        options["weight_dtype"] = dtype
    role = options.pop("role", None)
    environment = dict(assignment.split("=", 1) for assignment in assignments)
    return ParsedCommand(options, environment | unmodelled, role)


def _engine_and_arguments(words: list[str]) -> tuple[str, list[str]]:
    starts = {row.text: engine for engine in ENGINES for row in load_table(engine).rows("start")}
    for start, engine in starts.items():
        length = len(start.split())
        if words[:length] == start.split():
            return engine, words[length:]
    raise InputError(f"The command starts no known engine. Begin it with: {'; '.join(starts)}.")
