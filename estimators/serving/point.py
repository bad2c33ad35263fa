"""The answer of `estimate`: one batch's prefill and its middle decode step, by operator."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ...models.base.errors import InputError
from ...models.base.ops import Floats, Gemm, Tile
from ...models.base.units import gib
from ...models.records.calibration import Calibration
from ...models.records.results import Configurable, Record, make_record
from ...models.serving.engine_config import EngineConfig
from ...models.traffic.workloads import NO_OUTPUTS
from ..intervals import Certainty
from ..kernel.parts import RESOURCES, at_peaks_s, resource_s
from ..kernel.roofline import Cost
from ..kernel.tiles.activity import Activity, active_seconds, activity_over
from ..kernel.tiles.gemm import Tiling
from ..memory.kv_pool import require_pool
from ..memory.startup import limit_warnings, with_startable_limit
from .confidence import STEP, ServingConfidence
from .static.knee import Knee, find_knee
from .static.steps import IMAGE_TOWER, StaticBatch, Step
from .step_time import FrontEndWork, StepClasses, TimeBreakdown, active_energy
from .streaming import is_streaming


@dataclass(frozen=True)
class OperatorTime:
    """The time of the operators of one name in one step, over all layers.

    Dense GEMMs also have the `Tiling` of the one among them that takes most time.
    """

    phase: str
    name: str
    time_ms: float
    bound_by: str
    gemm_tile: str | None = None
    split_k: int | None = None
    waves: float | None = None


@dataclass(frozen=True)
class Estimate(Configurable):
    """The latency, throughput and power of one batch. `docs/commands.md` explains the fields."""

    model: str
    gpu: str
    gpus: int
    batch: int
    task: str
    image_tokens: int
    ttft_ms: float
    tpot_ms: float | None
    input_tokens_per_s: float
    output_tokens_per_s: float
    power_w: float
    energy_j_per_output_token: float
    intervals: dict[str, tuple[float, float]]
    bound_by: str
    prefill_bound_by: str
    sm_active: float
    dram_active: float
    tensor_active: float | None
    activity: dict[str, Activity]
    knee_batch: int | None
    knee: Knee | None
    fits: bool
    operators: list[OperatorTime]
    certainty: Certainty
    warnings: list[str]
    record: Record


class _Phase(NamedTuple):
    steps: StepClasses  # It has this one step.
    time_s: float
    floor_s: float  # Its time at the datasheet's peaks.
    active_energy: float  # Above idle, in seconds at the rated power.
    active_s: Floats  # The `active_seconds` of the replica's mean GPU.
    bound_by: str
    operator_times: list[OperatorTime]


def _describe(static: StaticBatch, phase: str, step: Step) -> _Phase:
    """Say where the time of one step goes."""
    config, constants, time = static.config, static.constants, step.time
    calls_s = resource_s(
        np.array([call.parts for call in step.calls]), constants.overheads, constants.device
    )
    by_name: dict[str, Floats] = defaultdict(lambda: np.zeros(len(RESOURCES)))
    tilings: dict[str, tuple[float, Tiling]] = {}
    active_s = np.zeros(3)
    for (name, kernel, count, _), times_s in zip(step.calls, calls_s, strict=True):
        by_name[name] += times_s
        tiling = static.pricer.tiling(kernel)
        if tiling and name != IMAGE_TOWER:
            own = times_s.sum(), tiling
            tilings[name] = max(tilings.get(name, own), own)
        if count:
            cost = Cost(*(times_s / count).tolist())
            active_s += count * active_seconds(kernel, cost, tiling, config.throttle.clock_share)
    waits_s = {"host": time.host_s.item()}
    if is_streaming(config):
        waits_s["offload"] = time.offload_s.item()
    operator_times = [
        OperatorTime(
            phase,
            name,
            float(times_s.sum()) * 1e3,
            RESOURCES[times_s.argmax()],
            *(tilings[name][1] if name in tilings else ()),
        )
        for name, times_s in by_name.items()
    ]
    return _Phase(
        step.classes,
        time.total_s.item(),
        at_peaks_s(step.classes.parts).item(),
        active_energy(step.classes, time, constants.power).item(),
        active_s / config.parallel.pp,  # Only one stage of a pipeline is active at a time.
        (*RESOURCES, *waits_s)[np.argmax([*time.gpu_s[0], *waits_s.values()])],
        operator_times + [OperatorTime(phase, name, s * 1e3, name) for name, s in waits_s.items()],
    )


def _tile_warnings(static: StaticBatch, step: Step) -> list[str]:
    """Name the GEMMs that a given tile does not reach, and refuse one that reaches none."""
    gemms = [call for call in step.calls if isinstance(call.kernel.op, Gemm)]
    untiled = [call.name for call in gemms if not static.pricer.tiling(call.kernel)]
    if len(untiled) == len(gemms):
        config = static.config
        raise InputError(
            f"--gemm-tile does nothing in {config.engine.name} on {config.device.id}, whose "
            "kernels choose their own. Drop it."
        )
    names = ", ".join(dict.fromkeys(untiled))
    return [f"--gemm-tile leaves out {names}, which run in Marlin's stripes."] * bool(untiled)


def estimate_point(
    asked: EngineConfig,
    calibration: Calibration,
    batch: int,
    input_tokens: int,
    output_tokens: int | None,
    gemm_tile: Tile | None = None,
    finds_knee: bool = False,
) -> Estimate:
    """Estimate a batch of equal requests that start together, with no queue.

    `input_tokens` are those of the text. A pooling model needs no `output_tokens`.
    """
    model = asked.architecture
    if model.pooling and (output_tokens or 1) > 1:
        raise InputError(f"--output-tokens: {model.name} gives no tokens. Drop it.")
    if not (model.pooling or output_tokens):
        raise InputError(NO_OUTPUTS)
    output_tokens = output_tokens or 1
    image_tokens = asked.mechanisms.vision.tokens(model)
    input_tokens += image_tokens
    config = with_startable_limit(asked, calibration)
    pool = require_pool(config, calibration)
    static = StaticBatch(config, calibration, input_tokens, output_tokens, gemm_tile)
    constants, decode_steps, context = static.constants, static.decode_steps, static.context
    first_step = static.prefill(batch)
    tile_warnings = _tile_warnings(static, first_step) if gemm_tile else []
    prefill = _describe(static, "prefill", first_step)
    decode = _describe(static, "decode", static.decode(batch))

    tokens = batch * output_tokens
    whole_s = prefill.time_s + decode_steps * decode.time_s
    floor_s = prefill.floor_s + decode_steps * decode.floor_s
    ttft_ms = 1e3 * static.ttft_s(batch, prefill.time_s)
    active_share = (prefill.active_energy + decode_steps * decode.active_energy) / whole_s
    # Only one stage of a pipeline is active at a time.
    power_share = config.gpus * constants.power.idle + config.parallel.tp * active_share
    power_w = min(config.device.tdp_w * power_share, config.replica_power_limit_w)
    tpot_ms = decode.time_s * 1e3
    tokens_per_s = tokens / whole_s
    token_j = power_w / tokens_per_s
    confidence = ServingConfidence(config, calibration)
    both = StepClasses(*map(np.concatenate, zip(prefill.steps, decode.steps, strict=True)))
    ttft, tpot, throughput, power = (
        confidence.sensitivity(figure, TimeBreakdown(both, np.array(counts, float), front_end))
        for figure, counts, front_end in (
            ("ttft", (1, 0), static.arrival(batch)),
            ("tpot", (0, 1), FrontEndWork()),
            ("throughput", (1, decode_steps), FrontEndWork()),
            ("power", (1, decode_steps), FrontEndWork()),
        )
    )
    spread = confidence.spread
    intervals = {
        "ttft_ms": spread(ttft).around(ttft_ms, floor=prefill.floor_s * 1e3),
        "tpot_ms": spread(tpot).around(tpot_ms, floor=decode.floor_s * 1e3),
        "output_tokens_per_s": spread(throughput).around(tokens_per_s, ceiling=tokens / floor_s),
        "power_w": spread(power).around(power_w, ceiling=config.replica_power_limit_w),
        "energy_j_per_output_token": confidence.energy_spread(power, throughput).around(token_j),
    }
    low, high = (each * input_tokens / output_tokens for each in intervals["output_tokens_per_s"])
    intervals["input_tokens_per_s"] = low, high
    if model.pooling:
        del intervals["tpot_ms"]

    phases = {"prefill": prefill} | ({} if model.pooling else {"decode": decode})
    whole = activity_over(prefill.active_s + decode_steps * decode.active_s, whole_s, config.device)
    certainty = confidence.certainty(throughput._replace(figure=STEP))
    if gemm_tile:
        certainty = replace(certainty, unchecked=(*certainty.unchecked, "a given GEMM tile"))
    knee = find_knee(static, pool) if finds_knee else None

    warnings = [*config.architecture.caveats, *limit_warnings(asked, config), *tile_warnings]
    warnings += config.mechanisms.vision.text_alone_warnings(model, config.text_only)
    if context > config.context:
        warnings.append(f"{context:,} tokens exceed the model's context of {config.context:,}.")
    limit = asked.given_num_seqs
    if limit and batch > limit * config.parallel.attention_dp:
        warnings.append(f"This batch exceeds --max-num-seqs {limit}, and is timed all the same.")
    needed_bytes = pool.batch_bytes(-(-batch // config.parallel.attention_dp), context)
    if needed_bytes > pool.size_bytes:
        warnings.append(
            f"This batch does not fit: its cache takes {gib(needed_bytes)} on each GPU, and the "
            f"pool has {gib(pool.size_bytes)}. The times assume that it did. Lower --batch to "
            f"{pool.sequences(context) * config.parallel.attention_dp}, or raise --tp."
        )
    return Estimate(
        model=config.architecture.name,
        gpu=config.device.id,
        gpus=config.gpus,
        batch=batch,
        task=model.task,
        image_tokens=image_tokens,
        ttft_ms=ttft_ms,
        tpot_ms=None if model.pooling else tpot_ms,
        input_tokens_per_s=batch * input_tokens / whole_s,
        output_tokens_per_s=tokens_per_s,
        power_w=power_w,
        energy_j_per_output_token=token_j,
        intervals=intervals,
        bound_by=(decode if decode_steps * decode.time_s > prefill.time_s else prefill).bound_by,
        prefill_bound_by=prefill.bound_by,
        **vars(whole),
        activity={
            name: activity_over(phase.active_s, phase.time_s, config.device)
            for name, phase in phases.items()
        },
        knee_batch=knee.batch if knee else None,
        knee=knee,
        fits=needed_bytes <= pool.size_bytes,
        operators=[each for phase in phases.values() for each in phase.operator_times],
        certainty=certainty,
        warnings=warnings,
        record=make_record(calibration, config.engine),
    )
