"""The catalogue of operator graphs, and how one of them becomes blocks of layers."""

from dataclasses import replace
from functools import cache
from typing import Any, TypeAlias

from ..base.errors import InputError, flag
from ..base.shipped import shipped_toml
from . import networks
from .builder import Block, GraphBuilder
from .fusion import fused
from .job import GraphJob
from .networks import Diffusion, Network
from .scans import Search, Sort

Graph: TypeAlias = Network | Search | Sort

_FAMILIES: dict[str, type[Graph]] = {
    "resnet": networks.ResNet,
    "vgg": networks.Vgg,
    "regnet": networks.RegNet,
    "efficientnet": networks.EfficientNet,
    "convnext": networks.ConvNeXt,
    "vit": networks.Vit,
    "diffusion": Diffusion,
    "search": Search,
    "sort": Sort,
}
_NETWORK_OPTIONS = ("train", "autocast", "channels_last", "image_size", "width", "depth")


@cache
def graph_catalogue() -> dict[str, Graph]:
    """Return the graphs of `data/graphs.toml`, by name."""
    entries: dict[str, dict[str, Any]] = {}
    for name, entry in shipped_toml("graphs.toml").items():
        entries[name] = entries.get(entry.pop("like", ""), {}) | entry
    return {name: _FAMILIES[entry.pop("family")](**entry) for name, entry in entries.items()}


def load_graph(name: str) -> Graph:
    """Return the catalogue's graph of this name, in any case and with dashes or underscores."""
    if found := graph_catalogue().get(name.lower().replace("-", "_")):
        return found
    raise InputError(
        f"No operator graph is called {name[:60]!r}. Use one of: {', '.join(graph_catalogue())}. "
        "For a language model, use `roofcast estimate` or `roofcast train`."
    )


def record_blocks(graph: Graph, job: GraphJob) -> list[Block]:
    """Record a graph's blocks as a job runs them, and refuse options that mean nothing for it."""
    unused = [] if isinstance(graph, Diffusion) else ["steps"]
    unused += [] if isinstance(graph, Network) else _NETWORK_OPTIONS
    unused += ["dtype"] if isinstance(graph, Sort) else []
    if stray := [key for key in unused if key in job.given()]:
        raise InputError(f"{flag(stray[0])} does not apply to this graph. Drop it.")
    if isinstance(graph, Network):
        graph = replace(
            graph,
            width=graph.width * job.width,
            depth=graph.depth * job.depth,
            image_size=job.image_size or graph.image_size,
        )
    builder = GraphBuilder(job)
    graph.build(builder)
    blocks = [block for block in builder.blocks if block.layers]
    return fused(blocks) if job.compile else blocks
