"""`roofcast simulate`."""

from typing import Annotated

from ...models.base.settings import taking
from ...models.serving.mechanisms import GROUPS
from ...models.traffic.sharing import Sharing
from .. import options as o
from ..output import call, show


@taking(Sharing, *GROUPS, annotate=o.as_option)
def simulate(
    model: o.Model,
    trace: o.Trace = None,
    trace_columns: o.TraceColumns = None,
    workload: o.Workload = None,
    input_tokens: o.InputTokens = None,
    output_tokens: o.OutputTokens = None,
    length_spread: o.LengthSpread = None,
    length_cv: o.LengthCv = None,
    rate: o.Rate = None,
    concurrency: o.Concurrency = None,
    burstiness: o.Burstiness = None,
    requests: o.Requests = None,
    ttft: o.Ttft = None,
    tpot: o.Tpot = None,
    percentile: o.Percentile = None,
    gpu: o.Gpu = None,
    tp: o.Tp = None,
    pp: o.Pp = None,
    ep: o.Ep = None,
    replicas: Annotated[str | None, o.design("N", "Copies of the model behind the router.")] = None,
    spare: o.Spare = None,
    router: o.Router = None,
    engine: o.Engine = None,
    engine_version: o.EngineVersion = None,
    weight_dtype: o.WeightDtype = None,
    kv_dtype: o.KvDtype = None,
    context: o.Context = None,
    max_num_seqs: o.MaxNumSeqs = None,
    max_batched_tokens: o.MaxBatchedTokens = None,
    memory_fraction: o.MemoryFraction = None,
    kv_cache_tokens: Annotated[str | None, o.design("N", "The KV pool, if you know it.")] = None,
    cuda_graphs: o.CudaGraphs = None,
    max_graph_tokens: o.MaxGraphTokens = None,
    text_only: o.TextOnly = None,
    power_limit_w: o.PowerLimitW = None,
    clock_mhz: o.ClockMhz = None,
    prices: o.Prices = None,
    cautious: o.Cautious = None,
    interval: Annotated[
        bool, o.general(None, "Also run both ends of the interval.", "--interval")
    ] = False,
    sensitivity: o.Sensitivity = False,
    leap: Annotated[
        bool, o.general(None, "--no-leap runs each step alone: slower, same times.")
    ] = True,
    seed: o.Seed = None,
    calibration: o.Calibration = None,
    per_request: Annotated[
        str | None, o.general("FILE", "Write each request's times, as CSV.")
    ] = None,
    over_time: Annotated[str | None, o.general("FILE", "Write the load over time, as CSV.")] = None,
    timeline: Annotated[str | None, o.general("FILE", "Write a timeline for Perfetto.")] = None,
    report: o.Report = None,
    as_json: o.Json = False,
    **design: object,
) -> None:
    """How one design behaves. MODEL may be a scenario file or example:NAME; options override it."""
    answer = call("simulate", locals())
    from ...reports.text.serving import simulation_text

    show(answer, simulation_text, as_json)
