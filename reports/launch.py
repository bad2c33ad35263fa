"""How to start a planned deployment, as text."""

from ..planners.options import Option
from .text import indented, lines, paragraph, plural

_CHANNELS = {
    "vllm": "Give each its own VLLM_NIXL_SIDE_CHANNEL_PORT too, and its node's address in "
    "VLLM_NIXL_SIDE_CHANNEL_HOST.",
    "sglang": "Give each prefill replica its own --disaggregation-bootstrap-port too.",
}


def launch_sections(best: Option) -> list[str]:
    found = [lines(f"{title}:", indented(command)) for title, command in _commands(best) if command]
    if best.prefill_command:
        own = "Replicas on one node each need their own CUDA_VISIBLE_DEVICES and --port."
        found.append(paragraph(f"{own} {_CHANNELS[best.record.engine or '']}"))
    return found


def _commands(best: Option) -> list[tuple[str, str | None]]:
    where = f"each of its {best.replicas} replicas, behind one router," * (best.replicas > 1)
    router = "Start the router, with the replicas' addresses in the variable"
    if not best.prefill_command:
        return [(f"Start {where or 'it'} with", best.command), (router, best.router_command)]
    return [
        (f"Start {plural(best.prefill_replicas, 'prefill replica')} with", best.prefill_command),
        (f"Start {plural(best.replicas, 'decode replica')} with", best.command),
        (f"{router}s", best.router_command),
    ]
