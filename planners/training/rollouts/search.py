"""The ways to run GRPO on some GPUs, fastest first.

Generation shares the trainer's GPUs, or takes some for itself. Each such *split* has a search for
the trainer's layout. To simulate generation takes only milliseconds, so that and a closed form for
the trainer say which splits are worth a search.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, cached_property, partial
from itertools import islice
from typing import NamedTuple

from ....estimators.memory.overhead import FITS
from ....estimators.training.step_builder import StepPlanner
from ....estimators.training.step_plan import DataParallelGroup
from ....models.base.errors import InputError
from ....models.base.settings import with_options
from ....models.base.units import duration, plural
from ....models.serving.deployment import Deployment
from ....models.training.defaults import Options
from ....models.training.job import Training
from ....models.training.passes import sequence_flops
from ....models.training.rollout import (
    COLOCATE,
    GENERATE,
    SERVER,
    Rollout,
    completion_cap,
    length_warnings,
    rollout_of,
)
from ...memory.generator import MEMORY_FRACTIONS, Generator
from ..candidate import Candidate
from ..layouts import Layout
from ..search import MAX_SIMULATED, Search, step_s
from .generation import Generation, completion_lengths
from .iteration import SLEEP_S, Iteration, Phases, Update, padded_job

_TPS = (1, 2, 4, 8, 16, 32)  # that are tried for the engine
_MAX_LAYOUTS = 6  # of the trainer, in each split
_MAX_SPLITS = 3  # whose trainer is searched
_NEAR = 1.5  # A split is searched if its rough time is within this factor of the best.
_READ_SHARE = 0.9  # of the weights that a token uses, since few rows of the embedding are read
_ROUGH_MFU = 0.35  # It only orders the splits.
_SHARE_WITH_ROOM = 0.5  # assumed: of an iteration that is short of memory, the least that stays
_ENGINE_ERROR = 0.5  # of its own memory, which a share leaves spare so that it surely starts
_WORTHWHILE_SPEED_UP = 1.1


class Split(NamedTuple):
    """Where generation runs, and how many GPUs train."""

    place: str
    trainer_gpus: int


class _Trainers(Search):
    """The layouts of a trainer that leave room for the smallest generator that starts."""

    generators: Callable[[], list[Generator]]  # from the leanest; they take a while to find

    def _sized(self, layout: Layout, job: Training, groups: list[DataParallelGroup]) -> Candidate:
        return Update(self.planner, layout, job, groups, self.generators()[0])


class RolloutSearch(Search):
    """The search for one question about GRPO. Its `gpus` are all that train or generate."""

    def __init__(
        self, planner: StepPlanner, values: Options, may_offload: bool | None = None
    ) -> None:
        super().__init__(planner, values, may_offload)
        given = super().plain_job
        rollout = rollout_of(values, given)
        assert rollout
        self._rollout = rollout
        self._length_warnings = length_warnings(given)
        self._job = replace(given, completion_tokens=completion_cap(given))
        if self.cluster.other_gpus:
            raise InputError("--other-gpus is not modelled for GRPO. Drop it.")
        if (rollout.rollout_gpus or 0) >= self.gpus or (rollout.place, self.gpus) == (SERVER, 1):
            raise InputError(
                f"--gpus {self.gpus} counts those that generate, and leaves none to train. Raise "
                "it, or lower --rollout-gpus."
            )
        self._trainers = cache(self._trainers_of)
        self._generators = cache(self._generators_of)
        self._generations: dict[tuple[Deployment, int], Generation] = {}
        self._with_fraction = cache(lambda own, share: own.changed(rollout_memory_fraction=share))

    def _generators_of(self, split: Split) -> list[Generator]:
        """Return each way to generate in a split, from the leanest.

        A colocated engine has the least share of the GPU in which it safely starts.
        """
        rollout, nodes = self._rollout, self.node_groups[0]
        gpus = self.gpus - split.trainer_gpus or self.gpus
        placed = with_options(rollout, rollout=split.place)
        if split.place == SERVER:
            placed = with_options(placed, rollout_gpus=gpus)
        plain = Generator(
            self.model, self._job, placed, nodes.device, gpus, self.planner.calibration
        )
        if split.place == GENERATE:
            return [plain]
        tps = [plain.tp] if rollout.rollout_tp else self._engine_tps(plain)
        found = [plain.changed(rollout_tp=tp) for tp in reversed(tps)]
        if split.place == COLOCATE:
            sleeps = [True, False] if rollout.rollout_sleep is None else [rollout.rollout_sleep]
            found = [
                self._least_share(each).changed(rollout_sleep=sleep)
                for sleep in sleeps
                for each in found
            ]
        self.refused.update(message for each in found for message in each.refusals)
        found = [each for each in found if not each.refusals]
        return [each for each in found if not each.shortage] or found[:1]

    def _engine_tps(self, plain: Generator) -> list[int]:
        """Return the degrees within one NVLink domain, or else the least that starts at all."""
        dividing = [tp for tp in _TPS if plain.gpus % tp == 0 and self.model.splits_over(tp)]
        within = [tp for tp in dividing if tp <= self.node_groups[0].domain_gpus]
        share = self._rollout.rollout_memory_fraction or MEMORY_FRACTIONS[-1]
        starting = (
            tp
            for tp in dividing[len(within) - 1 :]
            if not plain.changed(rollout_tp=tp, rollout_memory_fraction=share).shortage
        )
        is_within = dividing == within or (least := next(starting, within[-1])) in within
        return within if is_within else [least]

    def _least_share(self, generator: Generator) -> Generator:
        if self._rollout.rollout_memory_fraction:
            return generator
        for fraction in MEMORY_FRACTIONS:
            sized: Generator = self._with_fraction(generator, fraction)
            spare_bytes = sized.pool.size_bytes - sized.pool.prefill_bytes(sized.config.context)
            if (
                spare_bytes > _ENGINE_ERROR * sized.awake_bytes["engine_overhead"]
                and not sized.shortage
            ):
                break
        return sized

    def _largest_share(self, generator: Generator, room_bytes: float) -> Generator:
        """Give a colocated engine up to this much more, until its pool holds its whole batch."""
        if generator.rollout.place != COLOCATE or self._rollout.rollout_memory_fraction:
            return generator
        most = generator.memory_fraction + room_bytes / generator.device.total_bytes
        sized = generator
        for fraction in MEMORY_FRACTIONS:
            if generator.memory_fraction < fraction <= most and not sized.holds_batch:
                sized = self._with_fraction(generator, fraction)
        return sized

    def _generation(self, generator: Generator) -> Generation:
        key = (generator.deployment, generator.gpus)
        if key not in self._generations:
            self._generations[key] = Generation(generator)
        return self._generations[key]

    def _generating_s(self, generator: Generator) -> float:
        return self._generation(generator).time_s + SLEEP_S * bool(generator.rollout.rollout_sleep)

    def _trainers_of(self, split: Split) -> _Trainers:
        chosen = {"gpus": split.trainer_gpus, "completion_tokens": self._job.completion_tokens}
        trainers = _Trainers(self.planner, {**self.values, **chosen}, self._may_offload)
        trainers.generators = partial(self._generators, split)
        trainers.refused = self.refused
        return trainers

    @property
    def _shared_splits(self) -> list[Split]:
        """The splits in which all GPUs do both: with an engine, and failing that with none."""
        places = [each for each in (COLOCATE, GENERATE) if each in self._rollout.places]
        if self.gpus % (self._rollout.rollout_tp or 1) and self._server_splits:
            return []
        return [Split(place, self.gpus) for place in places]

    @cached_property
    def _server_splits(self) -> list[Split]:
        """The splits with a server. Beyond one node, each side has whole nodes."""
        rollout = self._rollout
        if SERVER not in rollout.places:
            return []
        if rollout.rollout_gpus:
            return [Split(SERVER, self.gpus - rollout.rollout_gpus)]
        node_gpus = self.node_groups[0].node_gpus
        unit = node_gpus if self.gpus > node_gpus else 1
        unit *= math.ceil(self.gpus / unit / 16)  # so that a large cluster has few splits too
        counts = (n for n in range(unit, self.gpus, unit) if n % (rollout.rollout_tp or 1) == 0)
        return [Split(SERVER, self.gpus - n) for n in counts]

    @cached_property
    def _trainer_flops(self) -> tuple[float, float]:
        """The FLOPs of an iteration's scoring, and of its updates."""
        job, rollout = self._job, self._rollout
        policy = replace(padded_job(job, rollout), reference="none")
        forward, backward = (
            n * rollout.completions(job) for n in sequence_flops(self.model, policy)
        )
        passes = rollout.old_log_probs + (job.reference_model != "none")
        return passes * forward, rollout.rollout_epochs * (forward + backward)

    def _rough_step_s(self, split: Split) -> float:
        """Return a split's time for each step, with no regard to the trainer's layout or memory."""
        job, rollout = self._job, self._rollout
        generators = [
            self._largest_share(each, math.inf)
            for each in self._generators(split)
            if not each.shortage
        ]
        peak = split.trainer_gpus * self.node_groups[0].device.flops_per_s("fp16")
        scoring_s, update_s = (flops / (_ROUGH_MFU * peak) for flops in self._trainer_flops)
        generation_s = min(map(self._generating_s, generators), default=math.inf)
        phases = Phases(generation_s, scoring_s, update_s, weight_sync=0)
        return phases.total_s(rollout.rollout_async) / rollout.updates(job)

    def _starting_splits(self, splits: list[Split]) -> Iterator[Split]:
        for each in splits:
            trainers = self._trainers(each)
            if trainers.divides() and self._generators(each) and trainers.starts():
                yield each

    def starts(self) -> bool:
        if any(self._starting_splits(self._shared_splits)):
            return True
        if any(self._starting_splits(self._server_splits)):
            return True
        if not (self._shared_splits or self.refused):
            message = (
                f"No split of {plural(self.gpus, 'GPU')} leaves the trainer a layout that divides "
                "its batch. Give or change --rollout-gpus, or change --global-batch."
            )
            self.refused[message] += 1
        return False

    def _iterations(self, split: Split, most: int) -> list[Iteration]:
        """Return a split's best layouts, each with the fastest generator that fits beside it."""
        trainers = self._trainers(split)
        most = min(most, _MAX_LAYOUTS)
        found = []
        for update in (trainers.screened() if self._is_screening else trainers.fastest(most))[
            :most
        ]:
            assert isinstance(update, Update)
            rooms = ((each, update.room_bytes(each)) for each in self._generators(split))
            fitting = [
                self._largest_share(each, room_bytes)
                for each, room_bytes in rooms
                if room_bytes >= 0 or split.place == SERVER
            ]
            best = min(fitting, key=self._generating_s, default=update.generator)
            found.append(Iteration(update, best, self._generation(best)))
        self.nearest = self.nearest or trainers.nearest
        return [each for each in found if each.verdict == FITS] or found

    def fastest(self, most: int = MAX_SIMULATED) -> list[Candidate]:
        """Return the best of each split, fastest first; or all the layouts of the only one.

        A full search always shows the best split with a server, to compare.
        """
        shared = (
            self._iterations(each, most) for each in self._starting_splits(self._shared_splits)
        )
        by_split = list(islice(filter(None, shared), 1))
        # In turns, a server leaves GPUs idle that a colocated engine would use.
        is_settled = most < MAX_SIMULATED and any(
            found[0].generator.rollout.place == COLOCATE and not found[0].job.offloaded
            for found in by_split
        )
        to_beat_s = math.inf
        servers = self._starting_splits([] if is_settled else self._server_splits)
        for split in sorted(servers, key=self._rough_step_s):
            rough_s = self._rough_step_s(split)
            if rough_s > to_beat_s or len(by_split) == min(most + 1, _MAX_SPLITS):
                break
            if found := self._iterations(split, most):
                by_split.append(found)
                to_beat_s = min(to_beat_s, _NEAR * rough_s)
        fitting = [found for found in by_split if found[0].verdict == FITS] or by_split
        ranked = [sorted(found, key=step_s) for found in fitting]
        return sorted(ranked[0] if len(ranked) == 1 else [each[0] for each in ranked], key=step_s)

    @property
    def plain_job(self) -> Training:
        """The job at the mean length of its sequences, whose tokens a run counts."""
        return padded_job(self._job, replace(self._rollout, remove_padding=True))

    def kernels_gpu_s(self) -> float:
        """The trainer's kernels, and generation at the GPU's peak.

        That is every token's GEMMs or, if longer, a read of the weights for each token of the
        longest completion.
        """
        job, rollout, device = self._job, self._rollout, self.node_groups[0].device
        step_flops = (job.global_batch or 1) * sum(sequence_flops(self.model, super().plain_job))
        trainer_s = super().kernels_gpu_s() * sum(self._trainer_flops) / step_flops
        tokens = rollout.completions(job) * rollout.mean_tokens(job)
        model = self.model
        share = model.active_parameters / model.parameters
        read_bytes = (
            _READ_SHARE * share * min(self._weights_bytes(place) for place in rollout.places)
        )
        generating_s = max(
            2 * model.active_parameters * tokens / device.flops_per_s("fp16"),
            completion_lengths(job, rollout).max() * read_bytes / device.bytes_per_s,
        )
        return float(trainer_s + generating_s) / rollout.updates(job)

    def _weights_bytes(self, place: str) -> float:
        """Return the size of the weights with which one GPU would generate in this place."""
        alone = Rollout(rollout=place)
        device, calibration = self.node_groups[0].device, self.planner.calibration
        return Generator(self.model, self._job, alone, device, 1, calibration).config.weights_bytes

    def unlimited_share(self, best: Candidate) -> float:
        """More GPUs spare the update its savers, run larger batches, and can be split better."""
        assert isinstance(best, Iteration)
        place = best.generator.rollout.place
        if place == GENERATE and self._rollout.rollout is None:
            return 0  # More GPUs may hold an engine.
        saves_memory = best.job.offloaded or best.job.recompute != "none"
        is_ample = place == COLOCATE and best.generator.holds_batch and not saves_memory
        return 1 if is_ample else _SHARE_WITH_ROOM

    def warnings(self, best: Candidate) -> Iterator[str]:
        yield from super().warnings(best)
        yield from self._length_warnings
        if self._rollout.rollout_async is not None or SERVER not in self._rollout.places:
            return
        try:
            overlapped = self.changed({"rollout_async": True}).fastest(1)
        except InputError:  # There is only one GPU.
            return
        for other in islice(overlapped, 1):
            if other.rollout and other.step_s * _WORTHWHILE_SPEED_UP <= best.step_s:
                yield (
                    f"With --rollout-async --rollout-gpus {other.rollout.gpus}, a step would take "
                    f"{duration(other.step_s)}. The policy then learns from completions that are "
                    "one iteration old."
                )
