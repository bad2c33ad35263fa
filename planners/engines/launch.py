"""The commands that start a planned deployment."""

from ...models.serving.deployment import Deployment
from ...models.serving.engine_config import EngineConfig
from ...models.traffic.sharing import RequestTraits
from . import sglang_flags, vllm_flags
from .flags import command_line, spelled, too_new
from .refusals import TITLES, check_launchable, refusal
from .settings import LaunchSettings, common_settings

__all__ = [
    "check_launchable",
    "command_line",
    "launch_notes",
    "router_command",
    "serve_command",
    "unsupported",
]

_SPELLINGS = {"vllm": vllm_flags, "sglang": sglang_flags}
_NO_TRAITS = RequestTraits()
_NEEDS = {  # the settings that an older release may have no option for
    "yarn": "a context beyond the model's own",
    "max_graph_tokens": "the largest CUDA graph",
    "quantisation": "quantising weights as they load",
    "weights_offload_gib": "weights in host memory",
    "text_only": "turning images off",
    "adapters": "adapters that are loaded later",
    "host_cache": "a prefix cache in host memory",
    "priorities": "priorities",
    "role": "separate prefill and decode pools",
}


def unsupported(server: EngineConfig, traits: RequestTraits = _NO_TRAITS) -> str:
    """Why the engine would not start this replica, whatever its memory, or "" if it would."""
    engine = server.engine
    settings = _settings(server, Deployment(), traits, server.role)
    if flag := too_new(settings, _SPELLINGS[engine.name].FLAGS, engine.version):
        return (
            f"{TITLES[engine.name]} {engine.version} has no option for {_NEEDS[flag.setting]}; "
            f"{flag.since} has"
        )
    return refusal(server, settings)


def serve_command(
    server: EngineConfig, deployment: Deployment, traits: RequestTraits, role: str | None
) -> str:
    """The shell command that starts one replica. `role` is prefill or decode, in separate pools."""
    spelling, version = _SPELLINGS[server.engine.name], server.engine.version
    settings = _settings(server, deployment, traits, role)
    start = [*spelling.start(version), server.architecture.source]
    command = command_line(start, spelled(settings, spelling.FLAGS, version))
    return " ".join([*spelling.environment(server, settings), command])


def _settings(
    server: EngineConfig, deployment: Deployment, traits: RequestTraits, role: str | None
) -> LaunchSettings:
    common = common_settings(server, deployment, traits, role)
    settings: LaunchSettings = _SPELLINGS[server.engine.name].own_settings(server, common)
    return settings


def router_command(server: EngineConfig, deployment: Deployment) -> str | None:
    """For what no plain load balancer does. The shell variables stand for replicas' addresses."""
    has_prefill_pool = deployment.mechanisms.phases.prefill_replicas > 0
    is_by_prefix = deployment.router == "prefix_aware"
    if not has_prefill_pool and not (is_by_prefix and deployment.replicas > 1):
        return None
    if server.engine.name == "vllm":
        start = "vllm-router --host 0.0.0.0 --port 8000"
        separate = "--vllm-pd-disaggregation"
        prefill = "$(printf -- '--prefill %s ' $PREFILL_URLS)"
    else:
        start = "python -m sglang_router.launch_router --port 8000"
        separate = "--pd-disaggregation"
        # A comma in an address puts the replica's bootstrap port in a word of its own.
        prefill = "$(printf -- '--prefill %s ' $PREFILL_URLS | tr , ' ')"
    if not has_prefill_pool:
        return f"{start} --policy cache_aware --worker-urls $REPLICA_URLS"
    policy = "round_robin" if deployment.router == "round_robin" else "power_of_two"
    words = [start, separate, "--policy", policy]
    if is_by_prefix:
        words += ["--prefill-policy", "cache_aware"]
    return " ".join([*words, prefill, "$(printf -- '--decode %s ' $DECODE_URLS)"])


def launch_notes(server: EngineConfig, deployment: Deployment) -> list[str]:
    """What the commands hold for, and what the user must add to them, in whole sentences."""
    model = server.architecture
    is_vllm = server.engine.name == "vllm"
    has_prefill_pool = deployment.mechanisms.phases.prefill_replicas > 0
    notes = []
    if model.takes_images:
        notes.append(
            f"{model.name} can take images, but this plan holds for text alone, and its command "
            "serves only text."
        )
    if model.context and server.context > model.context:
        notes.append(
            f"The command stretches the model's {model.context:,} tokens with YaRN, which may "
            "make answers to short prompts slightly worse."
        )
    if server.has_adapters:
        option = "--lora-modules" if is_vllm else "--lora-paths"
        notes.append(f"Name your adapters with {option} NAME=PATH.")
    if has_prefill_pool or deployment.replicas > 1:
        vendor = "HIP" if server.device.vendor == "AMD" else "CUDA"
        notes.append(
            f"Replicas on one node each need their own {vendor}_VISIBLE_DEVICES, and a --port "
            "that no other replica or router there has."
        )
    if has_prefill_pool and is_vllm:
        notes.append("Give each its own VLLM_NIXL_SIDE_CHANNEL_PORT too, and install nixl.")
    elif has_prefill_pool:
        notes.append(
            "Give each prefill replica its own --disaggregation-bootstrap-port too, and put it "
            "after its address in PREFILL_URLS, as in http://node:8001,8998."
        )
    return notes
