"""The ways in which one replica may be split over GPUs of one type."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...models.base.errors import InputError, check_range
from ...models.hardware.devices import Device
from ...models.llm.architecture import Architecture
from ...models.llm.blocks import ParallelConfig
from ...models.serving.engines import EngineSpec
from ...models.serving.mechanisms import MAX_DEGREE

_POWERS_OF_TWO = tuple(2**power for power in range(8))
_STAGES = (1, 2, 3, 4, 6, 8)
_WIDEST_TP = 16  # Beyond this, all-reduces cost more than the GPUs add.
_WIDEST_EP = 72  # This is an NVL72 rack.
_USABLE_SHARE = 0.8  # A layout needs room beside its weights and its longest request.
# A replica may have this many times the GPUs that it needs. Expert parallelism gains for longer,
# since each GPU then reads fewer experts for a larger batch.
_MOST_GROWTH = 2
_MOST_EP_GROWTH = 8
# A pipeline makes no step quicker. It only frees memory, so it is tried where half as many stages
# would be at least this full.
_CROWDED_SHARE = 1 / 3


class Degrees(NamedTuple):
    """The degrees of parallelism that the user named. Those with none named are searched."""

    tp: Sequence[int] = ()
    pp: Sequence[int] = ()
    ep: Sequence[int] = ()
    attention_dp: Sequence[int] = ()
    dcp: Sequence[int] = ()

    def as_run_by(self, engine: EngineSpec) -> "Degrees":
        """Returns the degrees to search with an engine, which may give each GPU whole layers."""
        if not engine.splits_by_layer:
            return self
        named = itertools.product(*(each or [1] for each in self[:4]))
        stages = {engine.layout(ParallelConfig(*degrees)).pp for degrees in named}
        is_named = self.pp or max(self.tp, default=1) > 1
        return Degrees([1], sorted(stages) if is_named else (), [1], [1], self.dcp)

    def check(self, model: Architecture) -> None:
        """Raises an InputError for a named degree with which no layout splits the model."""
        for name, degrees in self._asdict().items():
            for degree in degrees:
                check_range(name, degree, 1, MAX_DEGREE)
        for name, degrees in self._asdict().items():
            for degree in degrees:
                pinned = self._replace(**{name: [degree]})
                sizes = sorted({*_POWERS_OF_TWO, *self.ep, *self.attention_dp})
                fewest = max(min(each, default=1) for each in pinned[2:])
                tps = pinned.tp or [size for size in sizes if size >= fewest] or [fewest]
                faults = [_split_fault(model, each) for each in pinned.combined(model, tps, [1])]
                if all(faults):
                    raise InputError(faults[0])

    def combined(
        self, model: Architecture, tps: Sequence[int], pps: Sequence[int]
    ) -> Iterator[ParallelConfig]:
        """Yields the named degrees with the usual values of the others, valid or not."""
        for tp, pp in itertools.product(self.tp or tps, self.pp or pps):
            ranks = [tp // size for size in _POWERS_OF_TWO[:4] if size < tp and tp % size == 0]
            usual_dps = [1, *ranks] if model.experts and pp == 1 else [1]
            for dp in self.attention_dp or usual_dps:
                # Ranks of several GPUs are worth their all-reduces only with expert parallelism.
                usual_eps = [tp] if 1 < dp < tp else dict.fromkeys([1, tp])
                # Data-parallel attention and DCP both avoid copies of the KV cache, so whoever
                # names the first has said how attention is split.
                most_dcp = 1 if self.attention_dp else model.most_dcp(max(tp // dp, 1))
                for ep in self.ep or (usual_eps if model.experts else [1]):
                    for dcp in self.dcp or dict.fromkeys([1, most_dcp if dp == 1 else 1]):
                        yield ParallelConfig(tp, pp, ep, dp, dcp)


def _split_fault(model: Architecture, parallel: ParallelConfig) -> str:
    """Says why the model cannot be split in this way, or returns ""."""
    try:
        parallel.check_ep()
        model.check_parallel(parallel)
    except InputError as error:
        return str(error)
    return ""


@dataclass(frozen=True)
class LayoutRules:
    """Lists the layouts of one model that could be the best on one type of GPU."""

    model: Architecture
    device: Device
    named: Degrees
    needed_bytes: float  # These are the weights and the KV cache of the longest request.

    def layouts(self, most_gpus: float) -> list[ParallelConfig]:
        """Returns the layouts of at most so many GPUs, the simplest of each size first."""
        node_gpus = self.device.gpus_per_node
        # Some models' experts divide evenly over 12, 24 or 48 GPUs.
        whole_nodes = range(2 * node_gpus, _WIDEST_EP + 1, node_gpus) if self.model.experts else ()
        even = (size for size in whole_nodes if self.model.experts % size == 0)
        tps = sorted({*_POWERS_OF_TWO, *even, *self.named.ep, *self.named.attention_dp})
        found = [
            each
            for each in dict.fromkeys(self.named.combined(self.model, tps, _STAGES))
            if each.tp * each.pp <= most_gpus
            and (self.named.tp or self._is_usual_stage(each))
            and (self.named.pp or self._is_usual_pipeline(each))
            and not _split_fault(self.model, each)
        ]
        return sorted(found, key=lambda each: each.tp * each.pp)

    @property
    def _fewest_gpus(self) -> int:
        """The smallest power of two that holds the model with room to work."""
        gpus = self.needed_bytes / (_USABLE_SHARE * self.device.memory_bytes)
        return int(2 ** math.ceil(math.log2(max(gpus, 1))))

    @property
    def _has_fabric(self) -> bool:
        """Whether nodes have a network card for each GPU, as those with NVLink or xGMI do.

        Between other machines, only a pipeline's hidden states are small enough to send.
        """
        return self.device.link in ("nvlink", "xgmi")

    def _is_usual_stage(self, parallel: ParallelConfig) -> bool:
        """Whether a stage of this size is worth trying."""
        device = self.device
        named = self.named
        if parallel.tp <= device.gpus_per_node or parallel.tp in (*named.ep, *named.attention_dp):
            return True
        if not self._has_fabric or (parallel.pp > 1 and not named.pp):
            return False
        domain_gpus = device.domain_gpus
        if parallel.attention_dp > 1 and parallel.ep > 1:
            return parallel.tp <= min(
                max(_MOST_EP_GROWTH * self._fewest_gpus, domain_gpus), _WIDEST_EP
            )
        return parallel.tp <= min(max(_MOST_GROWTH * self._fewest_gpus, domain_gpus), _WIDEST_TP)

    def _is_usual_pipeline(self, parallel: ParallelConfig) -> bool:
        """Whether so many stages are worth trying. They fill a part of a node, or whole nodes."""
        if parallel.pp == 1:
            return True
        gpus = parallel.tp * parallel.pp
        node_gpus = self.device.gpus_per_node
        if self.needed_bytes < _CROWDED_SHARE * gpus / 2 * self.device.memory_bytes:
            return False
        if gpus <= node_gpus:
            return node_gpus % gpus == 0
        # It crosses nodes only to fit, unless they have a cluster's network. A machine with one GPU
        # is rented alone.
        growth = _MOST_GROWTH if self._has_fabric else self._fewest_gpus > node_gpus > 1
        is_wide = bool(self.named.tp) or 2 * parallel.tp >= node_gpus
        return is_wide and gpus % node_gpus == 0 and gpus <= growth * self._fewest_gpus
