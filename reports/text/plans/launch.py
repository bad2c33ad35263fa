"""The commands that start an option, on every node of each of its pools."""

from collections.abc import Iterator

from ....models.base.units import plural
from ....planners.engines.refusals import engine_title
from ....planners.serving.results import MixMember, PlanOption
from ....sim.metrics.results import PoolSummary
from ...formatting import lines, paragraph, titled


def launch_sections(option: PlanOption, service: str = "") -> Iterator[str]:
    """Each command goes under a title, of which the first names the release that they are for.

    With the name of a `service`, each title starts with it, and the notes are left to the caller.
    """
    name = f"{service}: " * bool(service)
    release = f"{engine_title(option.record.engine or '')} {option.record.engine_version}"
    if commands := option.prefill_node_commands:
        start = f"Start {plural(option.prefill_replicas, 'prefill replica')} on {release}"
        yield _replica(name + start, option.pools[1], commands, option.prefill_worker_command)
        start = f"Start {plural(option.replicas, 'decode replica')}"
    elif option.replicas > 1:
        start = f"Start each of its {option.replicas} replicas, behind one router, on {release}"
    else:
        start = f"Start it on {release}"
    yield _replica(name + start, option.pools[0], option.node_commands, option.worker_command)
    where = "variables" if option.prefill_command else "variable"
    title = f"{name}Start the router, with the replicas' addresses in the {where}:"
    yield titled(title, option.router_command)
    if not service:
        yield paragraph(*option.launch_notes)
    yield context_cap(option)


def _replica(start: str, pool: PoolSummary, commands: list[str], worker: str | None) -> str:
    """Show how one replica starts. `start` begins the sentence that introduces it."""
    first, *others = commands
    if pool.nodes == 1:
        return titled(f"{start} with:", first)
    spans = f"{start}. A replica spans {pool.nodes} nodes of {pool.gpu}"
    if not others:
        return titled(f"{spans}, which this starts together:", first)
    rest = titled(f"On each of the others, with NODE_RANK from 1 to {len(others)}:", worker)
    if len(others) == 1:
        rest = titled("On its second:", others[0])
    return lines(titled(f"{spans}. On its first, run:", first), rest)


def context_cap(option: PlanOption | MixMember) -> str:
    """Warn that the command accepts a shorter context than the model's, if it does."""
    if option.context >= (option.model_context or 0):
        return ""
    return paragraph(
        f"This deployment refuses any request of over {option.context:,} tokens, prompt and "
        f"answer together, where the model allows {option.model_context:,}. To keep a longer "
        "context, plan with --context."
    )
