"""The tasks of a training step, each as the amounts that a framework's constants multiply."""

from typing import NamedTuple

import numpy as np

from ...models.base.ops import Collective, Floats, Op
from ...models.hardware.devices import Device
from ...models.records.calibration import POOLED, Calibration, KernelConstants, TrainerConstants
from ...models.training.cluster import NodeGroup
from ...models.training.job import GENERIC, Training, frameworks
from ...models.training.passes import LayerCollective, PassOp
from ..kernel import constants
from ..kernel.relatives import architecture_key
from ..kernel.roofline import roofline_cost
from ..kernel.work import operator_work, peak_flops_per_s

_KERNELS = TrainerConstants._fields[: TrainerConstants._fields.index("link")]
_ATTENTION, _SCORES = _KERNELS.index("attention"), _KERNELS.index("scores")  # products come first
_NEWER_INSTRUCTIONS = 9.0  # the compute capability that brought asynchronous matrix products
# A task's amounts: seconds of each kind of kernel at the benchmarked pace, and then these.
AMOUNTS = (
    *_KERNELS,
    *("link", "network", "hops"),  # of collectives that it waits for
    *("dispatch_link", "dispatch_network"),
    *("overlapped_link", "overlapped_network"),  # inside its layer
    *("rival_link", "rival_network"),  # of other tasks that run beside it
    "lagging",  # its kernels' seconds, times the deviations by which the slowest rank lags
    *("launches", "peers", "passes", "handovers", "steps"),
    "offload",  # seconds, which no constant changes
    "peak",  # the seconds of its FLOPs at the datasheet's peak
)
_PLACES = {name: place for place, name in enumerate(AMOUNTS)}
_HOST_OVERLAP = 4  # the p-norm of the host's time and the GPU's: launches queue up ahead
SPENT_ON = ("products", "attention", "other_kernels", "layer_collectives", "stragglers", "host")


def task_amounts(**named: float) -> Floats:
    own = np.zeros(len(AMOUNTS))
    for name, amount in named.items():
        own[_PLACES[name]] = amount
    return own


def amount(tasks: Floats, name: str) -> Floats:
    return tasks[..., _PLACES[name]]


def with_stragglers(task: Floats, ranks: int) -> Floats:
    """A step waits for the slowest data-parallel rank, which of n normally spread ones lies about
    sqrt(2 ln n) deviations behind."""
    return task + task_amounts(lagging=task[: len(_KERNELS)].sum() * np.sqrt(2 * np.log(ranks)))


def as_concurrent(task: Floats) -> Floats:
    return task_amounts(
        **{f"rival_{name}": float(amount(task, name)) for name in ("link", "network")}
    )


def trainer_groups(
    calibration: Calibration, framework: str, device: Device
) -> dict[str, str | None]:
    """The entries of `Calibration.training` that apply, from the widest to the narrowest."""
    own = None if framework == GENERIC else framework
    architecture = architecture_key(calibration.training, device)
    return {
        "all": POOLED,
        "framework": own,
        "vendor": None if device.vendor in ("NVIDIA", "") else device.vendor,
        "architecture": architecture or None,
        "device": constants.device_key(device),
        "port": own and f"{own} on {architecture}",
    }


def trainer_constants(calibration: Calibration, framework: str, device: Device) -> Floats:
    values: Floats = np.array(TrainerConstants()) * constants.training_device_factors(
        calibration, device
    )
    groups = trainer_groups(calibration, framework, device)
    del groups["device"]
    for key in groups.values():
        factors = calibration.training.get(key or "", {})
        values *= [factors.get(name, 1) for name in TrainerConstants._fields]
    return values


def spent_s(tasks: Floats, values: Floats) -> Floats:
    """Each task's seconds on each of `SPENT_ON`. `values` is a `TrainerConstants` for all, or for each."""
    own, of = TrainerConstants(*values.T), dict(zip(AMOUNTS, tasks.T, strict=True))
    kernels_s = tasks[:, : len(_KERNELS)] * values[..., : len(_KERNELS)]
    kernels_s[:, _KERNELS.index("low_experts")] *= own.experts
    attention_s = kernels_s[:, _ATTENTION:_SCORES].sum(axis=1) * own.compute
    products_s = kernels_s[:, :_ATTENTION].sum(axis=1) * own.compute
    products_s = np.maximum(products_s, of["peak"])
    attention_s += kernels_s[:, _SCORES] * own.memory
    others_s = kernels_s[:, _SCORES + 1 :].sum(axis=1) * own.memory
    gpu_s = products_s + attention_s + others_s

    def wire_s(prefix: str = "") -> Floats:
        return np.asarray(of[f"{prefix}link"] * own.link + of[f"{prefix}network"] * own.network)

    overlapped_s, exposed = wire_s("overlapped_"), np.minimum(own.exposed, 1)
    links_s = wire_s() + of["hops"] * own.hop_s + wire_s("dispatch_") * own.dispatch
    links_s += np.maximum(overlapped_s * exposed, overlapped_s - gpu_s)
    links_s += wire_s("rival_") * np.minimum(own.contention, 1)
    lag_s = of["lagging"] * own.lag
    busy_s, launching_s = (
        gpu_s + links_s + lag_s,
        of["launches"] * own.launch_s + of["peers"] * own.peer_s,
    )
    host_s = (busy_s**_HOST_OVERLAP + launching_s**_HOST_OVERLAP) ** (1 / _HOST_OVERLAP) - busy_s
    host_s += (
        of["passes"] * own.pass_s + of["handovers"] * own.handover_s + of["steps"] * own.step_s
    )
    return np.stack(
        [products_s, attention_s, others_s + of["offload"], links_s, lag_s, host_s], axis=-1
    )


class RankGroup(NamedTuple):
    """A group of GPUs, whose numbers lie `stride` apart."""

    size: int
    stride: int
    network_bytes_per_s: float | None = None  # if it spans both kinds of node


def layer_ranks(job: Training, axis: str) -> RankGroup:
    """Ranks are numbered as frameworks do: tensor, context, data, and pipeline last."""
    groups = {"tp": (job.tp, 1), "cp": (job.cp, job.tp), "ep": (job.ep, max(job.tp // job.ep, 1))}
    return RankGroup(*groups[axis])


class TaskPricer:
    """Operators and collectives into amounts, on one kind of node."""

    def __init__(self, site: NodeGroup, calibration: Calibration) -> None:
        self.site, self._calibration = site, calibration
        self._kernels: dict[str, KernelConstants] = {}
        self._known: dict[Op, tuple[float, float]] = {}

    def _time_s(self, op: Op) -> tuple[float, float]:
        """At the benchmarked pace, and at the datasheet's."""
        if op not in self._known:
            device, on_link = self.site.device, isinstance(op, Collective)
            demand = operator_work(op, device)
            if demand.kernel not in self._kernels:
                found = constants.kernel_constants(self._calibration, demand.kernel, device)
                self._kernels[demand.kernel] = found
            if not on_link:  # inputs are cast by kernels of their own
                demand = demand._replace(side_s=0.0)
            cost = roofline_cost(demand, self._kernels[demand.kernel], on_link)
            peak = peak_flops_per_s(getattr(op, "dtype", "bf16"), device)
            time_s = float(cost.total_s)
            self._known[op] = time_s, float(op.flops) / peak
        return self._known[op]

    def total(self, items: list[PassOp], job: Training) -> Floats:
        own, capability = task_amounts(), self.site.device.cuda_capability or 0
        is_older = frameworks()[job.framework].older_attention and capability >= _NEWER_INSTRUCTIONS
        for item in items:
            if isinstance(item, LayerCollective):
                prefix = "overlapped_" * item.is_overlapped + "dispatch_" * (item.axis == "ep")
                ranks = layer_ranks(job, item.axis)
                own += self.collective(item.collective, item.size_bytes, ranks, prefix)
                continue
            time_s, peak_s = self._time_s(item.op)
            kind = "older_attention" if is_older and item.kind == "attention" else item.kind
            own[_PLACES[kind]] += time_s * item.times
            own[_PLACES["launches"]] += item.launches * item.times
            own[_PLACES["peak"]] += peak_s * item.times * item.kind.endswith(("product", "experts"))
        return own

    def collective(
        self, kind: str, size_bytes: float, ranks: RankGroup, prefix: str = ""
    ) -> Floats:
        """Every such group runs at once, so each GPU has just its own network card.

        A ring enters a node by the cards of all its members there, and goes at the pace of its
        slower part.
        """
        if ranks.size <= 1 or not size_bytes:
            return task_amounts()
        site, is_bridged = self.site, ranks.network_bytes_per_s is not None
        near = min(ranks.size, max(site.domain_gpus // ranks.stride, 1))
        near = min(near, -(-ranks.size // 2)) if is_bridged else near
        nodes, link_s = -(-ranks.size // near), 0.0
        sent_bytes = float(Collective(kind, kind, size_bytes, ranks.size).bytes_moved)
        if near > 1:
            part_bytes = size_bytes / nodes if kind == "all_to_all" else size_bytes
            link_s = self._time_s(Collective(kind, kind, part_bytes, near))[0]
        if nodes == 1:
            return task_amounts(**{f"{prefix}link": link_s}, launches=2)
        speed = ranks.network_bytes_per_s or site.network_bytes_per_s
        if kind == "all_to_all":
            network_s, hops = size_bytes * (1 - 1 / nodes) / speed, float(np.log2(nodes))
        else:
            network_s = sent_bytes / near / speed
            hops = 2 * float(np.log2(nodes)) if kind == "all_reduce" else nodes - 1  # trees; rings
        times_s = {f"{prefix}network": network_s, f"{prefix}link": max(link_s - network_s, 0)}
        return task_amounts(**times_s, hops=hops, launches=2)

    def traffic(self, kind: str, size_bytes: float, launches: float = 1) -> Floats:
        """Kernels that only stream."""
        return task_amounts(
            **{kind: size_bytes / (0.85 * self.site.device.bytes_per_s)}, launches=launches
        )
