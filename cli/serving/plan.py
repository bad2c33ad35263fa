"""`roofcast plan`."""

from typing import Annotated

from ...models.base.settings import taking
from ...models.traffic.sharing import Sharing
from .. import options as o
from ..output import call, show


@taking(Sharing, annotate=o.as_option)
def plan(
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
    gpu: Annotated[
        list[str] | None, o.design("NAME", "A GPU type to consider; repeat it, or say all.")
    ] = None,
    gpus: Annotated[str | None, o.design("N", "How many GPUs you have, at most.")] = None,
    available: Annotated[
        list[str] | None, o.design("GPU=N", "How many of a type can be had; repeat it.")
    ] = None,
    mix: Annotated[
        bool, o.general(None, "Also find the cheapest mix of GPU types.", "--mix")
    ] = False,
    tp: Annotated[list[str] | None, o.design("N", "A degree of tensor parallelism to try.")] = None,
    spare: o.Spare = None,
    router: o.Router = None,
    engine: Annotated[str | None, o.design("NAME", "vllm (the default) or sglang.")] = None,
    engine_version: o.EngineVersion = None,
    weight_dtype: o.WeightDtype = None,
    kv_dtype: o.KvDtype = None,
    try_fp8: Annotated[
        bool, o.general(None, "Also try FP8 weights and cache, which change outputs.", "--try-fp8")
    ] = False,
    disaggregate: Annotated[
        bool | None, o.design(None, "Whether to try separate prefill and decode pools: yes.")
    ] = None,
    prefix_caching: Annotated[bool | None, o.design(None, "Reuse shared prefixes: yes.")] = None,
    kv_offload_gib: Annotated[
        str | None, o.design("GIB", "A replica's prefix cache in host memory; 0 for none.")
    ] = None,
    context: o.Context = None,
    max_num_seqs: o.MaxNumSeqs = None,
    max_batched_tokens: o.MaxBatchedTokens = None,
    memory_fraction: o.MemoryFraction = None,
    prices: o.Prices = None,
    cautious: o.Cautious = None,
    top: Annotated[str | None, o.general("N", "How many options to list: 3.")] = None,
    frontier: Annotated[
        bool, o.general(None, "Also plan for tighter and looser targets.", "--frontier")
    ] = False,
    save: Annotated[str | None, o.general("FILE", "Write the best answer's scenario.")] = None,
    seed: o.Seed = None,
    calibration: o.Calibration = None,
    report: o.Report = None,
    as_json: o.Json = False,
    **design: object,
) -> None:
    """The cheapest deployments that meet latency targets.

    With --gpus and no --rate, the most traffic that those GPUs can take.
    Plans are sized for the slow end of the estimates, unless --no-cautious.
    """
    answer = call("plan", locals())
    from ...reports.text.plans import plan_text

    show(answer, plan_text, as_json, is_yes=bool(answer.options or answer.mix))
