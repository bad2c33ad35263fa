"""Planning, simulating and estimating a serving deployment.

Quantities are numbers in base units, or text with a unit: "50ms", "128k".
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from roofcast._reporting import reporting
from roofcast.estimators.serving.point import Estimate, estimate_point
from roofcast.models.base import units
from roofcast.models.base.errors import InputError, check_range
from roofcast.models.base.settings import build, declared_options, taking
from roofcast.models.base.units import MOST_TOKENS
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.files import StrPath, path_text, write_text
from roofcast.models.records.calibration import load_calibration
from roofcast.models.scenarios.examples import scenario_path
from roofcast.models.scenarios.options import DESIGN_SETTINGS, parse_options, with_design
from roofcast.models.scenarios.paths import write_scenario
from roofcast.models.scenarios.serving import read_scenario, scenario_from_options
from roofcast.models.serving.deployment import Deployment, resolve
from roofcast.models.serving.mechanisms import GROUPS
from roofcast.models.traffic.sharing import Sharing
from roofcast.planners.analysis.sensitivity import serving_sensitivity
from roofcast.planners.serving.frontier import with_frontier
from roofcast.planners.serving.plan import plan_serving
from roofcast.planners.serving.results import Plan
from roofcast.planners.space.search_space import SearchSpace
from roofcast.reports.progress import progress_bar
from roofcast.sim.metrics.results import Simulation
from roofcast.sim.metrics.summary import run_scenario
from roofcast.sim.serving.routers import Router


@taking(Sharing)
@reporting
def plan(
    model: StrPath,
    *,
    trace: StrPath | None = None,
    trace_columns: str | Mapping[str, str] | None = None,
    workload: str | None = None,
    input_tokens: int | str | None = None,
    output_tokens: int | str | None = None,
    length_spread: float | None = None,
    length_cv: float | None = None,
    rate: float | str | None = None,
    concurrency: int | None = None,
    burstiness: float | None = None,
    requests: int | str | None = None,
    ttft: float | str | None = None,
    tpot: float | str | None = None,
    percentile: float = 99,
    gpu: StrPath | Sequence[StrPath] | None = None,
    gpus: int | None = None,
    available: Mapping[str, int] | Sequence[str] | None = None,
    mix: bool = False,
    tp: int | Sequence[int] | None = None,
    spare: int = 0,
    prices: StrPath | None = None,
    router: str | None = None,
    engine: str | None = None,
    engine_version: str | None = None,
    weight_dtype: str | None = None,
    kv_dtype: str | None = None,
    try_fp8: bool = False,
    disaggregate: bool = True,
    prefix_caching: bool | None = None,
    kv_offload_gib: float | None = None,
    context: int | str | None = None,
    max_num_seqs: int | None = None,
    max_batched_tokens: int | str | None = None,
    memory_fraction: float | None = None,
    cautious: bool = True,
    top: int = 3,
    frontier: bool = False,
    seed: int = 0,
    calibration: StrPath | None = None,
    save: StrPath | None = None,
    report: StrPath | None = None,
    **design: Any,
) -> Plan:
    """The cheapest deployments that meet the targets, each confirmed in the simulator.

    With `gpus` and no `rate`, the most traffic that so many GPUs can take. `options` is empty
    when nothing meets the targets. `try_fp8` lets it quantise, which changes the model's output.
    `frontier` plans again for tighter and looser targets. `mix` also finds the cheapest mix of GPU
    types, and `available` limits each: {"h100": 8}. `save` writes the scenario of the mix, or of
    the first option, to a file. `design` says what requests share, as in docs/designs.md.
    """
    options = with_design(locals(), declared_options(Sharing))
    load_model(model)  # a fault in it is the first to report
    scenario = scenario_from_options(options | dict.fromkeys(("gpu", "tp", "spare")))
    search = partial(
        plan_serving,
        gpu_names=list(map(path_text, _listed(gpu))),
        tps=[units.count("tp", degree) for degree in _listed(tp)],
        gpus=None if gpus is None else units.count("gpus", gpus),
        spare=units.count("spare", spare),
        available=_counts(available),
        prices=prices,
        space=SearchSpace(disaggregate, try_fp8, choose_router=router is None),
    )
    with progress_bar() as progress:
        answer = search(scenario, top=units.count("top", top), progress=progress, mix=mix)
        if frontier:
            answer = with_frontier(answer, scenario, partial(search, top=1), progress)
    if save is not None and (answer.mix or answer.options):
        write_scenario(save, (answer.mix or answer.options[0]).scenario)
    return answer


def _counts(given: Mapping[str, int] | Sequence[str] | None) -> dict[str, int]:
    texts = [f"{k}={n}" for k, n in given.items()] if isinstance(given, Mapping) else _listed(given)
    counts = {}
    for name, _, count in (str(text).rpartition("=") for text in texts):
        if not name or name in counts:
            raise InputError("--available takes each GPU once, with its number, like h100=8.")
        counts[name] = units.count("available", count)
    return counts


def _listed(given: Any) -> list[Any]:
    if isinstance(given, Iterable) and not isinstance(given, str):
        return list(given)
    return [] if given is None else [given]


@taking(Sharing, *GROUPS)
@reporting
def simulate(
    model: StrPath,
    *,
    gpu: StrPath | None = None,
    tp: int | None = None,
    pp: int | None = None,
    ep: int | None = None,
    replicas: int | None = None,
    spare: int | None = None,
    router: str | Router | None = None,
    trace: StrPath | None = None,
    trace_columns: str | Mapping[str, str] | None = None,
    workload: str | None = None,
    input_tokens: int | str | None = None,
    output_tokens: int | str | None = None,
    length_spread: float | None = None,
    length_cv: float | None = None,
    rate: float | str | None = None,
    concurrency: int | None = None,
    burstiness: float | None = None,
    requests: int | str | None = None,
    ttft: float | str | None = None,
    tpot: float | str | None = None,
    percentile: float | None = None,
    prices: StrPath | None = None,
    engine: str | None = None,
    engine_version: str | None = None,
    weight_dtype: str | None = None,
    kv_dtype: str | None = None,
    context: int | str | None = None,
    max_num_seqs: int | None = None,
    max_batched_tokens: int | str | None = None,
    memory_fraction: float | None = None,
    kv_cache_tokens: int | str | None = None,
    cuda_graphs: bool | None = None,
    max_graph_tokens: int | str | None = None,
    text_only: bool | None = None,
    power_limit_w: float | str | None = None,
    clock_mhz: float | str | None = None,
    cautious: bool | None = None,
    interval: bool = False,
    sensitivity: bool = False,
    leap: bool = True,
    seed: int | None = None,
    calibration: StrPath | None = None,
    per_request: StrPath | None = None,
    over_time: StrPath | None = None,
    timeline: StrPath | None = None,
    report: StrPath | None = None,
    **design: Any,
) -> Simulation:
    """How one design behaves. `model` may be a scenario file or "example:NAME", which the
    other arguments override.

    `interval` also runs both ends of the step costs' interval, and `sensitivity` each of the GPU's
    roofs raised. Without `leap`, every step is simulated on its own, which is slower and gives the
    same times. `design` takes the options of docs/designs.md. `per_request`, `over_time` and
    `timeline` name files for what the result's methods give.
    """
    options = with_design(locals(), DESIGN_SETTINGS)
    if written := scenario_path(path_text(model)):
        scenario = read_scenario(written, options | {"model": None})
    else:
        scenario = scenario_from_options(options)
    with progress_bar() as progress:
        run = run_scenario(scenario, prices=prices, leap=leap, interval=interval, progress=progress)
        if sensitivity:
            run = serving_sensitivity(run, scenario, prices, progress)
    for table, frame in ((per_request, run.per_request), (over_time, run.over_time)):
        if table:
            write_text(table, frame().to_csv(index=False, lineterminator="\n"))
    if timeline:
        run.save_timeline(timeline)
    return run


def estimate(
    model: StrPath,
    *,
    gpu: StrPath,
    input_tokens: int | str,
    output_tokens: int | str,
    batch: int | str = 1,
    tp: int = 1,
    pp: int = 1,
    ep: int = 1,
    engine: str | None = None,
    engine_version: str | None = None,
    weight_dtype: str | None = None,
    kv_dtype: str | None = None,
    cuda_graphs: bool = True,
    power_limit_w: float | str | None = None,
    clock_mhz: float | str | None = None,
    calibration: StrPath | None = None,
) -> Estimate:
    """One static batch, operator by operator, with no queueing."""
    values = parse_options(locals())
    sizes = {"batch": units.count("batch", batch)}
    sizes |= {key: units.tokens(key, values.get(key)) for key in ("input_tokens", "output_tokens")}
    for key, size in sizes.items():
        check_range(key, size, 1, MOST_TOKENS)
    server = resolve(load_model(model), build(Deployment, values))
    return estimate_point(server, load_calibration(calibration), **sizes)
