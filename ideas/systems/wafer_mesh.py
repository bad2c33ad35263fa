"""MoE on a wafer (study `moe-movement`): one layer of experts on a 2D mesh of GPU dies.

The baseline deals tokens out evenly, so weights cross the mesh. The variant computes an expert on
or beside the die that holds it, after the allocation algorithm of arXiv 2510.05497. An expert's
GEMMs are priced by `bound`, and popularity is drawn from a Dirichlet distribution.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import product
from statistics import fmean, geometric_mean
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field, PositiveFloat

import roofcast

from ...models.base.ops import ROUTING_SKEW
from ...models.hardware.tiers import BANDWIDTH_EFFICIENCY
from ...models.llm.feed_forward import Experts
from .. import Figures, ModelSetup, bottleneck, gemm_row

Die = tuple[int, int]  # its column and its row
Work = Counter[tuple[int, Die]]  # the tokens of an expert that a die computes
_Side = Annotated[int, Field(gt=0, le=16)]
_VALUE_BYTES = 2
_PRICED_EXPERTS = 16
_MANY_TOKENS = 4096
_FEW_TOKENS = 8
_DRAWS = 4  # of the experts' homes and popularity, for each mesh and batch


class Setup(ModelSetup):
    """The meshes, as columns and rows, and the batch sizes to run on each."""

    meshes: Annotated[list[tuple[_Side, _Side]], Field(min_length=1, max_length=4)]
    batches: Annotated[
        list[Annotated[int, Field(gt=0, le=2**16)]], Field(min_length=1, max_length=8)
    ]
    link_gb_s: PositiveFloat
    placed: bool = True  # or else tokens are dealt out evenly
    block_tokens: Annotated[int, Field(ge=8)] = 50  # that move to another die at a time


class UnitCosts(NamedTuple):
    """The seconds that each resource of a die takes for a unit of work."""

    token_s: float  # to compute one token in one expert
    read_s: float  # to read one expert's weights
    hop_s: float  # to send them over one link


def route(start: Die, end: Die) -> Iterator[tuple[Die, Die]]:
    """Yield the links between two dies under dimension-order routing: first x, and then y."""
    x, y = start
    while (x, y) != end:
        here = x, y
        if x != end[0]:
            x += 1 if end[0] > x else -1
        else:
            y += 1 if end[1] > y else -1
        yield here, (x, y)


def dealt_evenly(tokens: list[int], dies: list[Die]) -> Work:
    """Give each die an equal run of the experts' `tokens`, wherever their weights lie."""
    experts = np.repeat(np.arange(len(tokens)), tokens).tolist()
    return Counter(
        (expert, dies[n * len(dies) // len(experts)]) for n, expert in enumerate(experts)
    )


def placed_near(tokens: list[int], homes: list[Die], costs: UnitCosts, block: int) -> Work:
    """Start each expert's work on its home die, and then balance it.

    The slowest die hands `block` tokens at a time to a neighbour of the expert's home, which keeps
    a copy of the weights, for as long as that helps.
    """
    held: dict[Die, Counter[int]] = {die: Counter() for die in homes}
    for expert, count in enumerate(tokens):
        held[homes[expert]] += Counter({expert: count})
    near = {a: [b for b in held if abs(a[0] - b[0]) + abs(a[1] - b[1]) <= 1] for a in held}

    def time_s(die: Die, more_tokens: int = 0, more_experts: int = 0) -> float:
        own = held[die]
        compute_s = (own.total() + more_tokens) * costs.token_s
        return max(compute_s, (len(own) + more_experts) * costs.read_s)

    while True:
        slowest = max(held, key=time_s)
        moves = [
            (time_s(die, min(count, block), expert not in held[die]), -count, expert, die)
            for expert, count in held[slowest].items()
            for die in near[homes[expert]]
            if time_s(slowest, -min(count, block), -(count <= block)) < time_s(slowest)
        ]
        if not moves or min(moves)[0] >= time_s(slowest):
            return Counter({(e, die): n for die, own in held.items() for e, n in own.items()})
        _, count, expert, die = min(moves)
        held[die] += (moved := Counter({expert: min(-count, block)}))
        held[slowest] -= moved


def busiest_s(work: Work, homes: list[Die] | None, costs: UnitCosts) -> dict[str, float]:
    """Return the time of each resource's busiest unit. Without `homes`, all weights are local."""
    tokens = Counter[Die]()
    reads = Counter[Die]()
    hops = Counter[tuple[Die, Die]]()
    for (expert, die), count in work.items():
        home = homes[expert] if homes else die
        tokens[die] += count
        reads[home] += 1
        hops.update(route(home, die))
    most = (max(each.values(), default=0) for each in (tokens, reads, hops))
    names = ("compute", "memory", "link")
    return {name: n * each_s for name, n, each_s in zip(names, most, costs, strict=True)}


def _unit_costs(setup: Setup, experts: Experts) -> UnitCosts:
    """Price the GEMMs of many experts at once: compute-bound with many tokens, and not with few."""
    columns = (2 + experts.gated) * experts.width  # of all an expert's matrices, side by side

    def expert_s(tokens: int) -> float:
        row = gemm_row(tokens, experts.hidden, _PRICED_EXPERTS * columns) | {"dtype": "bf16"}
        return setup.bound([row]).estimated_us * 1e-6 / _PRICED_EXPERTS

    size_bytes = experts.hidden * columns * _VALUE_BYTES
    hop_s = size_bytes / (BANDWIDTH_EFFICIENCY * setup.link_gb_s * 1e9)
    return UnitCosts(expert_s(_MANY_TOKENS) / _MANY_TOKENS, expert_s(_FEW_TOKENS), hop_s)


def run(setup: Setup) -> Figures:
    """Return the layer's time, as a geometric mean over the meshes, batches and draws."""
    model = setup.architecture
    experts = next((block for block, _ in model.blocks if isinstance(block, Experts)), None)
    if experts is None:
        raise roofcast.InputError(f"{model.name} has no experts. Name one such as qwen3-30b-a3b.")
    costs = _unit_costs(setup, experts)
    random = np.random.default_rng(0)
    layers = []
    for (columns, rows), batch, _ in product(setup.meshes, setup.batches, range(_DRAWS)):
        dies = list(product(range(columns), range(rows)))
        homes = [dies[n % len(dies)] for n in random.permutation(experts.experts)]
        popularity = random.dirichlet(np.full(experts.experts, 1 / ROUTING_SKEW))
        tokens = random.multinomial(batch * experts.top_k, popularity).clip(max=batch).tolist()
        if setup.placed:
            work = placed_near(tokens, homes, costs, setup.block_tokens)
            layers.append(busiest_s(work, None, costs))
        else:
            layers.append(busiest_s(dealt_evenly(tokens, dies), homes, costs))
    means_s = {name: fmean(layer[name] for layer in layers) for name in layers[0]}
    return {f"{name}_s": each_s for name, each_s in means_s.items()} | {
        "layer_s": geometric_mean([max(layer.values()) for layer in layers]),
        "bound_by": bottleneck(means_s),
    }
