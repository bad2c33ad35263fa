"""The cheapest mix of GPU types, each taking the prompt lengths that suit it.

The programme starts from what perfectly even traffic would need. Each member that it chooses is
simulated on its share; one that misses has its loads raised to what it was seen to bear.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import NamedTuple

import numpy as np

from ...models.base.ops import Floats
from ...models.base.progress import Progress
from ...models.hardware.devices import Device
from ...models.hardware.prices import Price
from ...models.scenarios.fleet import Fleet, Service, TrafficShares, fleet_toml
from ...models.scenarios.fleet_traffic import assign_services, select_requests
from ...models.traffic.workloads import Workload
from ...sim.fleet.summary import run_fleet
from ..engines.launch import launch_notes, serve_command
from ..search import first_passing
from ..space.fluid import MeanRequest, capacity, repeated_tokens
from ..space.layouts import Candidate, LayoutEnumerator
from ..space.margins import doubtful_targets
from .loads import Load
from .mix_ilp import GpuLimit, cheapest_mix
from .results import GpuMix, MixMember, PlanOption
from .trials import loaded, stratified_sample, trial

_QUANTILES = (0.25, 0.5, 0.7, 0.85, 0.95, 1)  # of the prompts' lengths, where classes end
_LIGHTER = (0.95, 0.9, 0.84, 0.77, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1)  # loads tried after a miss
_LEAST_RAISE = 1.03
_MOST_ROUNDS = 60
_ROUGH_REQUESTS = 2000
_ALIKE = ("gpu", "tp", "replicas", "ttft_ms", "tpot_ms", "bound_by", "certainty")


class GpuOffer(NamedTuple):
    """A GPU type, as the plan may use it."""

    name: str
    device: Device
    degrees: list[int]
    price: Price | None
    most_gpus: int | None


class _Kind(NamedTuple):
    """A layout, and what one rental of it is."""

    offer: GpuOffer
    candidates: list[Candidate]  # which differ in their batch limits
    tp: int
    replicas: int
    usd_per_hour: float


class _Share(NamedTuple):
    kind: int
    replicas: int
    takes: TrafficShares
    workload: Workload


class MixSearch:
    def __init__(
        self,
        enumerator_for: Callable[[Workload], LayoutEnumerator],
        load: Load,
        offers: Sequence[GpuOffer],
        gpus: int | None,
    ) -> None:
        workload, lengths = load.workload, load.workload.input_tokens
        ends = np.quantile(lengths[workload.measured], _QUANTILES, method="lower")
        self._ends: list[int] = np.unique(ends).tolist()
        self._kinds, self._loads = self._explored(enumerator_for, workload, offers)
        # By Little's law, a request takes as long as a full batch takes to turn over.
        capacities = [kind.candidates[-1].capacity for kind in self._kinds]
        service_s = max((own.decodes / own.rate_per_s for own in capacities), default=0)
        self._traffic, self._workload = load.fixed_sample(service_s)
        self._surge_factor = load.surge_factor
        sizes = [kind.tp * kind.replicas for kind in self._kinds]
        self._limits = [GpuLimit(sizes, gpus)] if gpus else []
        for offer in offers:
            own = [n * (kind.offer is offer) for n, kind in zip(sizes, self._kinds, strict=True)]
            self._limits += [GpuLimit(own, offer.most_gpus)] if offer.most_gpus else []

    def _explored(
        self,
        enumerator_for: Callable[[Workload], LayoutEnumerator],
        workload: Workload,
        offers: Sequence[GpuOffer],
    ) -> tuple[list[_Kind], Floats]:
        """A layout too small or too slow for the longest prompts is tried on the shorter ones."""
        count, kinds, loads = len(self._ends), [], []
        classes = np.searchsorted(self._ends[:-1], workload.input_tokens)
        parts = [select_requests(workload, classes == n) for n in range(count)]
        mixes = [MeanRequest.of(own, 2**62, repeated_tokens(own)) for own in parts]
        rates = [(workload.rate_per_s or 0) * len(own) / len(workload) for own in parts]
        left = [(offer, offer.price, tp) for offer in offers if offer.price for tp in offer.degrees]
        for reach in range(count, 0, -1):
            enumerator = enumerator_for(select_requests(workload, classes < reach))
            for offer, price, tp in list(left):
                (layout,) = enumerator.layouts(offer.name, offer.device, [tp], price)
                found = [c for c in layout.aggregated if not (c.is_dominated or c.is_unchecked)]
                if not found:
                    continue
                left.remove((offer, price, tp))
                replicas, tpot_s = max(price.gpus // tp, 1), found[0].scenario.targets.tpot
                usd_per_hour = price.total_usd_per_hour((tp, replicas))
                kinds.append(_Kind(offer, found, tp, replicas, usd_per_hour))
                each = [capacity(found[-1].design, mix, tpot_s).rate_per_s for mix in mixes[:reach]]
                own = np.divide(rates[:reach], each) / replicas
                loads.append([*own, *[math.inf] * (count - reach)])
        return kinds, np.array(loads)

    def run(self, single: PlanOption | None, progress: Progress) -> GpuMix | None:
        """Or the best single type, if no mix is cheaper."""
        prices = [kind.usd_per_hour for kind in self._kinds]
        beaten = (single and single.usd_per_hour) or math.inf
        for done in range(_MOST_ROUNDS if prices else 0):
            progress("Mixing GPU types", done / _MOST_ROUNDS)
            solved = cheapest_mix(self._loads, prices, self._limits)
            if not solved or np.dot(solved[0], prices) > beaten - 1e-6:
                break
            shares = self._shares(*solved)
            chosen = [self._passing(share, 1) for share in shares]
            for share, candidate in zip(shares, chosen, strict=True):
                if not candidate:
                    self._learn(share)
            if all(chosen) and (mix := self._confirmed(shares, list(filter(None, chosen)))):
                return replace(mix, saving=1 - mix.usd_per_hour / beaten if single else None)
        return _alone(single) if single else None

    def _shares(self, rentals: list[int], shares: Floats) -> list[_Share]:
        """Shares are whole hundredths, so that what is printed is what was simulated."""
        reached = np.round(shares.cumsum(axis=0) / shares.sum(axis=0), 2)
        rounded = np.diff(reached, axis=0, prepend=0).round(2) + 0.0  # never -0.0
        kinds = np.flatnonzero(rounded.any(axis=1)).tolist()
        seed = self._kinds[0].candidates[0].scenario.seed
        while True:
            takes = [tuple(zip(self._ends, rounded[k].tolist(), strict=True)) for k in kinds]
            owners = assign_services(self._workload, takes, seed)
            counts = np.bincount(owners[self._workload.measured], minlength=len(kinds))
            if counts.all():
                break
            idle = kinds.pop(int(counts.argmin()))  # its neighbour in the draw takes its share
            rounded[kinds[max(int(counts.argmin()) - 1, 0)]] += rounded[idle]
        return [
            _Share(
                k,
                rentals[k] * self._kinds[k].replicas,
                own,
                select_requests(self._workload, owners == n),
            )
            for n, (k, own) in enumerate(zip(kinds, takes, strict=True))
        ]

    def _passing(self, share: _Share, load: float, is_rough: bool = False) -> Candidate | None:
        """A candidate that bears this part of the share's load. A rough trial is a short one."""
        candidates, requests = self._kinds[share.kind].candidates, stratified_sample(share.workload)
        is_generated = not self._traffic.trace
        if is_rough and is_generated:
            requests = requests.excerpt(0, requests.warm_up + _ROUGH_REQUESTS)
        for each in candidates:
            design, targets = each.design.sized(share.replicas), each.scenario.targets
            if trial(design, loaded(requests, load * self._surge_factor), targets)[0]:
                continue
            if is_generated and not is_rough:
                missed, run = trial(design, loaded(requests, load), targets)
                if missed or doubtful_targets(run, targets):
                    continue
            candidates.insert(0, candidates.pop(candidates.index(each)))
            return each
        return None

    def _learn(self, share: _Share) -> None:
        step = first_passing(
            lambda n: bool(self._passing(share, _LIGHTER[n], is_rough=True)),
            0,
            len(_LIGHTER) - 1,
            3,
            2,
        )
        if step is not None:
            self._raise(share, _LIGHTER[step])
        else:  # then it is its longest prompts that are too slow, whatever the load
            longest = max(n for n, (_, taken) in enumerate(share.takes) if taken)
            self._loads[share.kind, longest:] = math.inf

    def _raise(self, share: _Share, borne: float) -> None:
        """All its classes alike, since the slack that queues need is mostly the layout's."""
        loads, taken = self._loads[share.kind], np.array([each for _, each in share.takes])
        rentals = share.replicas / self._kinds[share.kind].replicas
        loads *= max(rentals / borne / (loads[taken > 0] @ taken[taken > 0]), _LEAST_RAISE)

    def _confirmed(self, shares: list[_Share], chosen: list[Candidate]) -> GpuMix | None:
        """As `fleet` runs its scenario."""
        services = []
        for share, candidate in zip(shares, chosen, strict=True):
            kind = self._kinds[share.kind]
            deployment = replace(candidate.scenario.deployment, replicas=share.replicas)
            scenario = replace(candidate.scenario, deployment=deployment, traffic=self._traffic)
            name = f"{kind.offer.device.id}-tp{kind.tp}"
            services.append(Service(name, scenario, takes=share.takes))
        run = run_fleet(fleet := Fleet(tuple(services)))
        members = []
        for share, candidate, own in zip(shares, chosen, run.services, strict=True):
            if own.missed_targets and not run.meets_targets:
                self._raise(share, 1)
            kind, server = self._kinds[share.kind], candidate.design.costs.server
            own_deployment = replace(candidate.scenario.deployment, replicas=share.replicas)
            command = serve_command(server, own_deployment, self._workload.traits, None)
            members.append(
                MixMember(
                    **{key: getattr(own, key) for key in _ALIKE},
                    gpus=own.tp * own.replicas,
                    usd_per_hour=round(kind.usd_per_hour * share.replicas / kind.replicas, 6),
                    request_share=own.requests / self._workload.measured_count,
                    takes=[list(pair) for pair in share.takes],
                    command=command,
                    launch_notes=launch_notes(server, own_deployment),
                    context=server.context,
                    model_context=server.architecture.context,
                )
            )
        if not run.meets_targets:
            return None
        usd_per_hour = round(sum(member.usd_per_hour for member in members), 6)
        scenario_text = fleet_toml(fleet, asdict(run.record))
        return GpuMix(usd_per_hour, None, members, run.met_share, scenario_text)


def _alone(single: PlanOption) -> GpuMix:
    launch = ("command", "launch_notes", "context", "model_context")
    own = {key: getattr(single, key) for key in (*_ALIKE, *launch, "gpus", "usd_per_hour")}
    member = MixMember(**own, request_share=1, takes=[])
    return GpuMix(member.usd_per_hour, 0, [member], single.met_share, single.scenario)
