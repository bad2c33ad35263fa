"""The catalogue of operator graphs, and the settings with which one is run."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeAlias

from ...data import FOLDER
from ..base.errors import InputError, flag
from ..base.settings import OptionGroup, chosen, ranged, toggle
from ..base.units import count, number
from ..files import read_toml
from . import networks
from .builder import Block, GraphBuilder, Mode
from .fusion import fused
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
_DTYPES = ("fp16", "bf16", "tf32", "fp32")
_NETWORK_OPTIONS = ("train", "autocast", "channels_last", "image_size", "width", "depth")


@cache
def graph_catalogue() -> dict[str, Graph]:
    """Return the graphs of `data/graphs.toml`, by name."""
    entries: dict[str, dict[str, Any]] = {}
    for name, entry in read_toml(FOLDER / "graphs.toml").items():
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


@dataclass(frozen=True)
class GraphJob(OptionGroup):
    """How an operator graph is sized and run."""

    title = "Network and step"
    batch: int = ranged(1, count, "N", 1, 2**36, "Images, queries or keys on each GPU.")
    dtype: str = chosen("fp16", _DTYPES, "Compute in fp16 (the default), bf16, tf32 or fp32.")
    autocast: bool = toggle(False, "Keep weights and layer norms in fp32, as torch.autocast does.")
    compile: bool = toggle(False, "Fuse the kernels between GEMMs, as torch.compile does.")
    channels_last: bool = toggle(False, "Store images as NHWC.")
    image_size: int | None = ranged(None, count, "N", 32, 8192, "Pixels along an image's side.")
    width: float = ranged(1, number, "X", 0.1, 16, "Multiply the channels by this.")
    depth: float = ranged(1, number, "X", 0.1, 16, "Multiply each stage's blocks by this.")
    steps: int = ranged(1, count, "N", 1, 10_000, "Denoising steps of a diffusion transformer.")
    train: bool = toggle(False, "Estimate a step of SGD with momentum, in place of inference.")
    recompute: bool = toggle(False, "Keep about sqrt(n) checkpoints, and recompute between them.")
    offload: bool = toggle(False, "Keep saved activations in host memory.")
    gpus: int = ranged(1, count, "N", 1, 2**16, "Data-parallel GPUs.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require(("train",), "recompute", "offload", "gpus")
        self.exclude("recompute", "offload")
        self.exclude("train", "steps")

    @property
    def mode(self) -> Mode:
        """The settings that decide which kernels PyTorch runs."""
        return Mode(self.dtype, self.train, self.autocast, self.compile, self.channels_last)

    def sized(self, graph: Graph) -> Graph:
        """Apply the job's sizes to a graph, and refuse options that mean nothing for it."""
        unused = [] if isinstance(graph, Diffusion) else ["steps"]
        unused += [] if isinstance(graph, Network) else _NETWORK_OPTIONS
        unused += ["dtype"] if isinstance(graph, Sort) else []
        if stray := [key for key in unused if key in self.given()]:
            raise InputError(f"{flag(stray[0])} does not apply to this graph. Drop it.")
        if isinstance(graph, Diffusion):
            graph = replace(graph, steps=self.steps)
        if not isinstance(graph, Network):
            return graph
        return replace(
            graph,
            width=graph.width * self.width,
            depth=graph.depth * self.depth,
            image_size=self.image_size or graph.image_size,
        )

    def blocks(self, graph: Graph) -> list[Block]:
        """Record the graph's blocks as this job runs them."""
        builder = GraphBuilder(self.mode, self.batch)
        self.sized(graph).build(builder)
        blocks = [block for block in builder.blocks if block.layers]
        return fused(blocks) if self.compile else blocks
