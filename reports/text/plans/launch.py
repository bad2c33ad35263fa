"""The commands that start an option, on every node of each of its pools."""

from collections.abc import Iterator

from ....models.base.units import plural
from ....planners.engines.refusals import engine_title
from ....planners.serving.results import MixMember, PlanOption
from ...formatting import lines, paragraph, titled


def launch_sections(option: PlanOption) -> Iterator[str]:
    """Each command goes under a title, of which the first names the release that they are for."""
    release = f"{engine_title(option.record.engine or '')} {option.record.engine_version}"
    if option.prefill_node_commands:
        prefill = plural(option.prefill_replicas, "prefill replica")
        yield _replica(f"Start {prefill} on {release}", option.prefill_node_commands)
        start = f"Start {plural(option.replicas, 'decode replica')}"
    elif option.replicas > 1:
        start = f"Start each of its {option.replicas} replicas, behind one router, on {release}"
    else:
        start = f"Start it on {release}"
    yield _replica(start, option.node_commands)
    where = "variables" if option.prefill_command else "variable"
    yield titled(
        f"Start the router, with the replicas' addresses in the {where}:", option.router_command
    )
    yield paragraph(*option.launch_notes)
    yield context_cap(option)


def _replica(start: str, commands: list[str]) -> str:
    """Show how one replica starts. `start` begins the sentence that introduces it."""
    first, *others = commands
    if not others:
        return titled(f"{start} with:", first)
    return lines(
        titled(f"{start}. A replica spans {len(commands)} nodes. On its first, run:", first),
        *(titled(f"On node {rank}:", command) for rank, command in enumerate(others, 1)),
    )


def context_cap(option: PlanOption | MixMember) -> str:
    """Warn that the command accepts a shorter context than the model's, if it does."""
    if option.context >= (option.model_context or 0):
        return ""
    return paragraph(
        f"This deployment refuses any request of over {option.context:,} tokens, prompt and "
        f"answer together, where the model allows {option.model_context:,}. To keep a longer "
        "context, plan with --context."
    )
