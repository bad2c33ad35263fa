"""Finds the cheapest mix of GPU types, each of which takes the prompt lengths that suit it.

Requests fall into classes by prompt length. An integer program starts from the load that the fluid
model gives for each class on each layout. Each member that it chooses is simulated on its share of
the requests. If one misses, its loads are raised to match what it was seen to bear, and the program
is solved again.
"""

import math
from dataclasses import asdict, fields, replace
from typing import Any, NamedTuple

import numpy as np

from ...models.base.ops import Floats
from ...models.base.progress import Progress
from ...models.base.units import round_up
from ...models.hardware.bills import Rental, billed
from ...models.hardware.mig import setup_notes
from ...models.hardware.prices import Price, whole_nodes
from ...models.scenarios.fleet import Fleet, Service, TrafficShares, fleet_toml
from ...models.scenarios.fleet_traffic import assign_services, select_requests
from ...models.traffic.workloads import Workload
from ...sim.serving.fluid import MeanRequest, cacheable_tokens, capacity
from ..engines.launch import launch_notes, serve_command
from ..screen.screening import Screen
from ..search import first_passing
from ..space.candidates import Candidate, rentable
from ..space.engine_settings import CONTEXT_STEP
from ..space.search_space import GpuOffer, Layout
from ..trials.margins import marginal_targets
from ..trials.sampling import scale_load, stratified_sample
from ..trials.trial import quick_trial
from .mix_ilp import GpuLimit, cheapest_mix
from .question import Question
from .results import GpuMix, MixMember, PlanOption

_CLASS_QUANTILES = (0.25, 0.5, 0.7, 0.85, 0.95, 1)  # Classes end at these prompt lengths.
_LIGHTER_LOADS = (0.95, 0.9, 0.84, 0.77, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1)
_MIN_RAISE = 1.03  # A miss raises a layout's loads by at least this factor, so that rounds end.
_MAX_ROUNDS = 60
_ROUGH_REQUESTS = 2000


class _Rental(NamedTuple):
    """The smallest unit in which a layout is rented: an instance, or else one replica."""

    offer: GpuOffer
    candidates: list[Candidate]  # They differ in their batch limits.
    gpus: int  # of one replica
    replicas: int
    price: Price
    units: int  # of what that price rents

    @property
    def usd_per_hour(self) -> float:
        """The cost of one such unit."""
        return Rental(self.price, self.units).usd_per_hour


class _Assignment(NamedTuple):
    """The replicas that the program gave one layout, and the requests that they take."""

    row: int  # This is the layout's place in the program.
    replicas: int
    takes: TrafficShares
    workload: Workload


class MixSearch:
    """Searches the mixes of a question's GPU types and tensor-parallel sizes."""

    def __init__(self, question: Question) -> None:
        self._question = question
        self._settings = question.settings
        space = question.space
        load = question.load
        # A member is one pool of replicas, each inside a node, and split in no way that the user
        # did not name.
        named = space.degrees
        layouts = [
            layout
            for layout in question.layouts
            if layout.gpus <= layout.offer.device.gpus_per_node
            and all(
                n == 1 or getattr(named, k) for k, n in vars(layout.parallel).items() if k != "tp"
            )
        ]
        prompts = load.workload.input_tokens[load.workload.measured]
        ends = np.quantile(prompts, _CLASS_QUANTILES, method="lower")
        self._class_ends: list[int] = np.unique(ends).tolist()
        self._rentals, self._loads = self._fluid_loads(layouts)
        # By Little's law, a request takes as long as a full batch takes to turn over.
        own = (rental.candidates[-1] for rental in self._rentals)
        capacities = [each.reliability.capacities(each.design)[0] for each in own]
        service_s = max((each.batch_size / each.rate_per_s for each in capacities), default=0)
        self._traffic, self._workload = load.fixed_sample(service_s)
        self._surge_factor = load.surge_factor
        sizes = [rental.gpus * rental.replicas for rental in self._rentals]
        self._limits = [GpuLimit(sizes, space.gpus)] if space.gpus else []
        for offer in {each.offer.name: each.offer for each in layouts}.values():
            if offer.available_gpus:
                uses = [each.gpus * each.replicas * (each.offer is offer) for each in self._rentals]
                self._limits.append(GpuLimit(uses, offer.available_gpus))

    def _screened(self, requests: Workload, layouts: list[Layout]) -> list[Candidate]:
        """Screens layouts for a part of the traffic.

        A member that takes only short prompts needs only a short context.
        """
        settings = self._settings
        context = settings.context
        if (prompt := int(requests.input_tokens.max())) < settings.workload.input_tokens.max():
            endless = settings.scenario.traffic.longest("output_tokens")
            output = math.ceil(max(requests.output_tokens.max(), endless))
            context = min(context, round_up(prompt + output, CONTEXT_STEP))
        settings = replace(settings, workload=requests, context=context)
        space = replace(self._question.space, disaggregate=False)
        screen = Screen(settings, space, self._question.pricer, requests.rate_per_s)
        return rentable(screen.run(layouts).candidates)

    def _fluid_loads(self, layouts: list[Layout]) -> tuple[list[_Rental], Floats]:
        """Returns the layouts that can serve some class, and each class's load on each of them.

        A layout that is too small or too slow for the longest prompts is tried on shorter ones.
        """
        workload = self._settings.workload
        tpot_s = self._settings.scenario.targets.tpot
        count = len(self._class_ends)
        classes = np.searchsorted(self._class_ends[:-1], workload.input_tokens)
        parts = [select_requests(workload, classes == each) for each in range(count)]
        means = [MeanRequest.of(part, 2**62, cacheable_tokens(part)) for part in parts]
        rates_per_s = [(workload.rate_per_s or 0) * len(part) / len(workload) for part in parts]
        rentals = []
        loads = []
        unplaced = list(layouts)
        for served in range(count, 0, -1):
            candidates = self._screened(select_requests(workload, classes < served), unplaced)
            for layout in list(unplaced):
                offer = layout.offer
                own = (each for each in candidates if each.layout.key == layout.key)
                found = [c for c in own if not (c.is_dominated or c.is_unchecked or c.fault)]
                if not (found and offer.price):
                    continue
                found.sort(key=lambda each: not each.main.is_paced)  # Its own limits come last.
                unplaced.remove(layout)
                most = [capacity(found[-1].design, mean, tpot_s)[0] for mean in means[:served]]
                for rental in _rentals(found):
                    rentals.append(rental)
                    busy = np.divide(rates_per_s[:served], most) / rental.replicas
                    loads.append([*busy, *[math.inf] * (count - served)])
        return rentals, np.array(loads)

    def run(self, single: PlanOption | None, progress: Progress) -> GpuMix | None:
        """Returns the cheapest mix that holds, or the best `single` type if none is cheaper."""
        prices = [rental.usd_per_hour for rental in self._rentals]
        to_beat = (single and single.usd_per_hour) or math.inf
        for done in range(_MAX_ROUNDS if prices else 0):
            progress("Mixing GPU types", done / _MAX_ROUNDS)
            solved = cheapest_mix(self._loads, prices, self._limits)
            if not solved or np.dot(solved[0], prices) > to_beat - 1e-6:
                break
            assignments = self._assign(*solved)
            failing = [each for each in assignments if not self._passes(each, 1)]
            for assignment in failing:
                self._learn_from_miss(assignment)
            if not failing and (mix := self._confirm(assignments)):
                return replace(mix, saving=1 - mix.usd_per_hour / to_beat if single else None)
        if not single:
            return None
        member = _member(single, request_share=1, takes=[])
        return GpuMix(member.usd_per_hour, 0, [member], single.met_share, single.scenario)

    def _assign(self, counts: list[int], shares: Floats) -> list[_Assignment]:
        """Deals out the requests. Shares are whole hundredths, as they are printed."""
        cumulative = np.round(shares.cumsum(axis=0) / shares.sum(axis=0), 2)
        rounded = np.diff(cumulative, axis=0, prepend=0).round(2) + 0.0  # Adding 0 removes -0.0.
        rows = np.flatnonzero(rounded.any(axis=1)).tolist()
        while True:
            takes = [tuple(zip(self._class_ends, rounded[r].tolist(), strict=True)) for r in rows]
            owners = assign_services(self._workload, takes, self._settings.scenario.seed)
            requests = np.bincount(owners[self._workload.measured], minlength=len(rows))
            if requests.all():
                break
            idle = int(requests.argmin())  # A member with no request gives its share to another.
            share = rounded[rows.pop(idle)]
            rounded[rows[max(idle - 1, 0)]] += share
        return [
            _Assignment(
                row,
                counts[row] * self._rentals[row].replicas,
                takes[place],
                select_requests(self._workload, owners == place),
            )
            for place, row in enumerate(rows)
        ]

    def _passes(self, assignment: _Assignment, load: float, is_rough: bool = False) -> bool:
        """Whether some candidate bears `load` times its requests. That one moves to the front."""
        candidates = self._rentals[assignment.row].candidates
        requests = stratified_sample(assignment.workload)
        targets = self._settings.scenario.targets
        is_generated = not self._traffic.trace
        if is_rough and is_generated:
            requests = requests.excerpt(0, requests.warm_up + _ROUGH_REQUESTS)
        for place, candidate in enumerate(candidates):
            design = candidate.design.sized(assignment.replicas)
            if quick_trial(design, scale_load(requests, load * self._surge_factor), targets).missed:
                continue
            if is_generated and not is_rough:
                trial = quick_trial(design, scale_load(requests, load), targets)
                if trial.missed or marginal_targets(trial.run, targets):
                    continue
            candidates.insert(0, candidates.pop(place))
            return True
        return False

    def _learn_from_miss(self, assignment: _Assignment) -> None:
        """Finds how much of its load a member bears, and corrects the program's loads."""

        def passes(place: int) -> bool:
            return self._passes(assignment, _LIGHTER_LOADS[place], is_rough=True)

        place = first_passing(passes, 0, len(_LIGHTER_LOADS) - 1, guess=3, stride=2)
        if place is not None:
            self._raise_loads(assignment, _LIGHTER_LOADS[place])
        else:  # Its longest prompts are too slow, whatever the load.
            longest = max(n for n, (_, share) in enumerate(assignment.takes) if share)
            self._loads[assignment.row, longest:] = math.inf

    def _raise_loads(self, assignment: _Assignment, borne: float) -> None:
        """Raises all classes alike, since the slack that queues need depends on the layout."""
        loads = self._loads[assignment.row]
        taken = np.array([share for _, share in assignment.takes])
        count = assignment.replicas / self._rentals[assignment.row].replicas
        loads *= max(count / borne / (loads[taken > 0] @ taken[taken > 0]), _MIN_RAISE)

    def _confirm(self, assignments: list[_Assignment]) -> GpuMix | None:
        """Runs all members together, as `roofcast fleet` would run the saved scenario."""
        from ...sim.fleet.summary import run_fleet  # It loads SimPy, which other plans do without.

        services: list[Service] = []
        for row, replicas, takes, _ in assignments:
            rental = self._rentals[row]
            scenario = replace(
                self._settings.scenario,
                deployment=replace(rental.candidates[0].deployment, replicas=replicas),
                traffic=self._traffic,
                price=rental.price,
            )
            name = f"{rental.offer.device.id}-tp{rental.gpus}"
            if any(service.name == name for service in services):
                name += f"-{len(services) + 1}"
            services.append(Service(name, scenario, takes=takes))
        fleet = Fleet(tuple(services))
        run = run_fleet(fleet)
        members = []
        for assignment, service, result in zip(assignments, services, run.services, strict=True):
            if result.missed_targets and not run.meets_targets:
                self._raise_loads(assignment, 1)
            rental = self._rentals[assignment.row]
            config = rental.candidates[0].design.config
            deployment = service.scenario.deployment
            rented = Rental(rental.price, rental.units * assignment.replicas // rental.replicas)
            member = _member(
                result,
                **billed(rented),
                gpus=rental.gpus * result.replicas,
                usd_per_hour=rented.usd_per_hour,
                request_share=result.requests / self._workload.measured_count,
                takes=list(map(list, assignment.takes)),
                command=serve_command(config, deployment, self._workload.traits, None),
                launch_notes=[*launch_notes(config, deployment), *setup_notes(config.device)],
                context=config.context,
                model_context=config.architecture.context,
            )
            members.append(member)
        if not run.meets_targets:
            return None
        usd_per_hour = round(sum(member.usd_per_hour for member in members), 6)
        return GpuMix(
            usd_per_hour, None, members, run.met_share, fleet_toml(fleet, asdict(run.record))
        )


def _rentals(candidates: list[Candidate]) -> list[_Rental]:
    """Lists the units in which one layout is worth renting, which no smaller one beats."""
    offer, gpus = candidates[0].layout.offer, candidates[0].layout.gpus
    found: list[_Rental] = []
    for price in sorted(offer.prices, key=lambda each: (each.gpus, each.usd_per_hour)):
        replicas = max(price.gpus // gpus, 1)
        if price.instance:
            replicas = int(min(each.layout.held_by(price) for each in candidates))
        if not replicas:
            continue
        units = whole_nodes(price.gpus, (gpus, replicas))
        rental = _Rental(offer, list(candidates), gpus, replicas, price, units)
        smaller = (math.ceil(replicas / each.replicas) * each.usd_per_hour for each in found)
        if rental.usd_per_hour < min(smaller, default=math.inf) - 1e-3:
            found.append(rental)
    return found


def _member(result: object, **given: Any) -> MixMember:
    """Makes a member from `given`, and takes its other fields from a simulation's result."""
    values = vars(result) | given
    return MixMember(**{f.name: values[f.name] for f in fields(MixMember) if f.name in values})
