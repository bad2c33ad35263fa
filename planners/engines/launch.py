"""The commands that start a planned deployment."""

import json
from functools import cache
from typing import Any, NamedTuple

from ...models.serving.deployment import Deployment
from ...models.serving.engine_config import EngineConfig
from ...models.serving.engines import load_engine
from ...models.serving.resolve import resolve_prefill
from ...models.traffic.sharing import RequestTraits
from .llama_cpp import LlamaCppReplica
from .settings import NODE_RANK, VARIABLES, Replica
from .sglang import SglangReplica
from .syntax import command_line, nested
from .table import Row, is_between, load_table
from .trtllm import TrtllmReplica
from .vllm import VllmReplica

_NO_TRAITS = RequestTraits()
_REPLICAS: dict[str, type[Replica]] = {
    "vllm": VllmReplica,
    "sglang": SglangReplica,
    "trtllm": TrtllmReplica,
    "llama.cpp": LlamaCppReplica,
}
_LIMIT_OPTIONS = ("max_num_seqs", "slots", "memory_fraction")
_CONTEXT_OPTIONS = ("context", "max_model_len", "all_context")
_WRITE_FILE = ["printf", "%s\\n"]


class Launch(NamedTuple):
    """The parts of one node's command. Values may hold the shell variables of `VARIABLES`."""

    start: list[str]
    flags: dict[str, Any]
    in_file: dict[str, Any]  # the settings that are no flags
    assignments: list[str]  # to the environment, as a shell has them


def _replica(
    config: EngineConfig,
    deployment: Deployment,
    traits: RequestTraits = _NO_TRAITS,
    role: str | None = None,
) -> Replica:
    return _REPLICAS[config.engine.name](config, deployment, traits, role or config.role)


def planned_options(config: EngineConfig, deployment: Deployment) -> dict[str, Any]:
    """Return the options that a plan should give this replica, where the defaults would not do.

    They follow from its layout, its role and any limit on sequences that it already has.
    """
    return _replica(config, deployment).planned_options()


def launch_refusal(
    config: EngineConfig, deployment: Deployment, traits: RequestTraits = _NO_TRAITS
) -> str:
    """Return why the engine would not start this replica, whatever its memory, or else ""."""
    replica = _replica(config, deployment, traits)
    later_settings, refusals = _refusing_rows(config.engine.name, replica.version)
    for row in later_settings:
        if row.written(replica) is not None:
            release = f"{replica.title} {replica.version}"
            return f"{release} has no option for {row.provides}; {row.since} has"
    return next((row.text.format_map(replica) for row in refusals if row.holds(replica)), "")


def start_warnings(config: EngineConfig, deployment: Deployment) -> list[str]:
    """Warn if the engine itself refuses a replica that is sized or timed all the same.

    Only the newest release's refusals are checked against the engine. Those that speak of "a plan"
    are roofcast's own limits on what it prints.
    """
    engine = config.engine
    if engine.name not in _REPLICAS or engine.version != load_engine(engine.name).version:
        return []
    refusal = launch_refusal(config, deployment)
    if not refusal or "a plan" in refusal:
        return []
    advice = " Try --engine llama.cpp." * (config.device.is_desktop and not engine.backend)
    return [f"This would not start: {refusal}.{advice}"]


def limit_flags(config: EngineConfig, deployment: Deployment) -> str | None:
    """Return the flags for a replica's limit on sequences, its share of memory and any context.

    It is None for an engine that has no command, or whose defaults are those values.
    """
    if config.engine.name not in _REPLICAS:
        return None
    replica = _replica(config, deployment)
    options = _LIMIT_OPTIONS + _CONTEXT_OPTIONS * bool(deployment.context)
    flags = {
        next(filter(_is_flag, (row.name, *row.aliases))): value
        for row in replica.table.rows("settings", replica.version)
        if row.option in options and (value := row.written(replica)) is not None
    }
    return command_line([], flags, VARIABLES) or None


def uneven_bytes(config: EngineConfig, deployment: Deployment) -> float:
    """Return what the command's fullest GPU holds beyond the even share that was sized."""
    return _replica(config, deployment).uneven_bytes


@cache
def _refusing_rows(engine: str, version: str) -> tuple[list[Row], list[Row]]:
    """Return the settings that a job may need and this release lacks, and its refusals."""
    table = load_table(engine)
    needed = (row for row in table.rows("settings") if row.provides)
    later = [row for row in needed if not is_between(version, since=row.since)]
    refusals = (*table.rows("refusals", version), *load_table("engines").rows("refusals"))
    return later, list(refusals)


def serve_commands(
    config: EngineConfig, deployment: Deployment, traits: RequestTraits, role: str | None
) -> list[str]:
    """Return the shell command for each node of one replica, starting with the head.

    `role` is prefill or decode, in separate pools. Where the head's command starts the other nodes
    too, as with TensorRT-LLM, it is the only one.
    """
    replica = _replica(config, deployment, traits, role)
    return [_command(replica, rank) for rank in range(_commands(replica))]


def serve_command(
    config: EngineConfig, deployment: Deployment, traits: RequestTraits, role: str | None
) -> str:
    """Return the first of `serve_commands`, which starts the node that takes the requests."""
    return _command(_replica(config, deployment, traits, role), 0)


def worker_command(
    config: EngineConfig, deployment: Deployment, traits: RequestTraits, role: str | None
) -> str | None:
    """Return the rest of `serve_commands` as one, with the node's rank in a shell variable."""
    replica = _replica(config, deployment, traits, role)
    return _command(replica, NODE_RANK) if _commands(replica) > 1 else None


def _commands(replica: Replica) -> int:
    return 1 if replica.table.applies("launcher", replica) else replica.nodes


def node_launch(
    config: EngineConfig, deployment: Deployment, traits: RequestTraits, node_rank: int | str = 0
) -> Launch:
    """Return the parts of one node's command, for what starts it without a shell."""
    return _launch(_replica(config, deployment, traits), node_rank)


def _launch(replica: Replica, node_rank: int | str) -> Launch:
    replica.node_rank = node_rank
    table, version = replica.table, replica.version
    settings = nested(table.write("settings", replica, version))
    flags = {name: value for name, value in settings.items() if _is_flag(name)}
    in_file = {name: value for name, value in settings.items() if not _is_flag(name)}
    (start,) = table.texts("start", replica, version)
    return Launch(start.split(), flags, in_file, table.texts("environment", replica, version))


def _command(replica: Replica, node_rank: int | str) -> str:
    """Settings that are no flags go in a file, which the same command writes first."""
    start, flags, in_file, assignments = _launch(replica, node_rank)
    parts = []
    if in_file:
        file = replica["options_file"]
        parts = [command_line([*_WRITE_FILE, json.dumps(in_file)], {}, VARIABLES), ">", file, "&&"]
        flags[replica.table.facts["file_flag"]] = file
    parts += assignments + replica.table.texts("launcher", replica)
    return " ".join([*parts, command_line(start, flags, VARIABLES)])


def _is_flag(name: str) -> bool:
    return not name or name.startswith("-")


def router_command(config: EngineConfig, deployment: Deployment) -> str | None:
    """Return the command of the engine's router, or None if a plain load balancer will do."""
    routes_by_prefix = deployment.router == "prefix_aware" and deployment.replicas > 1
    if not (deployment.prefill or routes_by_prefix):
        return None
    replica = _replica(config, deployment)
    return " ".join(replica.table.texts("router", replica))


def launch_notes(config: EngineConfig, deployment: Deployment) -> list[str]:
    """Return what the commands hold for, and what the user must add to them, in sentences."""
    prefill = resolve_prefill(config, deployment)
    replicas = [_replica(each, deployment) for each in (config, prefill) if each]
    tables = (load_table("engines"), replicas[0].table)
    notes = (
        note
        for table in tables
        for replica in replicas
        for note in table.texts("notes", replica, replica.version)
    )
    return list(dict.fromkeys(notes))


def as_options(read: dict[str, Any]) -> dict[str, Any]:
    """Turn the values that an engine's rows read, which follow its own rules, into options."""
    return _REPLICAS[read["engine"]].as_options(read)
