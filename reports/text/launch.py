"""How to start a planned deployment, as text."""

from ...planners.engines.refusals import engine_title
from ...planners.serving.results import PlanOption
from ..formatting import indented, lines, paragraph, plural


def launch_sections(best: PlanOption) -> list[str]:
    """Each command under a title that names the release it is for, and then the notes on them."""
    found = [lines(f"{title}:", indented(command)) for title, command in _commands(best) if command]
    if best.launch_notes:
        found.append(paragraph(" ".join(best.launch_notes)))
    return found


def _commands(best: PlanOption) -> list[tuple[str, str | None]]:
    release = f"{engine_title(best.record.engine or '')} {best.record.engine_version}"
    router = "Start the router, with the replicas' addresses in the variable"
    if best.prefill_command:
        prefill = plural(best.prefill_replicas, "prefill replica")
        return [
            (f"Start {prefill} on {release} with", best.prefill_command),
            (f"Start {plural(best.replicas, 'decode replica')} with", best.command),
            (f"{router}s", best.router_command),
        ]
    where = f"each of its {best.replicas} replicas, behind one router,"
    start = f"Start {where if best.replicas > 1 else 'it'} on {release} with"
    return [(start, best.command), (router, best.router_command)]
