"""Which GPUs to rent for a model, its traffic and its latency targets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...models.base.errors import InputError, check_range
from ...models.base.progress import Progress, no_progress
from ...models.checkpoints.catalogue import load_model
from ...models.files import StrPath
from ...models.hardware.devices import Device, catalogue, load_device
from ...models.hardware.prices import Price, PriceList
from ...models.llm.architecture import Architecture
from ...models.records.calibration import load_calibration
from ...models.records.results import make_record
from ...models.scenarios.serving import Scenario
from ...models.serving.engines import load_engine
from ...models.traffic.workloads import Traffic, Workload
from ...sim.metrics.summary import context_message, describe_too_long
from ..engines.launch import check_launchable
from ..engines.settings import longest_context
from ..space.engine_settings import CONTEXT_GRAIN
from ..space.layouts import SMALLEST_MEASURED_BUDGET, Layout, LayoutEnumerator
from ..space.search_space import DEFAULT_SPACE, SearchSpace
from .best_first import BestFirstSearch
from .loads import load_of
from .max_rate import MaxRateSearch
from .min_cost import MinCostSearch
from .mix import GpuOffer, MixSearch
from .results import OutOfReach, Plan, PlanOption, Rejection, report_option
from .shortfall import explain_shortfall

_CLOSED_WARM_UP = 500  # requests, at least
_LONGER_CONVERSATION = 1.5  # times the longest of a sample, that lasting traffic may bring


def plan_serving(
    scenario: Scenario,
    gpu_names: Sequence[str] = (),
    tps: Sequence[int] = (),
    gpus: int | None = None,
    spare: int = 0,
    prices: StrPath | None = None,
    top: int = 3,
    space: SearchSpace = DEFAULT_SPACE,
    progress: Progress = no_progress,
    available: Mapping[str, int] | None = None,
    mix: bool = False,
) -> Plan:
    """The cheapest deployments; or with `gpus` and no load, those that take the most."""
    check_range("gpus", gpus, 1, 100_000)
    check_range("spare", spare, 0, 1000)
    check_range("top", top, 1, 100)
    traffic, targets = scenario.traffic, scenario.targets
    if callable(scenario.deployment.router):
        raise InputError("router is a function, which no command could start. Use `simulate`.")
    if not targets.limits_s():
        raise InputError("No target is given. Add --ttft 2s, --tpot 50ms or both.")
    finds_max_rate = gpus is not None and not (traffic.rate or traffic.concurrency)
    if not (finds_max_rate or traffic.trace or traffic.rate or traffic.concurrency):
        raise InputError(
            "The load is not given. Add --rate R, or --gpus N to ask what N GPUs take."
        )
    if mix and (finds_max_rate or traffic.concurrency or spare):
        raise InputError(
            "--mix splits a rate among GPU types, with no spares. Give --rate, and drop "
            "--concurrency and --spare."
        )
    model, calibration = load_model(scenario.model), load_calibration(scenario.calibration)
    model.require_decoder()
    check_launchable(model, scenario.deployment)
    defaults = [device.id for device in catalogue().values() if device.plan_default]
    devices = _devices(gpu_names or [*defaults, *(available or ())])
    most_gpus = _available(available or {}, devices)
    price_list = PriceList(prices, tuple(device.id for device in devices.values()))

    if finds_max_rate:  # any rate will do, since the search sets its own
        scenario = replace(scenario, traffic=replace(traffic, rate=1))
    if traffic.trace and traffic.concurrency:  # so that it is not sized for the instant it starts
        scenario = replace(scenario, traffic=replace(traffic, warm_up=_CLOSED_WARM_UP))
    load = load_of(scenario, is_exact=finds_max_rate)
    workload = load.workload
    if mix and not workload.rate_per_s:
        raise InputError("--mix needs a rate, and these requests all arrive at once. Drop it.")
    context, warnings = _needed_context(model, scenario, workload)
    deployment = replace(scenario.deployment, replicas=spare + 1, spare=spare)
    engine = load_engine(deployment.engine, deployment.engine_version)
    scenario = replace(scenario, deployment=replace(deployment, engine_version=engine.version))

    enumerator = LayoutEnumerator(model, calibration, scenario, workload, context, space)
    layouts, offers = [], []
    for name, device in devices.items():
        price, most = price_list.of(device), most_gpus.get(device.id)
        if most is not None and most <= spare:
            layouts.append(Layout(device, 0, None, fault=f"has only {most} available"))
            continue
        if price is None and not finds_max_rate:
            if len(devices) == 1:
                raise InputError(
                    f"{device.id} has no price. Give one in a CSV file, with --prices."
                )
            layouts.append(Layout(device, 0, None, fault="has no price; give one with --prices"))
            continue
        degrees = _degrees(
            model, scenario, device, price, tps, min(filter(None, (gpus, most)), default=None)
        )
        offers.append(GpuOffer(name, device, degrees, price, most))
        found = enumerator.layouts(name, device, degrees, price)
        layouts += [replace(layout, most_gpus=most) for layout in found]
    if not layouts:
        most = max(device.gpus_per_node for device in devices.values())
        raise InputError(
            f"--tp {min(tps)} exceeds --gpus, or a node, which has at most {most} GPUs. Lower it."
        )
    viable = [layout for layout in layouts if layout.candidates]
    search = (MaxRateSearch if finds_max_rate else MinCostSearch)(scenario, calibration, load, gpus)
    options = [report_option(f, calibration, progress) for f in search.run(viable, top, progress)]

    def enumerator_for(requests: Workload) -> LayoutEnumerator:
        own = context
        if requests.input_tokens.max() < workload.input_tokens.max():  # it takes short prompts only
            outputs = max(requests.output_tokens.max(), traffic.longest("output_tokens"))
            own = min(context, _rounded_up(requests.input_tokens.max() + outputs))
        together = replace(space, disaggregate=False)
        return LayoutEnumerator(model, calibration, scenario, requests, own, together)

    mixed = None
    if mix:
        mixed = MixSearch(enumerator_for, load, offers, gpus).run(
            next(iter(options), None), progress
        )
    out_of_reach: list[OutOfReach] = []
    message = None
    if not options:
        out_of_reach, message = explain_shortfall(layouts, search, load, finds_max_rate)
        message += " No mix of GPU types was found to meet the targets either." * (
            mix and not mixed
        )
    warnings += _budget_warnings(options, search)
    chosen = {(option.gpu, option.tp) for option in options}
    dates = sorted({o.record.price_date for o in options if o.record.price_date})
    return Plan(
        model=model.name,
        traffic=_traffic_text(scenario, workload, finds_max_rate),
        targets_ms={name: limit_s * 1e3 for name, limit_s in targets.limits_s().items()},
        percentile=targets.percentile,
        cautious=scenario.cautious,
        ranked_by="rate" if finds_max_rate else "cost",
        options=options,
        frontier=None,
        mix=mixed,
        rejected=_losses(
            [la for la in layouts if (la.device.id, la.tp) not in chosen],
            search,
            targets.limits_s(),
        ),
        out_of_reach=out_of_reach,
        message=message,
        warnings=[*model.caveats, *workload.notes, *warnings],
        record=replace(
            make_record(calibration, engine, seed=scenario.seed),
            price_date=", ".join(dates) or None,
        ),
    )


def _devices(names: Sequence[str]) -> dict[str, Device]:
    """Under the name that a scenario should keep: the id, or the path of the user's file."""
    devices: dict[str, Device] = {}
    for name in names:
        for spelling in catalogue() if name == "all" else [name]:
            device = load_device(spelling)
            if twin := next((d for d in devices.values() if d.id == device.id), None):
                if twin != device:
                    raise InputError(f"--gpu {name}: two GPUs are called {twin.id}. Change its id.")
                continue
            devices[device.id if catalogue().get(device.id) == device else spelling] = device
    return devices


def _available(given: Mapping[str, int], devices: dict[str, Device]) -> dict[str, int]:
    """By id."""
    counts = {load_device(name).id: count for name, count in given.items()}
    for name, count in counts.items():
        check_range("available", count, 0, 100_000)
        if all(device.id != name for device in devices.values()):
            raise InputError(f"--available names {name}, which no --gpu does. Add --gpu {name}.")
    return counts


def _rounded_up(tokens: float) -> int:
    return math.ceil(tokens / CONTEXT_GRAIN) * CONTEXT_GRAIN


def _longest_request(traffic: Traffic, workload: Workload) -> float:
    """In tokens. Generated traffic goes on, so in time it reaches the limits of its lengths."""
    seen = float(workload.total_tokens.max())
    if traffic.trace:
        return seen
    if (traffic.shared.turns or 1) > 1:
        return _LONGER_CONVERSATION * seen
    return max(seen, traffic.longest("input_tokens") + traffic.longest("output_tokens"))


def _needed_context(
    model: Architecture, scenario: Scenario, workload: Workload
) -> tuple[int, list[str]]:
    """The context that a layout must have room for, and a warning if it rejects some requests."""
    rounded = _rounded_up(_longest_request(scenario.traffic, workload))
    context = scenario.deployment.context or min(rounded, model.context or rounded)
    count, _ = describe_too_long(workload, context)
    if not count:
        return context, []
    message = context_message(workload, model.name, context, longest_context(model))
    if count > scenario.targets.allowed_misses(workload.measured_count):
        raise InputError(message)
    return context, [message]


def _degrees(
    model: Architecture,
    scenario: Scenario,
    device: Device,
    price: Price | None,
    asked: Sequence[int],
    gpus: int | None,
) -> list[int]:
    """A replica stays inside a node, so that one command starts it."""
    node = min(device.gpus_per_node, price.gpus if price and price.gpus > 1 else math.inf)
    each = (gpus or math.inf) / (scenario.deployment.spare + 1)
    if each < 1:
        raise InputError(
            f"--spare {scenario.deployment.spare} leaves none of --gpus {gpus} running. Lower it."
        )
    for tp in asked:
        check_range("tp", tp, 1, 256)
        model.check_parallel(replace(scenario.deployment.parallel, tp=tp))
    usable = asked or [2**power for power in range(9) if model.splits_over(2**power)]
    return [tp for tp in dict.fromkeys(usable) if tp <= min(node, each)]


def _budget_warnings(options: list[PlanOption], search: BestFirstSearch) -> list[str]:
    """Says so if an option's token budget is smaller than any measured run's, and what it buys."""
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


def _losses(
    layouts: list[Layout], search: BestFirstSearch, limits_s: dict[str, float]
) -> list[Rejection]:
    """Nearest misses first: those that ran, those too slow even alone, those too small."""

    def slowness(layout: Layout) -> float:
        unloaded_s = layout.unloaded_s or {}
        return max((unloaded_s[name] / limits_s[name] for name in unloaded_s), default=math.inf)

    def standing(layout: Layout) -> tuple[float, str]:
        return search.losses.get((layout.device.id, layout.tp), (math.inf, layout.fault))

    ordered = sorted(layouts, key=lambda la: (standing(la)[0], slowness(la), -la.tp))
    return [Rejection(la.device.id, la.tp or None, standing(la)[1]) for la in ordered]


def _traffic_text(scenario: Scenario, workload: Workload, finds_max_rate: bool) -> str:
    inputs = workload.input_tokens[workload.measured].mean()
    outputs = workload.output_tokens[workload.measured].mean()
    traffic = scenario.traffic
    if not traffic.trace:  # a sample's means differ a little from those that were asked for
        outputs = traffic.mean("output_tokens")
        inputs = inputs if traffic.shared.turns else traffic.mean("input_tokens")
    load = ""
    if workload.concurrency:
        load = f" from {_counted(workload.concurrency, 'client')}"
    elif workload.rate_per_s and not finds_max_rate:
        load = f" at {workload.rate_per_s:,.4g}/s"
    lengths = f"mean {inputs:,.0f} tokens in and {outputs:,.0f} out"
    if not traffic.trace:
        return f"lasting traffic{load}, {lengths}"
    repeated = ", repeated" if traffic.is_open_ended else ""
    return f"{_counted(workload.measured_count, 'request')}{repeated}{load}, {lengths}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
