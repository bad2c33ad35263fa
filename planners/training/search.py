"""The layouts of a training job that start and fit, fastest first.

A closed form ranks every split. Down that list, those that fit are simulated. Splits that offload
are ranked apart, and compete wherever they could beat the best that does not.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import fields, replace
from functools import cache, cached_property
from itertools import islice
from typing import NamedTuple

from ...estimators.memory.overhead import FITS
from ...estimators.training.step_builder import StepPlanner
from ...models.base.errors import InputError, flag
from ...models.base.settings import build
from ...models.hardware.devices import load_device
from ...models.hardware.edits import Hardware
from ...models.scenarios.training import TRAINING_ALIASES
from ...models.training.cluster import Cluster
from ...models.training.defaults import check_dtype_supported, training_job
from ...models.training.job import Training, frameworks
from ...models.training.stages import check_divides
from ...sim.training.placement import data_parallel_groups, run_step, with_stages
from ..memory.node_tiers import usual_tier_sizes
from ..trainers.launch import leaner_loss, omissions, refusals, tool_of
from ..trainers.rows import Run
from .layouts import Options, Ranker, Split, offloads_to_try, splits
from .results import Room, Simulated, room

SIMULATED = 24
_NEAREST_TRIED = 20  # splits that are sized, though none can fit, to say by how much
_SHORT_OF_HOST = 4  # splits that are kept, for each framework, to say what more host memory gives
# Of a GPU's memory. Of the measured runs that are tight, only those above it ran out of memory.
_TIGHT_SHARE = 0.95
_FIELDS = {each.name for each in fields(Training)}


class _Candidate(NamedTuple):
    split: Split
    job: Training
    room: Room


class Search:
    """The search for one question. `own` has the job's options that the user fixed."""

    def __init__(
        self, planner: StepPlanner, values: Options, may_offload: bool | None = None
    ) -> None:
        self.planner = planner
        self.values = values
        device = build(Hardware, values).edited(load_device(values["gpu"]))
        self.cluster = build(Cluster, {**usual_tier_sizes(values, device), **values})
        self.node_groups = self.cluster.node_groups(device, values["gpus"])
        self.own = {key: value for key, value in values.items() if key in _FIELDS}
        # With these three fixed, the question is about one job, which `memory` would size too.
        is_one_job = self.own.keys() >= {"batch", "recompute", "zero"}
        self._may_offload = not is_one_job if may_offload is None else may_offload
        self.nearest: Room | None = None  # of those that did not fit
        self.refused = Counter[str]()  # how many splits each of the framework's rules has refused
        self._short_of_host: list[_Candidate] = []
        self._fixed = cache(self._fixed_options)
        self._ranker = cache(lambda name: Ranker(planner, self._fixed(name), self.node_groups[0]))
        for site in self.node_groups:
            check_dtype_supported(site.device, values)

    def changed(self, options: Options, freed: Collection[str] = ()) -> "Search":
        """Return the search with these options set, and with the `freed` ones left open."""
        kept = {key: value for key, value in self.values.items() if key not in freed}
        return Search(self.planner, {**kept, **options}, self._may_offload or "offload" in freed)

    def _outline(self, framework: str) -> Run:
        """The job before it is split, which shows what the framework can do for it."""
        unsplit = {"framework": framework, "recompute": "full", **self.own, "virtual_stages": 1}
        return Run(self.planner.model, training_job(unsplit), self.node_groups[0].device)

    @cached_property
    def frameworks(self) -> list[str]:
        """The named one; or of Megatron and DeepSpeed, those with settings for most of the job."""
        if "framework" in self.own:
            return [self.own["framework"]]
        if any(self.own.get(key, 1) > 1 for key in ("tp", "pp", "cp", "ep")):
            return ["megatron"]
        both = ["megatron", "deepspeed"]
        if self.own.get("train", "full") != "full":  # Megatron-LM has no adapters
            return both[1:]
        starting = [name for name in both if self._starts(name)] or both
        lacks = {name: len(omissions(self._outline(name))) for name in starting}
        names = [name for name, count in lacks.items() if count == min(lacks.values())]
        return names[-1:] if self.values["gpus"] == 1 else names

    @property
    def leaner_loss(self) -> Options:
        """The leanest loss that the framework has a setting for, unless the user chose one."""
        losses = [leaner_loss(self._outline(name)) for name in reversed(self.frameworks)]
        loss = next(filter(None, losses), None)
        return {"loss": loss} if loss and "loss" not in self.own else {}

    def _fixed_options(self, framework: str) -> Options:
        """The user's, and overlapped tensor parallelism wherever it starts: it costs nothing."""
        fixed = {"framework": framework, **self.own}
        if not all(site.device.computes_in("bf16") for site in self.node_groups):
            fixed.setdefault("dtype", "fp16")
        run = self._outline(framework)
        if (tool := tool_of(run)) and fixed.get("sequence_parallel", True):
            overlaps = (
                tool.overlaps_tp(replace(run, device=site.device)) for site in self.node_groups
            )
            fixed.setdefault("tp_overlap", all(overlaps))
        return fixed

    def _splits(self, framework: str, offloading: bool) -> Iterator[Split]:
        fixed = self._fixed(framework)
        offloads = [fixed.get("offload", "none")]
        if offloading:
            offloads = offloads_to_try(frameworks()[framework], self.cluster)
        return splits(self.planner.model, fixed, self.node_groups[0], self.values["gpus"], offloads)

    def placed(self, job: Training) -> Training:
        """Return the job with its stages cut, or refuse one that the nodes cannot hold."""
        job = with_stages(self.planner, job, self.cluster, self.node_groups)
        data_parallel_groups(self.planner, job, self.cluster, self.node_groups)
        return job

    def _starting(self, framework: str, found: Iterable[Split]) -> Iterator[tuple[Split, Training]]:
        model = self.planner.model
        for split in found:
            try:
                job = training_job({**self._fixed(framework), **split._asdict()})
                check_divides(model, job)
                runs = (Run(model, job, site.device) for site in self.node_groups)
                messages = [message for run in runs for message in refusals(run)]
                self.refused.update(messages)
                if not messages:
                    yield split, self.placed(job)
            except InputError:  # a setting of the user's that this split cannot take
                continue

    @cached_property
    def starts(self) -> bool:
        """Whether any layout divides the job and is one that its framework starts."""
        return any(map(self._starts, self.frameworks))

    def _starts(self, framework: str) -> bool:
        return any(self._starting(framework, self._splits(framework, False)))

    def _ranked(
        self, framework: str, offloading: bool, slowest_s: float
    ) -> Iterator[tuple[Split, Training]]:
        ranker = self._ranker(framework)
        found = list(self._splits(framework, offloading))
        high_bytes = max(site.device.memory_bytes for site in self.node_groups)
        small = [split for split in found if ranker.least_bytes(split) <= high_bytes]
        hopeful = [split for split in small if ranker.passes_s(split) < slowest_s]
        is_empty = True
        for pair in self._starting(framework, sorted(hopeful, key=ranker.step_s)):
            is_empty = False
            yield pair
        if is_empty and slowest_s == math.inf:
            smallest = sorted(found, key=ranker.least_bytes)
            yield from islice(self._starting(framework, smallest), _NEAREST_TRIED)

    def _fitting(
        self, framework: str, offloading: bool, most: int, slowest_s: float = math.inf
    ) -> Iterator[_Candidate]:
        """Up to the `most`-th that fits safely."""
        short_of_host = 0
        for split, job in self._ranked(framework, offloading, slowest_s):
            own = room(
                self.planner,
                job,
                data_parallel_groups(self.planner, job, self.cluster, self.node_groups),
            )
            if own.fits:
                yield _Candidate(split, job, own)
                most -= own.verdict == FITS
                if not most:
                    return
                continue
            if not self.nearest or _excess(own) < _excess(self.nearest):
                self.nearest = own
            lacks_only_host = own.verdict == FITS and own.short_tiers == ["host"]
            if lacks_only_host and short_of_host < _SHORT_OF_HOST:
                self._short_of_host.append(_Candidate(split, job, own))
                short_of_host += 1

    def _simulated(self, candidate: _Candidate) -> Simulated:
        job = candidate.job
        own_roles = data_parallel_groups(self.planner, job, self.cluster, self.node_groups)
        steps = [run_step(self.planner, job, role) for role in own_roles]
        return Simulated(job, candidate.room, steps)

    def fastest(self, most: int = SIMULATED) -> list[Simulated]:
        """Return the layouts that fit. Those that only just fit count if no other does."""
        plain = [each for name in self.frameworks for each in self._fitting(name, False, most)]
        safe = {self._key(c): self._simulated(c) for c in plain if c.room.verdict == FITS}
        offloading: list[_Candidate] = []
        if self._may_offload and "offload" not in self.own:
            slowest_s = math.inf
            if safe:
                name, split = min(safe, key=lambda key: safe[key].slowest.step_s)
                slowest_s = self._ranker(name).passes_s(split)
            offloading = [
                each
                for name in self.frameworks
                for each in self._fitting(name, True, most, slowest_s)
                if (name, each.split._replace(offload="none")) not in safe
            ]
        found = [
            *safe.values(),
            *(self._simulated(c) for c in offloading if c.room.verdict == FITS),
        ]
        if not found:
            has_margin = any(map(_has_margin, plain + offloading))
            for tight in (plain, offloading):
                kept = [each for each in tight if _has_margin(each) or not has_margin]
                found += map(self._simulated, kept[:most])
        return sorted(found, key=lambda each: each.slowest.step_s)

    @staticmethod
    def _key(candidate: _Candidate) -> tuple[str, Split]:
        return candidate.job.framework, candidate.split

    def fastest_with_more_host(self) -> Simulated | None:
        """Return the best of the layouts that `fastest` passed over only for their host memory."""
        found = map(self._simulated, self._short_of_host)
        return min(found, key=lambda each: each.slowest.step_s, default=None)


def _has_margin(candidate: _Candidate) -> bool:
    return candidate.room.need.peak_bytes <= _TIGHT_SHARE * candidate.room.capacity_bytes


def _excess(own: Room) -> tuple[float, float]:
    return max(own.need.high_bytes / own.capacity_bytes, 1), sum(own.tier_bytes.values())


def flags(options: Options) -> str:
    """Return these options as they are typed after `roofcast train`."""
    names = {own: alias for alias, own in TRAINING_ALIASES.items()}
    return " ".join(f"{flag(names.get(key, key))} {value}" for key, value in options.items())
