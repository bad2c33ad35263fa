"""Answers `roofcast plan`: which GPUs to rent for a model, its traffic and its latency targets."""

import math
from dataclasses import replace

from ...models.base.errors import InputError, check_range
from ...models.base.progress import Progress, no_progress, with_progress
from ...models.base.settings import with_options
from ...models.base.units import plural
from ...models.checkpoints.catalogue import load_model
from ...models.records.calibration import load_calibration
from ...models.records.results import make_record
from ...models.scenarios.serving import MIDDLE_CONFIDENCE, Scenario
from ...models.serving.engines import load_engine
from ...models.traffic.workloads import Traffic, Workload
from ...sim.serving.design_point import TrafficShape
from ..engines.refusals import check_launchable
from ..search import first_passing
from ..space.candidates import Layout
from ..space.engine_settings import EngineSettings, needed_context
from ..space.layouts import LayoutEnumerator
from ..space.pacing import SMALLEST_MEASURED_BUDGET
from ..space.search_space import GpuOffer, SearchSpace
from ..trials.loads import GeneratedLoad, TraceLoad
from .best_first import BestFirstSearch
from .finalists import plan_measurement, ranked_against, report_option
from .max_rate import MaxRateSearch
from .min_cost import MinCostSearch
from .mix import MixSearch
from .results import OutOfReach, Plan, PlanOption, Rejection
from .shortfall import explain_shortfall

_CLOSED_LOOP_WARM_UP = 500  # These requests keep a plan from being sized for the instant it starts.
_FRONTIER_FACTORS = (1 / 4, 1 / 3, 1 / 2, 3 / 4, 1, 3 / 2, 2, 4)  # These multiply the targets.
_LOWER_CONFIDENCES = (99, *range(95, int(MIDDLE_CONFIDENCE) - 1, -5))


def plan_serving(
    scenario: Scenario,
    space: SearchSpace,
    top: int,
    mix: bool = False,
    progress: Progress = no_progress,
    advises: bool = True,
) -> Plan:
    """Finds the cheapest deployments or, given --gpus and no load, those that serve the most.

    With `advises`, it also says what to measure or, with no option, what confidence would give one.
    """
    spare = space.spare
    check_range("top", top, 1, 100)
    traffic = scenario.traffic
    has_load = bool(traffic.rate or traffic.concurrency)
    finds_max_rate = space.gpus is not None and not has_load
    if callable(scenario.deployment.router):
        raise InputError("router is a function, which no command could start. Use `simulate`.")
    if not (limits_s := scenario.targets.limits_s()):
        raise InputError("No target is given. Add --ttft 2s, --tpot 50ms or both.")
    if not (finds_max_rate or traffic.trace or has_load):
        raise InputError(
            "The load is not given. Add --rate R, or --gpus N to ask what N GPUs take."
        )
    if mix and (finds_max_rate or traffic.concurrency or spare):
        raise InputError(
            "--mix splits a rate among GPU types, with no spares. Give --rate, and drop "
            "--concurrency and --spare."
        )
    model = load_model(scenario.model)
    calibration = load_calibration(scenario.calibration)
    model.require_decoder()
    check_launchable(model, scenario.deployment)
    offers = space.offers()
    engine = load_engine(scenario.deployment.engine, scenario.deployment.engine_version)
    scenario = with_options(
        scenario, replicas=spare + 1, spare=spare, engine_version=engine.version
    )

    # The load is the traffic that each design must carry.
    if finds_max_rate:  # Any rate will do, since the search sets its own.
        scenario = with_options(scenario, rate=1)
    if traffic.trace and traffic.concurrency:
        scenario = with_options(scenario, warm_up=_CLOSED_LOOP_WARM_UP)
    load = TraceLoad(scenario) if traffic.trace else GeneratedLoad(scenario, finds_max_rate)
    workload = load.workload
    if mix and not workload.rate_per_s:
        raise InputError("--mix needs a rate, and these requests all arrive at once. Drop it.")
    context, warnings = needed_context(model, scenario, workload)

    # The space is every layout that would start on each GPU type.
    shape = TrafficShape(scenario, load.source)
    settings = EngineSettings(model, calibration, scenario, workload, context, shape)
    layouts = _layouts(settings, space, offers, finds_max_rate)
    if not layouts:
        most = max(offer.device.gpus_per_node for offer in offers)
        raise InputError(
            f"--tp {min(space.tps)} exceeds --gpus, or a node, which has at most {most} GPUs. "
            "Lower it."
        )

    # The search simulates the candidates that could win.
    search = (MaxRateSearch if finds_max_rate else MinCostSearch)(load, space)
    finalists = search.run([layout for layout in layouts if layout.candidates], top, progress)
    options: list[PlanOption] = []
    likely = replace(settings, scenario=scenario.at_confidence(MIDDLE_CONFIDENCE))
    at_middle = LayoutEnumerator(likely, space)
    for finalist in with_progress(finalists, "Sizing for the middle", progress):
        middle = search.middle_size(finalist, at_middle, is_rough=bool(options))
        option = report_option(finalist, middle, load, progress)
        options.append(ranked_against(option, options[0]) if options else option)
    mixed = None
    if mix:
        single = options[0] if options else None
        mixed = MixSearch(settings, space, load, layouts).run(single, progress)
    out_of_reach: list[OutOfReach] = []
    message = highest_confidence = None
    if not options:
        out_of_reach, message = explain_shortfall(layouts, search, finds_max_rate)
        if mix and not mixed:
            message += " No mix of GPU types was found to meet the targets either."
        if advises and not mixed:
            highest_confidence = _highest_confidence(settings, search, layouts, progress)
        if highest_confidence:
            message = (
                f"No option meets the targets with a chance of {scenario.confidence_percent:g}%, "
                f"but one does with {highest_confidence:g}%: plan with --confidence "
                f"{highest_confidence:g} to see it, and the benchmark that would make it surer. "
                f"At {scenario.confidence_percent:g}%: {message}"
            )
    price_dates = sorted(set(filter(None, (option.record.price_date for option in options))))
    record = make_record(calibration, engine, seed=scenario.seed)
    return Plan(
        model=model.name,
        traffic=_traffic_text(scenario.traffic, workload, finds_max_rate),
        targets_ms={name: limit_s * 1e3 for name, limit_s in limits_s.items()},
        percentile=scenario.targets.percentile,
        confidence=scenario.confidence_percent,
        cautious=scenario.chance > 0.5,
        ranked_by="rate" if finds_max_rate else "cost",
        options=options,
        measurement=plan_measurement(options[0]) if options and advises else None,
        frontier=None,
        mix=mixed,
        rejected=_rejections(layouts, options, search),
        out_of_reach=out_of_reach,
        message=message,
        highest_confidence=highest_confidence,
        warnings=[*model.caveats, *workload.notes, *warnings, *_budget_warnings(options, search)],
        record=replace(record, price_date=", ".join(price_dates) or None),
    )


def _layouts(
    settings: EngineSettings, space: SearchSpace, offers: list[GpuOffer], finds_max_rate: bool
) -> list[Layout]:
    enumerator = LayoutEnumerator(settings, space)
    layouts = []
    for offer in offers:
        if offer.available_gpus is not None and offer.available_gpus <= space.spare:
            layouts.append(Layout(offer, 0, fault=f"has only {offer.available_gpus} available"))
        elif offer.price or finds_max_rate:
            sizes = space.tensor_parallel_sizes(offer, settings.model, settings.scenario.deployment)
            layouts += enumerator.layouts(offer, sizes)
        elif len(offers) > 1:
            layouts.append(Layout(offer, 0, fault="has no price; give one with --prices"))
        else:
            raise InputError(
                f"{offer.device.id} has no price. Give one in a CSV file, with --prices."
            )
    return layouts


def _highest_confidence(
    settings: EngineSettings, failed: BestFirstSearch, layouts: list[Layout], progress: Progress
) -> float | None:
    """Returns the highest round confidence, down to the middle, at which some option exists."""
    scenario = settings.scenario
    lower = [percent for percent in _LOWER_CONFIDENCES if percent < scenario.confidence_percent]
    offers = list({each.offer.name: each.offer for each in layouts if each.tp}.values())

    def has_option(place: int) -> bool:
        progress(f"Trying a confidence of {lower[place]}%", 1 - place / len(lower))
        other = replace(settings, scenario=scenario.at_confidence(lower[place]))
        found = _layouts(other, failed.space, offers, finds_max_rate=True)
        viable = [layout for layout in found if layout.candidates]
        if type(failed)(failed.load, failed.space).best_size(viable) is None:
            return False
        # A GPU type that is too slow at one confidence is so at all higher ones.
        offers[:] = {layout.offer.name: layout.offer for layout in viable}.values()
        return True

    last = len(lower) - 1
    place = first_passing(has_option, 0, last, guess=last, stride=len(lower) // 2 + 1)
    return None if place is None else lower[place]


def with_frontier(plan: Plan, scenario: Scenario, space: SearchSpace, progress: Progress) -> Plan:
    """Adds the Pareto frontier: from tight targets to loose, each option that beats all before."""

    def score(option: PlanOption) -> float:
        return -option.request_rate_per_s if plan.ranked_by == "rate" else option.usd_per_hour or 0

    frontier: list[PlanOption] = []
    for factor in with_progress(_FRONTIER_FACTORS, "Tracing the frontier", progress):
        targets = {name: limit_s * factor for name, limit_s in scenario.targets.limits_s().items()}
        scaled = with_options(scenario, **targets)
        options = (plan if factor == 1 else plan_serving(scaled, space, 1, advises=False)).options
        if options and (not frontier or score(options[0]) < score(frontier[-1])):
            frontier.append(options[0])
    return replace(plan, frontier=frontier)


def _budget_warnings(options: list[PlanOption], search: BestFirstSearch) -> list[str]:
    """Warns of a token budget that had to be raised, or that is smaller than any measured run's."""
    given = search.load.scenario.deployment.max_batched_tokens or math.inf
    if options and options[0].max_batched_tokens > given:
        return [
            f"This engine runs each prompt whole, and refuses a token budget below its context. So "
            f"--max-batched-tokens {given} was raised to {options[0].max_batched_tokens}."
        ]
    budget = min((option.max_batched_tokens for option in options), default=math.inf)
    if budget >= SMALLEST_MEASURED_BUDGET:
        return []
    warning = (
        f"No measured run has a token budget below {SMALLEST_MEASURED_BUDGET:,}, so the budget of "
        f"{budget} is unchecked."
    )
    if search.best_checked:
        warning += f" With {SMALLEST_MEASURED_BUDGET:,} or more, {search.best_checked}."
    return [warning]


def _rejections(
    layouts: list[Layout], options: list[PlanOption], search: BestFirstSearch
) -> list[Rejection]:
    """Says why the other layouts lost: first those that ran, then the slow, then the too small."""
    limits_s = search.load.targets.limits_s()
    chosen = {(option.gpu, option.tp) for option in options}
    ranked = []
    for layout in layouts:
        if layout.key not in chosen:
            score, reason = search.standings.get(layout.key, (math.inf, layout.fault))
            ratios = (time_s / limits_s[name] for name, time_s in (layout.unloaded_s or {}).items())
            rank = score, max(ratios, default=math.inf), -layout.tp
            ranked.append((rank, Rejection(layout.offer.device.id, layout.tp or None, reason)))
    return [rejection for _, rejection in sorted(ranked, key=lambda pair: pair[0])]


def _traffic_text(traffic: Traffic, workload: Workload, finds_max_rate: bool) -> str:
    """Describes the traffic that was planned for, in one phrase."""
    inputs = workload.input_tokens[workload.measured].mean()
    outputs = workload.output_tokens[workload.measured].mean()
    if traffic.trace:
        text = plural(workload.measured_count, "request")
        text += ", repeated" if traffic.is_open_ended else ""
    else:  # A sample's means differ a little from those that were asked for.
        text = "steady-state traffic"
        outputs = traffic.mean("output_tokens")
        inputs = inputs if traffic.shared.turns else traffic.mean("input_tokens")
    if workload.concurrency:
        text += f" from {plural(workload.concurrency, 'client')}"
    elif workload.rate_per_s and not finds_max_rate:
        text += f" at {workload.rate_per_s:,.4g}/s"
    return f"{text}, mean {inputs:,.0f} tokens in and {outputs:,.0f} out"
