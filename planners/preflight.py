"""Will it fit: the verdict, the largest batch and context that do, and what to change."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..estimators.timeline import Moment
from ..estimators.unseen import DOES_NOT_FIT, FITS, verdict
from ..models.architecture import Architecture
from ..models.calibration import Calibration
from ..models.devices import Device, catalogue, known_device, load_device
from ..models.prices import PriceList
from ..models.results import Record, Result, record
from ..models.tiers import load_tier
from ..models.units import GIB, MIB, MOST_TOKENS, gib
from ..profilers.nvml import visible_gpus
from .changes import Change, Options, smallest_changes
from .inference_needs import ENGINE_OPTIONS, ServingNeeds, inference_needs
from .needs import Need, Needs
from .search import first_passing
from .training_needs import TrainingNeeds

_MOST_BATCH = 10**6


@dataclass(frozen=True)
class Memory(Result):
    """Bytes are for the fullest GPU. `docs/memory.md` explains the fields."""

    model: str
    counted_by: str  # analytic or traced
    parameters: int
    active_parameters: int
    weights_bytes: int
    peak_bytes: int
    peak_bytes_low: int
    peak_bytes_high: int
    at_peak: dict[str, int]
    bound_by: str
    basis: str  # measured, or transferred from other kinds of job
    warnings: list[str]
    record: Record
    kv_bytes: int = 0
    offloaded_bytes: int = 0
    peak_allocated_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    gpu: str | None = None
    capacity_bytes: int | None = None
    verdict: str | None = None
    fits: bool | None = None
    changes: list[Change] = field(default_factory=list)
    batch: int | None = None
    context: int | None = None
    max_batch: int | None = None
    max_context: int | None = None
    weight_dtype: str | None = None
    kv_dtype: str | None = None
    weights_by_role: dict[str, int] | None = None
    # With an engine:
    kv_pool_bytes: int | None = None
    kv_pool_tokens: int | None = None
    engine_starts: bool | None = None
    max_concurrency: int | None = None
    # In training:
    train: str | None = None
    gradients_bytes: int | None = None
    master_weights_bytes: int | None = None
    optimizer_bytes: int | None = None
    model_states_bytes: int | None = None
    # From a trace:
    peak_tensor_bytes: int | None = None
    peak_phase: str | None = None
    live_at_peak: list[dict[str, Any]] | None = field(default=None, repr=False)
    timeline: list[Moment] | None = field(default=None, repr=False)


class Target(NamedTuple):
    device: Device | None
    warnings: list[str]


def find_target(gpu: str | None, gpus: int = 1) -> Target:
    """The named GPU when empty; or else the least free of the local ones that the job would use."""
    if gpu is not None:
        return Target(load_device(gpu), [])
    if not (local := visible_gpus()[:gpus]):
        return Target(None, [])
    tightest = min(local, key=lambda each: each.free_bytes)
    # Only its memory matters here, so an unknown GPU may borrow any other facts.
    like = known_device(tightest.name) or catalogue()["l4"]
    free_mib = max(tightest.free_bytes // MIB, 1)
    device = replace(like, id=f"the local {tightest.name}", memory_mib=free_mib + 1, reserved_mib=1)
    warnings = [f"The job needs {gpus} GPUs, and this machine shows {len(local)}."] * (
        len(local) < gpus
    )
    if (used_bytes := tightest.total_bytes - tightest.free_bytes) > GIB:
        warnings.append(f"{gib(used_bytes)} of the local GPU is in use, so only the rest counts.")
    return Target(device, warnings)


def judged(need: Need, device: Device | None) -> dict[str, Any]:
    """The fields of a result that follow from what a job needs and what the GPU has."""
    parts = {name: round(size) for name, size in need.parts.items() if round(size)}
    fields: dict[str, Any] = {
        "peak_bytes": round(need.peak_bytes),
        "peak_bytes_low": round(need.least_bytes),
        "peak_bytes_high": round(need.most_bytes),
        "peak_allocated_bytes": need.allocated_bytes and round(need.allocated_bytes),
        "peak_reserved_bytes": need.reserved_bytes and round(need.reserved_bytes),
        "at_peak": parts,
        "bound_by": max(parts, key=parts.__getitem__),
    }
    if device is None:
        return fields
    said = verdict(need.least_bytes, need.most_bytes, device.memory_bytes)
    fits = said != DOES_NOT_FIT and need.peak_bytes <= device.memory_bytes
    return fields | {
        "gpu": device.id,
        "capacity_bytes": round(device.memory_bytes),
        "verdict": said,
        "fits": fits,
    }


def cheapest_gpu(need_on: Callable[[Device], Need], above: Device) -> list[Change]:
    """The cheapest larger GPU, of those that `plan` considers, on which the job fits."""
    prices = {
        d: price for d in catalogue().values() if d.plan_default and (price := PriceList().of(d))
    }
    for device in sorted(prices, key=lambda device: prices[device].usd_per_hour):
        if (
            device.memory_bytes > above.memory_bytes
            and (need := need_on(device)).most_bytes <= device.memory_bytes
        ):
            return [Change({"gpu": device.id}, f"--gpu {device.id}", round(need.peak_bytes), False)]
    return []


def _largest(
    most_bytes: Callable[[int], float], capacity_bytes: float, start: int, limit: int
) -> int:
    """The largest size that fits, or 0. Memory is nearly linear, so secants land beside it."""
    (a, at_a), (b, at_b) = (start, most_bytes(start)), (2 * start, most_bytes(2 * start))
    for _ in range(4):
        if at_a == at_b:
            break
        guess = min(max(int(b + (capacity_bytes - at_b) * (b - a) / (at_b - at_a)), 1), limit)
        (a, at_a), (b, at_b) = (b, at_b), (guess, most_bytes(guess))
    too_large = first_passing(lambda size: most_bytes(size) > capacity_bytes, 1, limit, b + 1)
    return limit if too_large is None else too_large - 1


def job_needs(
    model: Architecture, options: Mapping[str, Any], calibration: Calibration, device: Device | None
) -> Needs:
    if "train" in options:
        return TrainingNeeds(model, options, calibration)
    return inference_needs(model, options, calibration, device)


def preflight(model: Architecture, options: Mapping[str, Any], calibration: Calibration) -> Memory:
    gpus = options.get("dp", 1) * options.get("cp", 1) * options.get("tp", 1) * options.get("pp", 1)
    device, warnings = find_target(options.get("gpu"), max(gpus, 1))
    needs = job_needs(model, options, calibration, device)
    batch, context, limit = needs.batch, needs.context, model.context or MOST_TOKENS
    fields = judged(needs.at(batch, context), device) | needs.facts()
    warnings = [*model.caveats, *warnings]
    if context > limit:
        warnings.append(f"{context:,} tokens exceed the model's context of {limit:,}.")
    if device is None and any(key in options for key in ENGINE_OPTIONS):
        warnings.append("An engine's pool depends on the GPU. Add --gpu.")
    if device and (host := load_tier("host", device, ())).free_bytes < fields["offloaded_bytes"]:
        warnings.append(f"It offloads more than a usual host's {gib(host.free_bytes)} holds.")
    if device:
        capacity_bytes = device.memory_bytes
        most_batch = options.get("global_batch", _MOST_BATCH) // options.get("dp", 1)
        largest = {
            "batch": _largest(
                lambda n: needs.at(n, context).most_bytes, capacity_bytes, batch, most_batch
            ),
            "context": _largest(
                lambda n: needs.at(batch, n).most_bytes,
                capacity_bytes,
                context,
                max(limit, context),
            ),
        }
        fields |= {f"max_{key}": size for key, size in largest.items()}
        if fields["verdict"] != FITS:

            def need_with(changed: Options, on: Device) -> Need:
                other = job_needs(model, {**options, **changed}, calibration, on)
                return other.at(other.batch, other.context)

            def trial(changed: Options) -> Need | None:
                need = need_with(changed, device)
                return need if need.most_bytes <= capacity_bytes else None

            smaller: list[Options] = [{key: size} for key, size in largest.items() if size]
            fields["changes"] = smallest_changes(options, needs, trial, smaller)
            fields["changes"] += cheapest_gpu(lambda on: need_with({}, on), device)
    return Memory(
        model=model.name,
        counted_by="analytic",
        parameters=model.parameters,
        active_parameters=model.active_parameters,
        batch=batch,
        context=context,
        weight_dtype=needs.weight_dtype,
        basis="measured" if needs.is_measured else "transferred",
        warnings=warnings,
        record=record(calibration, needs.engine if isinstance(needs, ServingNeeds) else None),
        **fields,
    )
