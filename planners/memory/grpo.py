"""The peak of a GRPO trainer's GPU, over its update, generation and the sync of weights."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from ...estimators.memory.kv_pool import logged_tokens
from ...estimators.training.memory import StageMemory
from ...models.base.errors import InputError
from ...models.hardware.devices import catalogue
from ...models.training.job import Training
from ...models.training.rollout import COLOCATE, GENERATE, SERVER, completion_cap, length_warnings
from .generator import MEMORY_FRACTIONS, Generator, fullest_phase, phase_peaks, with_offloaded
from .model import Ladder, PeakMemory, Query
from .node_tiers import Shortage
from .training import TrainingMemory

_STAND_IN_GPU = "h100-sxm"  # for an answer with no GPU, in which no trainer's size depends on it


class GrpoMemory(TrainingMemory):
    """One layout of a GRPO job, with whatever generates on the same GPUs."""

    def __init__(self, query: Query) -> None:
        super().__init__(query)
        rollout = self._rollout
        assert rollout
        self._place = rollout.place
        if self._place == COLOCATE and not query.device:
            raise InputError("A colocated engine takes a share of the GPU. Name one with --gpu.")
        gpus = self.gpus
        if self._place == SERVER:
            gpus = rollout.rollout_gpus or rollout.rollout_tp or 1
        device = query.device or catalogue()[_STAND_IN_GPU]
        self._generator = Generator(
            query.model, self._job, rollout, device, gpus, query.calibration
        )
        self._has_engine = self._place != GENERATE and bool(query.device)
        self.is_measured = False

    def _fullest(self, job: Training) -> StageMemory:
        return super()._fullest(replace(job, completion_tokens=completion_cap(job)))

    def _phases(self, job: Training) -> dict[str, PeakMemory]:
        generator = self._generator
        if job is not self._job:
            generator = replace(generator, job=job)
        return phase_peaks(generator, job, self._fullest(job), self._overhead)

    def at(self, batch: int, context: int) -> PeakMemory:
        job = self._job
        if (batch, context) != (job.batch, job.context):
            job = replace(job, batch=batch, context=context)
        return fullest_phase(self._phases(job))[1]

    def _offloaded(self, node_gpus: int) -> dict[str, float]:
        tiers = super()._offloaded(node_gpus)
        if not self._has_engine:
            return tiers
        return with_offloaded(tiers, self._fullest(self._job), self._generator.rollout, node_gpus)

    @cached_property
    def shortages(self) -> list[Shortage]:
        lack = self._has_engine and self._generator.shortage
        return [*super().shortages, *([lack] if lack else [])]

    def warnings(self) -> list[str]:
        warnings = super().warnings() + length_warnings(self._job)
        if self._has_engine:
            warnings += self._generator.refusals
        if self._place == GENERATE and "rollout" not in self.query.options:
            warnings.append(
                "The trainer's own model generates, as it does by default in TRL. With vLLM or "
                "SGLang on the same GPUs it needs more: add --rollout colocate."
            )
        return warnings

    def result_fields(self) -> dict[str, Any]:
        phases = self._phases(self._job)
        fields = super().result_fields() | {
            "peak_phase": fullest_phase(phases)[0],
            "phase_bytes": {phase: round(peak.peak_bytes) for phase, peak in phases.items()},
        }
        if not self._has_engine:
            return fields
        config, pool = self._generator.config, self._generator.pool
        return fields | {
            "engine_starts": not (self._generator.shortage or self._generator.refusals),
            "kv_pool_bytes": round(self._generator.awake_bytes["kv_cache"]),
            "kv_pool_tokens": logged_tokens(config, pool),
            "max_concurrency": pool.sequences(config.context),
        }

    def ladders(self) -> Iterator[Ladder]:
        generator = self._generator
        rollout = generator.rollout
        if self._place == COLOCATE and not rollout.rollout_sleep:
            yield [{"rollout_sleep": True}]
        if self._has_engine:
            # An engine that does not start needs a larger share, and any other a smaller one.
            now = generator.memory_fraction
            shares = [each for each in MEMORY_FRACTIONS[::-1] if each < now]
            if generator.shortage:
                shares = [each for each in MEMORY_FRACTIONS if each > now]
            yield [{"rollout_memory_fraction": share} for share in shares]
            yield [{"rollout_tp": generator.tp * factor} for factor in (2, 4, 8)]
        yield from super().ladders()
        if self._place == COLOCATE and rollout.rollout_sleep and not rollout.offloaded:
            yield [{"rollout_offload": parts} for parts in ("optimizer", "optimizer+weights")]
        if self._place != SERVER:
            yield [{"rollout": SERVER}]
