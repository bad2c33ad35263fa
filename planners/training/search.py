"""The layouts of a training job that start and fit, fastest first.

A closed form ranks every layout. Down that list, those that fit are simulated. Layouts that offload
are ranked apart, and compete wherever they could beat the best that does not.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import cache, cached_property
from itertools import islice

from ...estimators.memory.overhead import DOES_NOT_FIT, FITS
from ...estimators.training.step_builder import StepPlanner
from ...estimators.training.step_plan import DataParallelGroup
from ...models.base.errors import InputError, flag
from ...models.base.settings import build, declared_options
from ...models.datasets.batches import Batches
from ...models.hardware.devices import load_device
from ...models.hardware.edits import Hardware
from ...models.hardware.mig import check_not_sliced
from ...models.scenarios.training import as_arguments
from ...models.training.cluster import Cluster, check_offload
from ...models.training.defaults import (
    Options,
    check_dtype_supported,
    training_job,
    usual_frameworks,
)
from ...models.training.job import Training, frameworks
from ...models.training.stages import check_divides
from ...sim.training.placement import data_parallel_groups, with_stages
from ..memory.node_tiers import usual_tier_sizes
from ..trainers.launch import trainer_for
from ..trainers.trainer import Trainer
from .candidate import Candidate
from .layouts import Layout, layouts, offloads_to_try
from .ranking import Ranker

# Each of these counts layouts of one framework.
MAX_SIMULATED = 24
_SCREENED = 2  # that are simulated to compare these GPUs with others
_MAX_HOPELESS = 20  # that are sized though none can fit, to say by how much
_MAX_SHORT_OF_HOST = 4  # that are kept to say what more host memory would give
# If no layout fits safely, tight ones count up to the first of these chances that any keeps to.
_OOM_CHANCES = (0.2, 0.5)
_WORTH_A_RISK = 1.02  # the speed-up for which a tight layout is shown beside safe ones
_WORTH_SCREENING = 1.05  # the speed-up that offload must promise, to be tried in a screening


class Search:
    """The search for one question, whose parsed options are `values`."""

    batches: Batches | None = None  # A data set's, which are set before any search.

    def __init__(
        self, planner: StepPlanner, values: Options, may_offload: bool | None = None
    ) -> None:
        self.planner = planner
        self.model = planner.model
        self.values = values
        self.gpus: int = values["gpus"]
        device = build(Hardware, values).edited(load_device(values["gpu"]))
        check_not_sliced(device, self.gpus)
        self.cluster = build(Cluster, {**usual_tier_sizes(values, device), **values})
        self.node_groups = self.cluster.node_groups(device, self.gpus)
        self._devices = [nodes.device for nodes in self.node_groups]
        for device in self._devices:
            check_dtype_supported(device, values)
            check_offload(device, values.get("offload", "none"))
        # The options of the job itself that the user fixed.
        self.fixed = {key: values[key] for key in values if key in declared_options(Training)}
        if may_offload is None:  # these three make it one job, which `memory` would size too
            may_offload = not self.fixed.keys() >= {"batch", "recompute", "zero"}
        self._may_offload = may_offload and not any(d.has_unified_memory for d in self._devices)
        self._fixed_for = cache(self._fixed_options)
        self._ranker = cache(
            lambda name: Ranker(planner, self._fixed_for(name), self.node_groups[0], self.batches)
        )
        self._layouts = cache(self._list_layouts)
        self._candidate = cache(self._started)
        self._is_screening = False
        # What the search finds along the way.
        self.refused = Counter[str]()  # how many layouts each of the framework's rules has refused
        self.nearest: Candidate | None = None  # the one that came nearest to fitting, and did not
        self.short_of_host: list[Candidate] = []  # the best that lack only host memory
        self.risky: list[Candidate] = []  # tight ones that beat all that are safer

    def changed(self, options: Options, freed: Collection[str] = ()) -> "Search":
        """Return the search with these options set, and with the `freed` ones left open."""
        kept = {key: value for key, value in self.values.items() if key not in freed}
        may_offload = self._may_offload or "offload" in freed
        changed = type(self)(self.planner, {**kept, **options}, may_offload)
        changed.batches = self.batches
        return changed

    @property
    def plain_job(self) -> Training:
        """The job before it has a layout or a framework's defaults."""
        return build(Training, {**self.fixed, "virtual_stages": 1, "stage_layers": ()})

    def _unsplit(self, framework: str, node_group: int = 0) -> Trainer:
        """Return the job before it has a layout, which shows what the framework can do for it."""
        options = {"framework": framework, "recompute": "full", **self.fixed, "virtual_stages": 1}
        return trainer_for(self.model, training_job(options), self._devices[node_group])

    @cached_property
    def _named_frameworks(self) -> list[str]:
        return usual_frameworks(self.fixed)

    @cached_property
    def _trl_options(self) -> Options:
        """What is assumed of DPO and GRPO, where the user left the framework open.

        TRL's printed settings run its own loss. Updates as small as these objectives make would be
        rounded away without fp32 master weights, which Megatron and DeepSpeed keep too.
        """
        is_open = "framework" not in self.fixed and self._named_frameworks == ["transformers"]
        if not is_open or self.fixed.get("objective", "sft") == "sft":
            return {}
        usual = {"framework": "trl", "loss": "tiled"}
        if self.fixed.get("train", "full") == "full" and "weight_dtype" not in self.fixed:
            usual["master_weights"] = "fp32"
        return {key: value for key, value in usual.items() if key not in self.fixed}

    @cached_property
    def _frameworks(self) -> list[str]:
        """Those of them that start here, and have settings for most of the job."""
        if len(names := self._named_frameworks) == 1:
            return names
        starting = list(filter(self._starts_in, names)) or names
        lacks = {name: len(self._unsplit(name).omissions()) for name in starting}
        names = [name for name in starting if lacks[name] == min(lacks.values())]
        return names[-1:] if self.gpus == 1 else names

    def leaner_loss(self) -> Options:
        """Return the leanest loss that the framework has, as an option, unless the user chose."""
        for name in reversed(self._frameworks):
            if "loss" not in self.fixed and (loss := self._unsplit(name).leaner_loss()):
                return {"loss": loss}
        return {}

    def _fixed_options(self, framework: str) -> Options:
        """Return the user's options, and TP overlap wherever it starts, since it costs nothing."""
        fixed = {**self._trl_options, "framework": framework, **self.fixed}
        if not all(device.computes_in("bf16") for device in self._devices):
            fixed.setdefault("dtype", "fp16")
        overlaps = all(self._unsplit(framework, n).overlaps_tp for n in range(len(self._devices)))
        if overlaps and fixed.get("sequence_parallel", True):
            fixed.setdefault("tp_overlap", True)
        return fixed

    def _list_layouts(self, framework: str, offloading: bool) -> list[Layout]:
        fixed = self._fixed_for(framework)
        offloads = [fixed.get("offload", "none")]
        if offloading:
            offloads = offloads_to_try(frameworks()[framework], self.cluster)
        return list(layouts(self.model, fixed, self.node_groups[0], self.gpus, offloads))

    def _started(self, framework: str, layout: Layout) -> Candidate | None:
        """Return a layout, if it divides the job and the framework and the nodes accept it."""
        try:
            job = training_job({**self._fixed_for(framework), **layout._asdict()})
            check_divides(self.model, job)
            trainers = (trainer_for(self.model, job, device) for device in self._devices)
            if messages := [message for each in trainers for message in each.refusals()]:
                self.refused.update(messages)
                return None
            groups = data_parallel_groups(self.planner, job, self.cluster, self.node_groups)
            job = with_stages(self.planner, job, groups[0].stage_nodes, self.cluster.even_split)
        except InputError:  # this layout cannot take one of the user's options
            return None
        return self._sized(layout, job, groups)

    def _sized(self, layout: Layout, job: Training, groups: list[DataParallelGroup]) -> Candidate:
        return Candidate(self.planner, layout, job, groups, self.batches)

    def _starting(self, framework: str, tried: Iterable[Layout]) -> Iterator[Candidate]:
        return filter(None, (self._candidate(framework, layout) for layout in tried))

    def divides(self) -> bool:
        """Return whether any layout divides these GPUs and the batch, which is quick to tell."""
        return any(self._layouts(name, False) for name in self._named_frameworks)

    def starts(self) -> bool:
        """Return whether any layout starts, whether or not it fits."""
        return any(map(self._starts_in, self._frameworks))

    def _starts_in(self, framework: str) -> bool:
        return any(self._starting(framework, self._layouts(framework, False)))

    def kernels_gpu_s(self) -> float:
        """Return a lower bound on the GPU-seconds of a step, on any number of these GPUs."""
        if self.cluster.other_gpus:
            return 0
        return min(self._ranker(name).kernels_gpu_s() for name in self._named_frameworks)

    def unlimited_share(self, best: Candidate) -> float:
        """Return the share of the best layout's step that would be left with no limit on memory.

        A multiple of these GPUs takes no fewer GPU-seconds than that, unless it has another
        framework.
        """
        if self.gpus == 1 and self._named_frameworks[1:]:
            return 0
        least_s = min(map(self._least_passes_s, self._frameworks))
        return min(least_s / self._ranker(best.job.framework).step_s(best.layout), 1)

    def _least_passes_s(self, framework: str) -> float:
        passes_s = map(self._ranker(framework).passes_s, self._layouts(framework, False))
        return min(passes_s, default=math.inf)

    def _ranked(self, framework: str, offloading: bool, to_beat_s: float) -> Iterator[Candidate]:
        """Yield the layouts that might fit and beat a time, from the fastest in closed form."""
        if offloading and to_beat_s <= self._least_passes_s(framework) < math.inf:
            return  # Offload saves memory, and no layout would gain from that.
        ranker = self._ranker(framework)
        every = self._layouts(framework, offloading)
        if offloading and to_beat_s < math.inf:  # No layout is faster for its offload.
            is_fast = cache(lambda *plain: ranker.passes_s(Layout(*plain)) < to_beat_s)
            every = [layout for layout in every if is_fast(*layout[:-1], "none")]
        capacity_bytes = max(device.memory_bytes for device in self._devices)
        hopeful = [
            layout
            for layout in every
            if ranker.min_bytes(layout) <= capacity_bytes and ranker.passes_s(layout) < to_beat_s
        ]
        ranked = self._starting(framework, sorted(hopeful, key=ranker.step_s))
        if first := next(ranked, None):
            yield first
            yield from ranked
        elif to_beat_s == math.inf and not self._is_screening:
            smallest = self._starting(framework, sorted(every, key=ranker.min_bytes))
            yield from islice(smallest, _MAX_HOPELESS)

    def _fitting(
        self, offloading: bool, most: int, to_beat_s: float = math.inf
    ) -> Iterator[Candidate]:
        """Yield each framework's ranked layouts that may fit, until `most` of them fit safely."""
        for framework in self._frameworks:
            safe = 0
            short_of_host = []
            for candidate in self._ranked(framework, offloading, to_beat_s):
                if candidate.verdict != DOES_NOT_FIT and not candidate.shortages:
                    yield candidate
                    safe += candidate.verdict == FITS
                    if safe == most:
                        break
                    if is_likely(candidate):
                        continue
                self.nearest = min(self.nearest or candidate, candidate, key=_excess)
                if candidate.verdict == FITS and list(candidate.shortages) == ["host"]:
                    short_of_host.append(candidate)
            self.short_of_host += short_of_host[:_MAX_SHORT_OF_HOST]

    def screened(self) -> list[Candidate]:
        """Return a few layouts that fit, of which the first is nearly the fastest of all."""
        self._is_screening = True
        try:
            return self.fastest(_SCREENED)
        finally:
            self._is_screening = False

    def fastest(self, most: int = MAX_SIMULATED) -> list[Candidate]:
        """Return the layouts that fit, fastest first. Tight ones count only if no other fits.

        Those that more likely run out of memory than not are never returned.
        """
        self.short_of_host = []
        plain = list(self._fitting(False, most))
        found = [each for each in plain if each.verdict == FITS]
        offloading = self._offloading(found, most)
        found += [each for each in offloading if each.verdict == FITS]
        for chance in _OOM_CHANCES:
            if not found:
                for tight in (plain, offloading):
                    found += [each for each in tight if each.oom_chance <= chance][:most]
        self.risky = [] if self._is_screening else _faster_tight(plain, found, most)
        return sorted(found, key=step_s)

    def _offloading(self, found: list[Candidate], most: int) -> list[Candidate]:
        """Return the layouts that fit only with offload, and could beat those `found` without."""
        if not self._may_offload or "offload" in self.fixed:
            return []
        to_beat_s = math.inf
        if found:
            best = min(found, key=step_s)
            to_beat_s = self._ranker(best.job.framework).passes_s(best.layout)
            to_beat_s /= _WORTH_SCREENING if self._is_screening else 1
        fit_anyway = {(each.job.framework, each.layout) for each in found}
        return [
            each
            for each in self._fitting(True, most, to_beat_s)
            if (each.job.framework, each.layout._replace(offload="none")) not in fit_anyway
        ]

    def warnings(self, best: Candidate) -> Iterator[str]:
        """Return what the user should know of the search that chose this layout."""
        if self._trl_options:
            yield f"With no --framework, this is for {as_flags(self._trl_options)}."


def _faster_tight(tried: list[Candidate], found: list[Candidate], most: int) -> list[Candidate]:
    """Return the tight layouts that clearly beat all those `found`, the likely ones first."""
    to_beat_s = min(map(step_s, found), default=math.inf) / _WORTH_A_RISK
    likeliest = sorted((each for each in tried if each.verdict != FITS), key=_oom_chance)[:most]
    faster = (each for each in likeliest if each.step_s < to_beat_s)
    return sorted(faster, key=lambda each: (not is_likely(each), each.step_s))


def step_s(candidate: Candidate) -> float:
    """The key that sorts candidates from the fastest. It simulates them."""
    return candidate.step_s


def is_likely(candidate: Candidate) -> bool:
    """Whether a layout more likely runs than runs out of memory."""
    return candidate.oom_chance <= _OOM_CHANCES[-1]


def _oom_chance(candidate: Candidate) -> float:
    return candidate.oom_chance


def _excess(candidate: Candidate) -> tuple[float, float]:
    """Return how far a layout is from fitting: first on the GPU, and then in its node."""
    gpu_excess = max(candidate.peak.high_bytes / candidate.capacity_bytes, 1)
    return gpu_excess, sum(candidate.tier_bytes.values())


def as_flags(options: Options) -> str:
    """Return options as they are typed after `roofcast train`."""
    return " ".join(f"{flag(key)} {value}" for key, value in as_arguments(options).items())
