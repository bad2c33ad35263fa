"""One layer of experts on a mesh of dies, with its work placed by where the weights lie or not."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from statistics import fmean, geometric_mean
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import Field, PositiveFloat

import roofcast

from ...models.base.ops import ROUTING_SKEW
from ...models.checkpoints.catalogue import load_model
from ...models.hardware.tiers import BANDWIDTH_EFFICIENCY
from ...models.llm.blocks import Experts
from .. import OnGpu
from .._shared import bottleneck

Die = tuple[int, int]
Work = Counter[tuple[int, Die]]  # the tokens of an expert that a die computes
_Side = Annotated[int, Field(gt=0, le=16)]
_VALUE_BYTES = 2


@dataclass(frozen=True, kw_only=True)
class Setup(OnGpu):
    """`layer_s` is a geometric mean over `meshes` and `batches`, which count alike."""

    model: str
    meshes: Annotated[list[tuple[_Side, _Side]], Field(min_length=1, max_length=4)]
    batches: Annotated[
        list[Annotated[int, Field(gt=0, le=2**16)]], Field(min_length=1, max_length=8)
    ]
    link_gb_s: PositiveFloat
    placed: bool = True
    block_tokens: Annotated[int, Field(ge=8)] = 50
    expert_skew: Annotated[float, Field(ge=0.01, le=100)] = ROUTING_SKEW
    layers: Annotated[int, Field(gt=0, le=16)] = 4  # that are drawn


class Prices(NamedTuple):
    token_s: float  # in one expert
    read_s: float  # of one expert's weights
    hop_s: float  # of those, on one link


def route(start: Die, end: Die) -> Iterator[tuple[Die, Die]]:
    """First along x, then along y."""
    while start != end:
        x, y = start
        step = (
            (x + (1 if end[0] > x else -1), y)
            if x != end[0]
            else (x, y + (1 if end[1] > y else -1))
        )
        yield start, step
        start = step


def dealt_evenly(tokens: list[int], dies: list[Die]) -> Work:
    """Each die takes an equal run of the experts' tokens, wherever their weights lie."""
    owners = np.arange(sum(tokens)) * len(dies) // sum(tokens)
    pairs = np.bincount(np.repeat(np.arange(len(tokens)), tokens) * len(dies) + owners)
    return Counter(
        {(int(n) // len(dies), dies[n % len(dies)]): int(pairs[n]) for n in np.flatnonzero(pairs)}
    )


def placed_near(tokens: list[int], homes: list[Die], prices: Prices, block: int) -> Work:
    """Work starts with its weights. The slowest die hands blocks to the neighbours of an expert's
    home, which keep a copy, for as long as that helps."""
    held: dict[Die, Counter[int]] = {die: Counter() for die in homes}
    for expert, count in enumerate(tokens):
        held[homes[expert]] += Counter({expert: count})
    near = {a: [b for b in held if abs(a[0] - b[0]) + abs(a[1] - b[1]) <= 1] for a in held}

    def time_s(die: Die, more_tokens: int = 0, more_experts: int = 0) -> float:
        own = held[die]
        compute_s = (own.total() + more_tokens) * prices.token_s
        return max(compute_s, (len(own) + more_experts) * prices.read_s)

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


def busiest_s(work: Work, homes: list[Die] | None, prices: Prices) -> dict[str, float]:
    """Of each resource, which all run at once. Without `homes`, every die has its own copy."""
    tokens, reads, hops = Counter[Die](), Counter[Die](), Counter[tuple[Die, Die]]()
    for (expert, die), count in work.items():
        home = homes[expert] if homes else die
        tokens[die] += count
        reads[home] += 1
        hops.update(route(home, die))
    most = (max(each.values(), default=0) for each in (tokens, reads, hops))
    names = ("compute", "memory", "link")
    return {name: n * each_s for name, n, each_s in zip(names, most, prices, strict=True)}


def _prices(setup: Setup, experts: Experts) -> Prices:
    """From the estimates for many experts' products at once, with many tokens and with few."""
    matrices, batch, many = 2 + experts.gated, 16, 4096

    def expert_s(m: int) -> float:
        row = {"op": "gemm", "dtype": "bf16", "m": m, "k": experts.hidden}
        table = [row | {"n": batch * matrices * experts.width}]
        bound = setup.bound(table)
        return bound.estimated_us * 1e-6 / batch

    size_bytes = matrices * experts.hidden * experts.width * _VALUE_BYTES
    return Prices(
        expert_s(many) / many,
        expert_s(8),
        size_bytes / (BANDWIDTH_EFFICIENCY * setup.link_gb_s * 1e9),
    )


def run(setup: Setup) -> dict[str, Any]:
    model = load_model(setup.model)
    experts = next((block for block, _ in model.blocks if isinstance(block, Experts)), None)
    if experts is None:
        raise roofcast.InputError(f"{model.name} has no experts. Name one such as qwen3-30b-a3b.")
    prices, random = _prices(setup, experts), np.random.default_rng(0)
    layers = []
    for (columns, rows), batch, _ in product(setup.meshes, setup.batches, range(setup.layers)):
        dies = list(product(range(columns), range(rows)))
        homes = [dies[n % len(dies)] for n in random.permutation(experts.experts)]
        popularity = random.dirichlet(np.full(experts.experts, 1 / setup.expert_skew))
        tokens = random.multinomial(batch * experts.top_k, popularity).clip(max=batch).tolist()
        if setup.placed:
            layers.append(
                busiest_s(placed_near(tokens, homes, prices, setup.block_tokens), None, prices)
            )
        else:
            layers.append(busiest_s(dealt_evenly(tokens, dies), homes, prices))
    means_s = {name: fmean(layer[name] for layer in layers) for name in layers[0]}
    return {f"{name}_s": each_s for name, each_s in means_s.items()} | {
        "layer_s": geometric_mean([max(layer.values()) for layer in layers]),
        "bound_by": bottleneck(means_s),
    }
