"""One operating point, operator by operator: a batch's prefill, and a decode step midway."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from ...models.base.ops import Floats
from ...models.base.units import gib
from ...models.llm.architecture import CountedOps
from ...models.records.calibration import Calibration
from ...models.records.results import Record, Result, make_record
from ...models.serving.cuda_graphs import captured_graphs
from ...models.serving.engine_config import EngineConfig
from ..kernel import constants
from ..kernel.parts import (
    RESOURCES,
    Pricer,
    active_energy,
    at_peaks_s,
    front_end_s,
    resource_s,
    step_time,
)
from .confidence import Certainty, ServingConfidence
from .memory import require_pool
from .startup import limit_warnings, with_startable_limit
from .step import padded, step_classes


@dataclass(frozen=True)
class OperatorTime:
    phase: str
    name: str
    time_ms: float  # over all layers
    bound_by: str


@dataclass(frozen=True)
class Estimate(Result):
    """`docs/commands.md` explains the fields."""

    model: str
    gpu: str
    gpus: int
    batch: int
    ttft_ms: float
    tpot_ms: float
    output_tokens_per_s: float
    power_w: float
    energy_j_per_output_token: float
    intervals: dict[str, tuple[float, float]]
    bound_by: str
    prefill_bound_by: str
    fits: bool
    operators: list[OperatorTime]
    certainty: Certainty
    warnings: list[str]
    record: Record


class _Phase:
    """One step that runs these operators."""

    def __init__(
        self,
        server: EngineConfig,
        calibration: Calibration,
        batch: int,
        new: int | None,
        prefix: float,
    ) -> None:
        self.name = "decode" if new is None else "prefill"
        tokens = np.array([float(batch * (new or 1))])
        decodes, prompts = np.array([[batch], [0.0]] if new is None else [[0.0], [batch]])
        ops: CountedOps = [
            *server.token_operators(padded(tokens, prompts, captured_graphs(server)).item()),
            *server.attention_operators(batch, new, prefix),
            *server.sampling_operators(batch),
        ]
        pricer = Pricer(server.device, calibration, server.engine, server.throttle)
        parts: dict[str, Floats | float] = defaultdict(float)
        for op, count in ops:
            parts[op.name] += count * pricer.one(op)
        overheads = constants.engine_overheads(calibration, server.engine, server.device)
        pace = constants.device_factors(calibration, server.device)
        each = np.array(list(parts.values()))
        steps = step_classes(server, each.sum(axis=0)[None], tokens, decodes, prompts)
        time = step_time(steps, overheads, pace)
        self.least_s = at_peaks_s(steps.parts).item()
        self.time_s, waiting_s = time.total_s.item(), time.host_s.item()
        self.active_s = active_energy(
            steps, time, constants.power_shares(calibration, server.device)
        ).item()
        by_resource_s = resource_s(each, overheads, pace)
        self.operators = [
            OperatorTime(self.name, name, float(row.sum()) * 1e3, RESOURCES[row.argmax()])
            for name, row in zip(parts, by_resource_s, strict=True)
        ] + [OperatorTime(self.name, "host", waiting_s * 1e3, "host")]
        self.bound_by = (*RESOURCES, "host")[np.argmax([*by_resource_s.sum(axis=0), waiting_s])]


def estimate_point(
    server: EngineConfig,
    calibration: Calibration,
    batch: int,
    input_tokens: int,
    output_tokens: int,
) -> Estimate:
    asked = server
    server = with_startable_limit(asked, calibration)
    pool = require_pool(server, calibration)
    context = input_tokens + output_tokens
    prefill = _Phase(server, calibration, batch, input_tokens, 0)
    decode = _Phase(server, calibration, batch, None, input_tokens + max(output_tokens - 2, 0) / 2)
    overheads, steps = (
        constants.engine_overheads(calibration, server.engine, server.device),
        output_tokens - 1,
    )
    ttft_s = prefill.time_s + float(front_end_s(overheads, 1, input_tokens, batch - 1))
    whole_s = prefill.time_s + steps * decode.time_s
    active_share = (prefill.active_s + steps * decode.active_s) / whole_s
    idle = constants.power_shares(calibration, server.device).idle
    power_w = server.device.tdp_w * (server.gpus * idle + server.parallel.tp * active_share)
    power_w = min(power_w, server.power_limit_w)  # which rounding could pass

    warnings = [*server.architecture.caveats, *limit_warnings(asked, server)]
    if context > server.context:
        warnings.append(f"{context:,} tokens exceed the model's context of {server.context:,}.")
    needed_bytes = pool.batch_bytes(-(-batch // server.parallel.dp), context)
    if needed_bytes > pool.size_bytes:
        warnings.append(
            f"This batch does not fit: its cache takes {gib(needed_bytes)} on each GPU, and the "
            f"pool has {gib(pool.size_bytes)}. The times assume that it did. Lower --batch to "
            f"{pool.sequences(context) * server.parallel.dp}, or raise --tp."
        )
    sure = ServingConfidence(server, calibration)
    figures = {
        "ttft_ms": ttft_s * 1e3,
        "tpot_ms": decode.time_s * 1e3,
        "output_tokens_per_s": batch * output_tokens / whole_s,
        "power_w": power_w,
        "energy_j_per_output_token": power_w * whole_s / (batch * output_tokens),
    }
    floors = {"ttft_ms": prefill.least_s * 1e3, "tpot_ms": decode.least_s * 1e3}
    intervals, ceilings = {}, {"power_w": server.power_limit_w}
    least_s = prefill.least_s + steps * decode.least_s
    ceilings["output_tokens_per_s"] = batch * output_tokens / least_s
    for key, value in figures.items():
        low, high = sure.spread("throughput" if key.startswith("output") else key.partition("_")[0])
        intervals[key] = (
            max(value * low, floors.get(key, 0)),
            min(value * high, ceilings.get(key, np.inf)),
        )
    return Estimate(
        model=server.architecture.name,
        gpu=server.device.id,
        gpus=server.gpus,
        batch=batch,
        **figures,
        intervals=intervals,
        bound_by=(decode if steps * decode.time_s > prefill.time_s else prefill).bound_by,
        prefill_bound_by=prefill.bound_by,
        fits=needed_bytes <= pool.size_bytes,
        operators=prefill.operators + decode.operators,
        certainty=sure.certainty,
        warnings=warnings,
        record=make_record(calibration, server.engine),
    )
