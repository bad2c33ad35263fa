"""Planning, simulating and estimating a serving deployment, and sharing GPUs among several."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Annotated, Unpack

import roofcast
from roofcast._command import (
    CalibrationFile,
    Clouds,
    Configs,
    GemmTile,
    ModelOrConfig,
    Prices,
    Report,
    ScenarioFile,
    Sensitivity,
    Spot,
    cloud_names,
    command,
    command_text,
    configured,
    listed,
    output_file,
)
from roofcast._option_types import EstimateOptions, PlanOptions, SimulateOptions
from roofcast.models.base.errors import InputError, check_range, flag
from roofcast.models.base.settings import Option, build, declared_options, options_for, text
from roofcast.models.base.units import MOST_TOKENS, count, number, tile
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.files import StrPath, path_text, write_text
from roofcast.models.records.calibration import load_calibration
from roofcast.models.scenarios.examples import scenario_path
from roofcast.models.scenarios.fleet_options import FLEET_OPTIONS
from roofcast.models.scenarios.options import parse_options
from roofcast.models.scenarios.paths import write_scenario
from roofcast.models.scenarios.serving import (
    SERVING_OPTIONS,
    Scenario,
    Targets,
    read_scenario,
    saved_price,
    scenario_from_options,
)
from roofcast.models.serving.deployment import Deployment
from roofcast.models.serving.resolve import resolve
from roofcast.models.traffic.recorded import MOST_REQUESTS
from roofcast.models.traffic.workloads import Traffic
from roofcast.reports.progress import progress_bar

_PLAN_OPTIONS = declared_options(Traffic, Targets) | options_for("plan", Scenario)
del _PLAN_OPTIONS["warm_up"]  # a plan sizes its own
_NEED_TARGETS = ("spare", "mix", "frontier", "api_price", "reserved_discount", "save", "emit")
_COMMON = ("workload", "trace", "input_tokens", "output_tokens", "rate", "ttft", "tpot", "gpu")

_Available = Mapping[str, int] | Sequence[str]
_Disaggregate = Annotated[
    bool, Option(None, "Also try separate prefill and decode pools. Default: on.")
]
_Emit = Annotated[
    str | None,
    Option(
        "TARGET",
        "Write the files that run it, for kubernetes, compose, dynamo or llm-d.",
        text,
        choices=("kubernetes", "compose", "dynamo", "llm-d"),
    ),
]
_Out = Annotated[
    StrPath | None,
    Option("DIR", "The folder for the files of --emit.", lambda _, given: path_text(given)),
]
_Overwrite = Annotated[bool, Option(None, "Let --emit replace files that exist.")]


def _discount(key: str, given: object) -> float:
    """Parse a discount into percent. A bare number under 1 is a share."""
    word = str(given).strip()
    with suppress(InputError):
        percent = number(key, word.removesuffix("%"))
        percent = round(100 * percent, 9) if percent < 1 and "%" not in word else percent
        if 0 < percent < 100:
            return percent
    raise InputError(
        f"{flag(key)} {given} is no discount. Write it like 40%, above 0 and below 100."
    )


@command(
    _PLAN_OPTIONS,
    common=("config", *_COMMON, "gpus", "cloud", "confidence", "engine", "save", "emit", "out"),
)
def plan(
    model: ModelOrConfig = None,
    *,
    config: Configs = (),
    gpu: Annotated[
        StrPath | Sequence[StrPath],
        Option("NAME", "A GPU type to consider. Repeat it, or say all.", is_repeated=True),
    ] = (),
    gpus: Annotated[int | None, Option("N", "The most GPUs to use.", count)] = None,
    available: Annotated[
        _Available,
        Option("GPU=N", "How many GPUs of a type can be had. Repeat it.", is_repeated=True),
    ] = (),
    tp: Annotated[
        int | Sequence[int],
        Option("N", "A tensor-parallel degree to try. Repeat it.", is_repeated=True),
    ] = (),
    pp: Annotated[
        int | Sequence[int],
        Option("N", "A number of pipeline stages to try. Repeat it.", is_repeated=True),
    ] = (),
    ep: Annotated[
        int | Sequence[int],
        Option("N", "An expert-parallel degree to try. Repeat it.", is_repeated=True),
    ] = (),
    attention_dp: Annotated[
        int | Sequence[int],
        Option("N", "Data-parallel attention ranks to try. Repeat it.", is_repeated=True),
    ] = (),
    dcp: Annotated[
        int | Sequence[int],
        Option("N", "A decode context-parallel degree to try. Repeat it.", is_repeated=True),
    ] = (),
    spare: Annotated[
        int, Option("N", "Pay for this many more replicas, which may be down.", count)
    ] = 0,
    mix: Annotated[bool, Option(None, "Also find the cheapest mix of GPU types.")] = False,
    try_fp8: Annotated[
        bool, Option(None, "Also try FP8 weights and KV cache, which change the model's output.")
    ] = False,
    disaggregate: _Disaggregate = True,
    savings: Annotated[
        bool, Option(None, "Say what FP8, speculation or looser targets would save. Default: on.")
    ] = True,
    api_price: Annotated[
        float | str | Sequence[float] | None,
        Option("USD", "A hosted API's price for a million tokens, or IN,OUT, to compare with."),
    ] = None,
    frontier: Annotated[bool, Option(None, "Also plan for tighter and looser targets.")] = False,
    top: Annotated[int, Option("N", "How many deployments to list. Default: 3.", count)] = 3,
    workers: Annotated[
        int | None, Option("N", "Threads that finish the options, in parallel.", count)
    ] = None,
    cloud: Clouds = (),
    spot: Spot = False,
    prices: Prices = None,
    reserved_discount: Annotated[
        float | str | None,
        Option(
            "PERCENT",
            "Your discount on reserved GPUs, like 40%, to be told how many to reserve.",
            _discount,
        ),
    ] = None,
    load: Annotated[
        str | Sequence[float] | None,
        FLEET_OPTIONS["load"]._replace(
            help="The day to reserve for: day, or levels like 0.2,1,0.5 whose top is --rate. "
            "Default: a trace's own, or else day.",
            panel="More options",
        ),
    ] = None,
    save: Annotated[
        StrPath | None, output_file("Write the scenario of the mix, or of the best deployment.")
    ] = None,
    emit: _Emit = None,
    out: _Out = None,
    overwrite: _Overwrite = False,
    report: Report = None,
    **options: Unpack[PlanOptions],
) -> "roofcast._types.Plan":
    """The cheapest deployments that meet latency targets, each confirmed in the simulator.

    Each is sized to meet them with a chance of --confidence, and shows what it most likely needs
    too. With --gpus and no --rate, it finds the most traffic that so many GPUs can take. With
    neither a load nor a target, it gives the curve of speed against cost.

    In Python, `available` is like {"h100": 8}. The result's `options` is empty when nothing meets
    the targets.
    """
    arguments = dict(locals())
    from roofcast.planners.advice.break_even import ApiPrice, find_break_even
    from roofcast.planners.advice.clouds import other_clouds
    from roofcast.planners.advice.curve import find_curve, plan_curve
    from roofcast.planners.advice.reservation import check_reservable, find_reservation
    from roofcast.planners.advice.savings import find_savings
    from roofcast.planners.serving.plan import plan_serving, with_frontier
    from roofcast.planners.serving.question import Question
    from roofcast.planners.space.layouts import Degrees
    from roofcast.planners.space.search_space import SearchSpace

    if model and scenario_path(model):
        raise InputError(
            f"{path_text(model)} is a scenario, and `plan` takes a model. Run it with `roofcast "
            "simulate`, or size the services in it with `roofcast allocate`."
        )
    only_gpu = path_text(listed(gpu)[0]) if config and len(listed(gpu)) == 1 else None
    given, read = configured("plan", config, {**options, "model": model, "gpu": only_gpu})
    own_gpu = given.pop("gpu", ())  # the config's, if the user names none
    gpu = gpu or (() if available else own_gpu)
    load_model(given["model"])  # a fault in the model is the first to report
    scenario = scenario_from_options(given)
    output = None
    if emit or out or overwrite:
        from roofcast.planners.manifests.writing.answers import prepare, write_option

        if emit and mix:
            raise InputError(
                "--emit writes one GPU type for each pool, as no target's router splits requests "
                "the way that --mix does. Drop one."
            )
        scenario, output = prepare(scenario, emit, out, overwrite)
        disaggregate = disaggregate and not output.target.limit("one_pool")
    price = None if api_price is None else ApiPrice(*_token_prices(api_price))
    space = SearchSpace(
        gpu_names=list(map(path_text, listed(gpu))),
        degrees=Degrees(*([count(k, n) for n in listed(arguments[k])] for k in Degrees._fields)),
        gpus=gpus,
        spare=spare,
        available=_gpu_counts(available),
        prices=prices,
        disaggregate=disaggregate,
        try_fp8=try_fp8,
        choose_router="router" not in options,
        clouds=cloud_names(cloud),
        spot=spot,
        target=output.target if output else None,
    )
    if load and not reserved_discount:
        raise InputError("--load does nothing without --reserved-discount. Add that, or drop it.")
    levels = parse_options({"load": load}).get("load")
    if not (scenario.traffic.rate or scenario.traffic.concurrency or scenario.targets.limits_s()):
        _check_curve({key: arguments[key] for key in _NEED_TARGETS})
        with progress_bar() as progress:
            return replace(plan_curve(scenario, space, progress), config=read)
    scenario = scenario.at_planning_confidence()
    with progress_bar() as progress:
        # A reservation needs all the hours of an export, and not only its busiest stretch.
        traffic = scenario.traffic
        is_whole = reserved_discount and traffic.trace and not (levels or traffic.requests)
        whole = replace(scenario, traffic=replace(traffic, requests=MOST_REQUESTS))
        question = Question.of(whole if is_whole else scenario, space)
        if reserved_discount:
            check_reservable(question, levels)
        answer = plan_serving(question, top, mix, progress, workers=workers)
        if frontier:
            answer = with_frontier(answer, question, progress)
        for best in answer.options[:1]:
            has_speed = best.tpot_ms["mean"]
            answer = replace(
                answer,
                savings=find_savings(question, best, progress) if savings else None,
                break_even=price and find_break_even(question, best, price, progress),
                other_clouds=other_clouds(question, best),
                _find_curve=cache(partial(find_curve, scenario, space)) if has_speed else None,
            )
            if reserved_discount:
                found = find_reservation(
                    question, answer, float(reserved_discount), levels, progress
                )
                answer = replace(answer, reservation=found)
    if output:
        written = write_option(output, answer.options)
        answer = replace(answer, **written._asdict())
    if save and (answer.mix or answer.options):
        write_scenario(save, (answer.mix or answer.options[0]).scenario)
    is_first_saved = save and not (answer.mix and answer.mix.saving != 0)
    again = dict.fromkeys(("calibration", "report", "emit", "out", "overwrite"))
    if output:  # The target may have chosen the release.
        again["engine_version"] = output.target.version
    asked = command_text(plan, arguments | options | again)
    saved = path_text(save) if is_first_saved else None
    return replace(answer, config=read, _asked=asked, _saved=saved)


def _check_curve(given: Mapping[str, object]) -> None:
    """Refuse an option that would do nothing for a curve."""
    for key in filter(given.get, given):
        raise InputError(
            f"{flag(key)} needs a target, and without one the answer is the curve of speed against "
            "cost. Add --ttft or --tpot and a load, or drop it."
        )


def _token_prices(given: object) -> tuple[float, float]:
    """Parse `api_price` into the dollars for a million input tokens, and for output tokens."""
    words = given.split(",") if isinstance(given, str) else listed(given)
    prices = [number("api_price", str(word).strip().removeprefix("$")) for word in words]
    if len(prices) not in (1, 2) or not any(prices):
        raise InputError(
            f"--api-price {given} is no price. Give the dollars for a million tokens, like 0.9, or "
            "for input and output, like 0.6,2.4."
        )
    for price in prices:
        check_range("api_price", price, 0, 10**4)
    return prices[0], prices[-1]


@command()
def allocate(
    services: ScenarioFile,
    *,
    available: Annotated[
        _Available,
        Option("GPU=N", "How many GPUs of a type you have. Repeat it.", is_repeated=True),
    ],
    confidence: Annotated[float | str | None, SERVING_OPTIONS["confidence"]] = None,
    calibration: CalibrationFile = None,
    disaggregate: _Disaggregate = True,
    save: Annotated[StrPath | None, output_file("Write a file for `roofcast fleet`.")] = None,
    report: Report = None,
) -> "roofcast._types.Allocation":
    """Share the GPUs that you have among several models, or say how many more they need.

    The file is a fleet's, in which each service has a model, its traffic and its targets, and
    needs no GPU or replicas. Each is planned as `plan` would, for the fewest GPUs.

    In Python, `available` is like {"h100": 16}.
    """
    from roofcast.planners.advice.allocation import allocate_pool
    from roofcast.planners.advice.services import read_services

    if not (pool := _gpu_counts(available)):
        raise InputError("--available is empty. Give the GPUs that you have, like h100=16.")
    overrides = {"confidence": confidence, "calibration": calibration}
    requests = read_services(scenario_path(services) or services, overrides)
    with progress_bar() as progress:
        answer = allocate_pool(requests, pool, disaggregate, progress)
    if save and answer.scenario:
        write_scenario(save, answer.scenario)
    return answer


def _gpu_counts(given: _Available) -> dict[str, int]:
    """Parse `available`, which is like {"h100": 8} or ["h100=8"]."""
    if isinstance(given, Mapping):
        given = [f"{name}={gpus}" for name, gpus in given.items()]
    counts = {}
    for each in listed(given):
        name, _, gpus = str(each).rpartition("=")
        if not name or name in counts:
            raise InputError("--available takes each GPU once, with its number, like h100=8.")
        counts[name] = count("available", gpus)
    return counts


@command(SERVING_OPTIONS, common=("config", *_COMMON, "tp", "replicas", "engine"))
def simulate(
    model: ModelOrConfig = None,
    *,
    config: Configs = (),
    interval: Annotated[
        bool, Option(None, "Also run at both ends of the step times' 90% interval.")
    ] = False,
    sensitivity: Sensitivity = False,
    leap: Annotated[
        bool,
        Option(
            None, "Advance many decode steps at once. --no-leap is slower, with identical results."
        ),
    ] = True,
    cloud: Clouds = (),
    spot: Spot = False,
    prices: Prices = None,
    per_request: Annotated[
        StrPath | None, output_file("Write each request's latencies, as CSV.")
    ] = None,
    over_time: Annotated[StrPath | None, output_file("Write the load over time, as CSV.")] = None,
    timeline: Annotated[StrPath | None, output_file("Write a timeline for Perfetto.")] = None,
    emit: _Emit = None,
    out: _Out = None,
    overwrite: _Overwrite = False,
    report: Report = None,
    **options: Unpack[SimulateOptions],
) -> "roofcast._types.Simulation":
    """The latency, throughput, power and cost of one serving design under some traffic.

    MODEL may be a scenario file or example:NAME, which --config and then the options override.
    """
    from roofcast.models.hardware.price_lists import shipped_clouds
    from roofcast.planners.engines.launch import start_warnings
    from roofcast.sim.metrics.summary import run_scenario

    path = model and scenario_path(model)
    own = {**options, "model": None if path else model}
    given, read = configured("simulate", config, own, needs_model=not (path or config))
    if path:
        scenario = read_scenario(path, given)
        if cloud:
            scenario = replace(scenario, price=None)
        elif "gpu" in given and not (scenario.price or prices):  # Another GPU, at the same cloud.
            saved = saved_price(path)
            if saved and saved.cloud and saved.cloud in shipped_clouds():
                cloud, spot = saved.cloud, spot or bool(saved.spot)
    else:
        if read:
            _check_complete(given)
        scenario = scenario_from_options(given)
    output = None
    if emit or out or overwrite:
        from roofcast.planners.manifests.writing.answers import prepare, write_simulation

        scenario, output = prepare(scenario, emit, out, overwrite)
    with progress_bar() as progress:
        run = run_scenario(
            scenario,
            prices=prices,
            leap=leap,
            interval=interval,
            progress=progress,
            clouds=cloud_names(cloud),
            spot=spot,
        )
        if sensitivity:
            from roofcast.planners.analysis.sensitivity import serving_sensitivity

            run = serving_sensitivity(run, scenario, prices, progress)
    replica = resolve(load_model(scenario.model), scenario.deployment)
    warnings = [*run.warnings, *start_warnings(replica, scenario.deployment)]
    run = replace(run, warnings=warnings, config=read)
    if output:
        run = write_simulation(output, run, scenario)
    for file, table in ((per_request, run.per_request), (over_time, run.over_time)):
        if file:
            write_text(file, table().to_csv(index=False, lineterminator="\n"))
    if timeline:
        run.save_timeline(timeline)
    return run


def _check_complete(given: Mapping[str, object]) -> None:
    """Name at once all that a config leaves open for a simulation."""
    needs = {
        "MODEL": ["model"],
        "--gpu": ["gpu"],
        "the traffic, as --trace FILE or like --workload chat --rate 5": [
            "trace",
            "workload",
            "input_tokens",
        ],
    }
    if given.get("draft_tokens"):
        needs["--acceptance, the share of drafted tokens that are kept"] = [
            "acceptance",
            "acceptance_length",
        ]
    if missing := [need for need, keys in needs.items() if given.keys().isdisjoint(keys)]:
        raise InputError(f"The config is not enough to simulate. Add {'; and '.join(missing)}.")


@command(
    options_for("estimate", Deployment),
    common=(
        "config",
        "gpu",
        "input_tokens",
        "output_tokens",
        "batch",
        "tp",
        "weight_dtype",
        "engine",
    ),
)
def estimate(
    model: ModelOrConfig = None,
    *,
    config: Configs = (),
    gpu: Annotated[StrPath | None, SERVING_OPTIONS["gpu"]] = None,
    input_tokens: Annotated[int | str, SERVING_OPTIONS["input_tokens"]],
    output_tokens: Annotated[int | str | None, SERVING_OPTIONS["output_tokens"]] = None,
    batch: Annotated[
        int | str, Option("N", "Sequences in the batch. Default: 1.", count, (1, MOST_TOKENS))
    ] = 1,
    gemm_tile: GemmTile = None,
    calibration: CalibrationFile = None,
    **options: Unpack[EstimateOptions],
) -> "roofcast._types.Estimate":
    """The prefill and decode times of one static batch, operator by operator, with no queueing.

    It also gives the GPU's activity, and the batch past which throughput hardly grows.
    """
    from roofcast.estimators.serving.point import estimate_point
    from roofcast.planners.engines.launch import limit_flags, start_warnings

    given, read = configured("estimate", config, {**options, "gpu": gpu, "model": model})
    deployment = build(Deployment, parse_options(given))
    replica = resolve(load_model(given["model"]), deployment)
    answer = estimate_point(
        replica,
        load_calibration(calibration),
        batch=int(batch),
        input_tokens=int(input_tokens),
        output_tokens=None if output_tokens is None else int(output_tokens),
        gemm_tile=None if gemm_tile is None else tile("gemm_tile", gemm_tile),
        finds_knee=True,
    )
    if knee := answer.knee:
        fraction = knee.memory_fraction or deployment.memory_fraction
        stopped = replace(deployment, max_num_seqs=knee.max_num_seqs, memory_fraction=fraction)
        stopped = replace(stopped, context=knee.context or deployment.context)
        flags = limit_flags(resolve(replica.architecture, stopped), stopped)
        answer = replace(answer, knee=replace(knee, flags=flags))
    warnings = [*answer.warnings, *start_warnings(replica, deployment)]
    return replace(answer, warnings=warnings, config=read)
