"""Sets the parts of an engine's traced step beside their estimates."""

import math
from typing import NamedTuple

import numpy as np

from ...estimators.kernel.parts import FACTOR_KINDS, RESOURCES, TIMES, time_factors
from ...estimators.serving.constants import ServingConstants, serving_vector
from ...estimators.serving.pricing import EnginePricer
from ...estimators.serving.step import padded_tokens, step_classes
from ...estimators.serving.step_time import StepClasses, with_waits
from ...models.base.errors import InputError
from ...models.base.ops import Floats, Gemm
from ...models.llm.architecture import CountedOps
from ...models.llm.attention import Attention, LatentAttention
from ...models.llm.recurrent import Recurrent
from ...models.llm.sparse import PooledAttention
from ...models.records.calibration import Calibration
from ...models.scenarios.traced_batch import TracedBatch
from ...models.serving import operators
from ...models.serving.cuda_graphs import captured_graphs
from ...models.serving.engine_config import EngineConfig
from ...profilers.traces.gpu_trace import Step
from ...profilers.traces.kinds import KernelKind
from .comparisons import (
    PART_DOUBT,
    SIZE_TOLERANCE,
    Comparison,
    Estimate,
    check_experts,
    check_flops,
    check_times,
    has_exact_flops,
    kernel_comparisons,
    with_doubt,
)
from .steps import Kernels, TracedStep

_KINDS = {
    "gemm": [KernelKind.GEMM],
    "attention": [KernelKind.ATTENTION],
    "experts": [KernelKind.MOE],
}
# The kind that a trace shows each of `FACTOR_KINDS` as, by a word of its name. The rest are other.
_SHOWN_AS = {"gemm": "gemm", "attention": "attention", "moe": "experts"}
_SHOWN_AS |= dict.fromkeys(("collective", "dispatch"), "collectives")
_SHOWN = np.repeat(
    [next((_SHOWN_AS[w] for w in k.split("_") if w in _SHOWN_AS), "other") for k in FACTOR_KINDS],
    len(RESOURCES),
)
_ASSUMED_CONTEXT = 1024  # only to show an interval; attention is then not compared
_HOST_BOUND_SHARE = 0.25  # of a step's time, in which the GPU is idle
# These deviations are assumed.
_COLLECTIVE_NOISE = 0.15
_WAIT_NOISE = 0.02  # of the whole step
_HOST_NOISE = 0.15
_OTHER_MODE_DOUBT = 0.3  # An eager engine runs other small kernels than a compiled one.


class Batch(NamedTuple):
    """The sequences of a step. A length is None where neither the trace nor the user gives it."""

    decodes: int
    prompts: int
    tokens: int  # in all
    new: float  # tokens of each prompt
    prefix: float | None  # that each prompt had cached
    context: float | None  # of each decoding sequence

    @property
    def has_lengths(self) -> bool:
        """Whether it says all that the time of attention depends on."""
        lacks_prefix = self.prompts and self.prefix is None
        return not (lacks_prefix or (self.decodes and self.context is None))


def read_batch(mark: Step, stated: TracedBatch, config: EngineConfig) -> Batch:
    """Read a step's batch from its annotation, and take from the options what that leaves out."""
    decodes = mark.decode_requests or (mark.decode_tokens or 0) // config.decode_query_len
    prompts = mark.prefill_requests or int(bool(mark.prefill_tokens))
    new = (mark.prefill_tokens or stated.traced_prompt_tokens or 0) / max(prompts, 1)
    if not (decodes or prompts):
        if stated.traced_prompt_tokens:
            prompts = stated.traced_batch or 1
            new /= prompts
        else:
            decodes = stated.traced_batch or 0
    if not (new if prompts else decodes):
        raise InputError(
            "does not say what its steps ran. For decoding, add --traced-batch and "
            "--traced-context; for prompts, add --traced-prompt-tokens."
        )
    context: float | None = stated.traced_context
    reach = context
    if prompts and mark.prefill_pairs:  # Equal prompts with this reach have as many pairs.
        reach = mark.prefill_pairs / (new * prompts)
    elif prompts and mark.prefill_context_tokens:
        reach = mark.prefill_context_tokens / prompts
    if decodes and mark.decode_context_tokens:
        context = mark.decode_context_tokens / decodes
    tokens = round(new * prompts) + (mark.decode_tokens or decodes * config.decode_query_len)
    return Batch(decodes, prompts, tokens, new, reach and max(reach - new, 0), context)


class EngineSteps:
    """Compares traced steps with one deployment. `notes` gathers what the user should know.

    `ranks` counts those whose traces are given.
    """

    def __init__(
        self, config: EngineConfig, calibration: Calibration, stated: TracedBatch, ranks: int
    ) -> None:
        self.config = config
        self.notes: list[str] = []
        self._stated = stated
        self._has_all_ranks = ranks >= config.gpus
        self._pricer = EnginePricer(config.device, calibration, config.engine, config.throttle)
        self._vector = serving_vector(calibration, config)
        self._layers = _attention_layers(config)
        if config.draft:
            passes = config.mechanisms.generation.draft_tokens
            self._layers += passes * _attention_layers(config.draft)

    def batch(self, step: TracedStep) -> Batch:
        """Return what a step ran."""
        return read_batch(step.mark, self._stated, self.config)

    def classes(self, batch: Batch) -> StepClasses:
        """Return the whole step as the deployment would run it."""
        layers, head = self._operators(batch, is_padded=True)
        sizes = np.array([[batch.tokens], [batch.decodes], [batch.prompts]], float)
        return step_classes(self.config, self._pricer.total(layers + head)[None], *sizes)

    def _operators(self, batch: Batch, is_padded: bool) -> tuple[CountedOps, CountedOps]:
        """Return the operators of a step's layers, and those of its output layer and sampler."""
        config = self.config
        tokens = float(batch.tokens)
        if is_padded:
            sizes = np.array([[tokens], [batch.prompts]])
            tokens = padded_tokens(sizes[0], sizes[1], captured_graphs(config)).item()
        ops = operators.token_operators(config, tokens)
        ops += operators.cross_dp_operators(config, batch.tokens * config.parallel.attention_dp)
        if batch.prompts:
            ops += operators.attention_operators(
                config, batch.prompts, batch.new, batch.prefix or 0
            )
        context = batch.context or _ASSUMED_CONTEXT
        if batch.decodes and batch.prompts:
            ops += operators.mixed_decode_operators(config, batch.decodes, context)
        elif batch.decodes:
            ops += operators.attention_operators(config, batch.decodes, None, context)
        sampled = batch.prompts + batch.decodes * config.decode_query_len
        return ops, operators.sampling_operators(config, sampled)

    def compare(self, step: TracedStep) -> list[Comparison]:
        """Return a step's comparisons. If it is not of this deployment, raise with the cause."""
        config = self.config
        batch = self.batch(step)
        kernels = step.kernels
        is_replayed = bool(kernels.is_replayed.any())
        layers, head = self._operators(batch, is_replayed)
        check_experts(kernels, bool(config.architecture.experts))
        if config.gpus == 1 and kernels.of([KernelKind.COLLECTIVE]).sum() > self._layers:
            raise InputError("it has collectives in each layer, which one GPU does not need")
        steps = self._whole_steps(step)
        if steps:
            ops = layers + head
            is_confirmed = check_flops(_gemms(kernels), steps * _gemm_flops(ops))
            is_confirmed = is_confirmed or _check_largest_gemm(kernels, ops)
        else:
            kernels, ops, is_confirmed = self._some_layers(kernels, layers)
        parts = self._pricer.total(ops)[TIMES]
        estimates = {kind: _estimate(parts * (kind == _SHOWN)) for kind in (*_KINDS, "other")}
        kinds = {kind: own for kind, own in _KINDS.items() if parts[kind == _SHOWN].any()}
        is_hybrid = any(isinstance(block, Recurrent) for block, _ in config.architecture.blocks)
        found = kernel_comparisons(kernels, kinds, estimates, max(steps, 1), is_hybrid)
        if not batch.has_lengths:
            found = [each for each in found if each.kind not in ("attention", "all kernels")]
            self.notes.append(
                "Its steps do not say how long their sequences were, so attention is left out. "
                "Add --traced-context."
            )
        check_times(found, self._vector, is_confirmed)
        if (links := parts * (_SHOWN == "collectives")).any():
            found += self._collectives(kernels, _estimate(links), max(steps, 1))

        classes = self.classes(batch)
        if bool(classes.eager.item()) == is_replayed:
            ran, would = ("from", "without") if is_replayed else ("without", "from")
            self.notes.append(
                f"It has steps that ran {ran} CUDA graphs, which this deployment runs {would} "
                "them. They say nothing of its host, and little of its small kernels. Give "
                "--no-cuda-graphs or --max-graph-tokens as the server had them."
            )
            small = ("other", "collectives", "all kernels")
            found = [with_doubt(each, _OTHER_MODE_DOUBT * (each.kind in small)) for each in found]
        elif steps == 1:
            found += _host(step, classes, self._vector)
        return [with_doubt(each, 0 if steps else PART_DOUBT) for each in found]

    def _whole_steps(self, step: TracedStep) -> int:
        """Count the whole steps that a traced one holds. It is 0 if that has only some layers."""
        traced = len(step.kernels.layer_starts())
        steps, spare = divmod(traced, self._layers) if self._layers else (1, 0)
        if steps > 1 and not spare:  # Without annotations, each kernel then repeats as often.
            repeats = np.bincount(step.kernels.name)
            spare = (repeats == steps).sum() <= (repeats == 1).sum()
        if steps and spare:
            raise InputError(self._other_layers(traced))
        return steps

    def _other_layers(self, traced: int) -> str:
        return f"it has {traced} layers with attention, and the model has {self._layers}"

    def _some_layers(self, kernels: Kernels, ops: CountedOps) -> tuple[Kernels, CountedOps, bool]:
        """Cut a part of a step to whole layers. Return them, their operators, and whether shapes
        confirm those. Only shapes, or a pipeline's stages, tell fewer layers from another model."""
        starts = kernels.layer_starts()
        if len(starts) < 2:
            raise InputError(self._other_layers(len(starts)))
        kernels = kernels.at(slice(starts[0], starts[-1]))
        ops = [(op, count * (len(starts) - 1) / self._layers) for op, count in ops]
        stages = self.config.parallel.pp
        if stages > 1 and abs(len(starts) - self._layers / stages) <= 1:
            return kernels, ops, check_flops(_gemms(kernels), _gemm_flops(ops))
        if not has_exact_flops(_gemms(kernels), _gemm_flops(ops)):
            raise InputError(self._other_layers(len(starts)))
        self.notes.append(
            f"A step has only {len(starts)} of the model's {self._layers} layers with attention. "
            "Their shapes are the model's, so they stand for all."
        )
        return kernels, ops, True

    def _collectives(self, kernels: Kernels, estimate: Estimate, steps: int) -> list[Comparison]:
        """A collective also waits for the slowest rank. So each counts as the median of its name.
        Unless all ranks are traced, a time beyond the estimate is in doubt by half the excess."""
        sent = kernels.only([KernelKind.COLLECTIVE])
        times_s = sent.end_s - sent.start_s
        names, calls = np.unique(sent.name, return_counts=True)
        medians_s = [np.median(times_s[sent.name == name]) for name in names]
        if not (time_s := float(calls @ medians_s) / steps):
            return []
        found = Comparison("collectives", time_s, estimate, _COLLECTIVE_NOISE)
        excess = max(-found.errors(self._vector[None])[0], 0)
        return [found if self._has_all_ranks else with_doubt(found, excess / 2)]


def _attention_layers(config: EngineConfig) -> int:
    kinds = (Attention, LatentAttention, PooledAttention)
    return sum(count for block, count in config.architecture.blocks if isinstance(block, kinds))


def _estimate(times_s: Floats) -> Estimate:
    return lambda vectors: time_factors(*ServingConstants.of(vectors)[:2]) @ times_s


def _gemms(kernels: Kernels) -> Kernels:
    return kernels.only([KernelKind.GEMM])


def _gemm_flops(ops: CountedOps) -> float:
    return float(sum(count * op.flops for op, count in ops if isinstance(op, Gemm)))


def _check_largest_gemm(kernels: Kernels, ops: CountedOps) -> bool:
    """Tell whether the largest recorded weights are the model's, and refuse any that are not.

    The output layer runs outside a CUDA graph, so it has a shape even where no other GEMM does.
    """
    k, n = kernels.weights[kernels.weights.prod(axis=1).argmax()].tolist()
    sizes = np.array([(op.k, op.n) for op, _ in ops if isinstance(op, Gemm)])
    if k and not np.isclose(sizes, (k, n), SIZE_TOLERANCE).all(axis=1).any():
        raise InputError(f"it multiplies by weights of {k:,} x {n:,}, and the model has none such")
    return bool(k)


def _host(step: TracedStep, classes: StepClasses, vector: Floats) -> list[Comparison]:
    """Compare the time in which the GPU waits for the host, or the host's own if it sets the pace.

    The estimate includes the profiler's work, which is in doubt by as much as it is.
    """
    busy_s = float(step.kernels.own_s().sum())
    idle_s = max(step.wall_s - busy_s, 0)
    works_beside = bool(classes.overlapped.item() or classes.eager.item())
    is_bound = works_beside and idle_s > _HOST_BOUND_SHARE * step.wall_s
    if not (step.period_s or (is_bound and classes.eager.item())):
        return []
    classes = classes._replace(streamed=0 * classes.streamed, tokenised=0 * classes.tokenised)
    hidden_s = 0.0 if is_bound else busy_s
    profiler_s = step.profiler_s * (is_bound or not works_beside)

    def estimate(vectors: Floats) -> Floats:
        overheads = ServingConstants.of(vectors).overheads
        gpu_s = np.full((1, len(RESOURCES)), hidden_s / len(RESOURCES))
        time_s = with_waits(classes, overheads, gpu_s).host_s
        if not step.period_s:  # A lone step shows its launches, but not what prepares the next.
            idle = classes._replace(eager=0 * classes.eager)
            time_s = time_s - with_waits(idle, overheads, gpu_s).host_s
        return np.asarray(time_s + profiler_s * overheads.host)

    host_s = float(estimate(vector[None])[0])
    doubt_s = math.hypot(_HOST_NOISE * host_s, profiler_s)
    noise = math.hypot(_WAIT_NOISE, doubt_s / (host_s + hidden_s))
    return [Comparison("host", step.wall_s - hidden_s, estimate, noise, hidden_s)]
