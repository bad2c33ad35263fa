"""The tasks of a training step, each as a vector of the amounts that fitted constants multiply.

`TaskPricer` counts a task's amounts once. `spent_s` then turns them into seconds under any
framework's constants, so that the fit can vary those without pricing an operator again.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from ...models.base.ops import AttentionOp, Collective, FloatOrArray, Floats, Op
from ...models.hardware.devices import Device
from ...models.records.calibration import Calibration, KernelConstants, TrainerConstants
from ...models.training.cluster import NodeGroup
from ...models.training.job import Training
from ...models.training.linear import HostWork, LayerCollective, PassOp
from ..kernel.demands import Work
from ..kernel.pricer import Pricer
from ..kernel.work import operator_work, peak_flops_per_s

# The kinds of kernel, in order: GEMMs, fused attention, eager attention's scores, and the rest.
_KERNELS = TrainerConstants._fields[: TrainerConstants._fields.index("link")]
_ATTENTION = _KERNELS.index("attention")
_SCORES = _KERNELS.index("scores")
_AMOUNTS = (
    *_KERNELS,  # The seconds of each kind, as fast as its benchmarks.
    # The seconds of collectives, inside a node and between nodes:
    *("link", "network"),  # those that the task waits for,
    *("dispatch_link", "dispatch_network"),  # those that take tokens to their experts,
    *("overlapped_link", "overlapped_network"),  # those that overlap its own kernels,
    *("rival_link", "rival_network"),  # and those of other tasks that run beside it.
    "lagging",  # Its kernels' seconds, times the deviations by which the slowest rank lags.
    # These are counts, each with a fitted time in `TrainerConstants`.
    *("hops", "launches", "hooks", "peers", "passes", "handovers", "steps"),
    *("awaited_launches", "awaited_hooks"),  # Queued kernels do not hide these.
    "offload",  # The seconds of transfers, and of updates by the CPU.
    "peak",  # The seconds of its GEMMs at the datasheet's peak.
)
_PLACES = {name: place for place, name in enumerate(_AMOUNTS)}
_FLASH_CAPABILITY = 8.0  # Before Ampere, only the slower memory-efficient attention runs.
_ASYNC_MMA_CAPABILITY = 9.0  # Hopper brought instructions that FlashAttention 2 leaves unused.
_GROUPED_GEMM_CAPABILITIES = (9, 10)  # On other GPUs, PyTorch launches a GEMM for each expert.
_UNFORESEEN_HOOKS = 2  # A routed module is not prefetched, so its hook also waits for its gather.
_HOST_OVERLAP = 4  # The host's time and the GPU's join by this p-norm, as launches queue up ahead.
SPENT_ON = ("products", "attention", "other_kernels", "layer_collectives", "stragglers", "host")


def task_amounts(**named: float) -> Floats:
    """Return a task with these amounts, and 0 of all others."""
    task = np.zeros(len(_AMOUNTS))
    for name, value in named.items():
        task[_PLACES[name]] = value
    return task


def amount(tasks: Floats, name: str) -> Floats:
    """Return one of the amounts of each task."""
    return tasks[..., _PLACES[name]]


def straggler_deviations(ranks: int) -> float:
    """Return how far the slowest of n normally spread ranks lags: about sqrt(2 ln n) deviations."""
    return math.sqrt(2 * math.log(ranks))


def with_stragglers(task: Floats, ranks: int) -> Floats:
    """Add to a task the wait for the slowest of its data-parallel ranks."""
    return task + task_amounts(lagging=task[: len(_KERNELS)].sum() * straggler_deviations(ranks))


def as_concurrent(task: Floats) -> Floats:
    """Return what a task's collectives add to another task that runs beside them."""
    return task_amounts(rival_link=task[_PLACES["link"]], rival_network=task[_PLACES["network"]])


def launch_wait_s(busy_s: FloatOrArray, launching_s: FloatOrArray) -> FloatOrArray:
    """Return how long a GPU that is busy for `busy_s` waits for the host to launch its kernels."""
    return (busy_s**_HOST_OVERLAP + launching_s**_HOST_OVERLAP) ** (1 / _HOST_OVERLAP) - busy_s


def spent_s(tasks: Floats, values: Floats) -> Floats:
    """Return each task's seconds on each of `SPENT_ON`.

    `values` are `TrainerConstants`, either one row for all tasks or a row for each.
    """
    fitted = TrainerConstants(*values.T)
    amounts = dict(zip(_AMOUNTS, tasks.T, strict=True))
    kernels_s = tasks[:, : len(_KERNELS)] * values[..., : len(_KERNELS)]
    kernels_s[:, _PLACES["low_experts"]] *= fitted.experts
    gemms_s = np.maximum(kernels_s[:, :_ATTENTION].sum(axis=1) * fitted.compute, amounts["peak"])
    attention_s = kernels_s[:, _ATTENTION:_SCORES].sum(axis=1) * fitted.compute
    attention_s += kernels_s[:, _SCORES] * fitted.memory
    others_s = kernels_s[:, _SCORES + 1 :].sum(axis=1) * fitted.memory
    gpu_s = gemms_s + attention_s + others_s

    waited_s, dispatch_s, overlapped_s, rival_s = (
        amounts[f"{prefix}link"] * fitted.link + amounts[f"{prefix}network"] * fitted.network
        for prefix in ("", "dispatch_", "overlapped_", "rival_")
    )
    links_s = waited_s + amounts["hops"] * fitted.hop_s + dispatch_s * fitted.dispatch
    links_s += np.maximum(overlapped_s * np.minimum(fitted.exposed, 1), overlapped_s - gpu_s)
    links_s += rival_s * np.minimum(fitted.contention, 1)
    lag_s = amounts["lagging"] * fitted.lag

    launching_s = amounts["launches"] * fitted.launch_s + amounts["peers"] * fitted.peer_s
    launching_s += amounts["hooks"] * fitted.hook_s
    host_s = launch_wait_s(gpu_s + links_s + lag_s, launching_s) + (
        amounts["awaited_launches"] * fitted.launch_s
        + amounts["awaited_hooks"] * fitted.hook_s * _UNFORESEEN_HOOKS
        + amounts["passes"] * fitted.pass_s
        + amounts["handovers"] * fitted.handover_s
        + amounts["steps"] * fitted.step_s
    )
    others_s += amounts["offload"] * fitted.offload
    return np.column_stack([gemms_s, attention_s, others_s, links_s, lag_s, host_s])


class RankGroup(NamedTuple):
    """A process group of `size` GPUs, whose ranks lie `stride` apart."""

    size: int
    stride: int
    network_bytes_per_s: float | None = None  # It is set if the group spans both kinds of node.


def _work_without_side_passes(op: Op, device: Device) -> Work:
    """A training pass lists its casts and copies as kernels of their own."""
    return operator_work(op, device)._replace(extra_passes_s=0.0)


def operator_timer(device: Device, calibration: Calibration) -> Callable[[Op], float]:
    """Return a cached function that gives an operator's seconds on a device."""
    pricer = Pricer(device, calibration, count_work=_work_without_side_passes)
    return cache(lambda op: float(pricer.roofline_s(op)))


class TaskPricer:
    """Turns operators and collectives into a task's amounts, on one kind of node."""

    def __init__(
        self, nodes: NodeGroup, calibration: Calibration, timer: Callable[[Op], float] | None = None
    ) -> None:
        self._nodes = nodes
        self._time_s = timer or operator_timer(nodes.device, calibration)

    def total(self, items: list[PassOp], job: Training) -> Floats:
        """Return the task that runs these kernels and collectives one after the other."""
        device = self._nodes.device
        capability = device.cuda_capability or _FLASH_CAPABILITY
        is_older = capability >= _ASYNC_MMA_CAPABILITY and job.traits.older_attention
        is_older |= capability < _FLASH_CAPABILITY
        has_groups = int(capability) in _GROUPED_GEMM_CAPABILITIES
        launches_each_expert = not (has_groups or job.traits.fused_ops or job.looped_experts)
        # Ranks are numbered as frameworks do: tensor, context, data, and pipeline last.
        ranks = {
            "tp": RankGroup(job.tp, 1),
            "cp": RankGroup(job.cp, job.tp),
            "ep": RankGroup(job.ep, job.expert_tp),
        }
        task = task_amounts()
        for item in items:
            if isinstance(item, LayerCollective):
                prefix = "overlapped_" * item.is_overlapped + "dispatch_" * (item.kind == "ep")
                group = ranks[item.kind]
                task += self.collective(item.collective, item.size_bytes, group, prefix, item.top_k)
                continue
            if isinstance(item, HostWork):
                task[_PLACES["awaited_" * item.is_awaited + item.kind]] += item.times
                continue
            kind = "older_attention" if is_older and isinstance(item.op, AttentionOp) else item.kind
            task[_PLACES[kind]] += self._time_s(item.op) * item.times
            task[_PLACES["launches"]] += item.times
            if launches_each_expert and kind == "experts":  # from C++, in about half the time
                task[_PLACES["launches"]] += item.times * getattr(item.op, "batch", 1) / 2
            if kind.endswith(("product", "experts")):
                peak = peak_flops_per_s(getattr(item.op, "dtype", "bf16"), device)
                task[_PLACES["peak"]] += item.op.flops / peak * item.times
        return task

    def collective(
        self, kind: str, size_bytes: float, ranks: RankGroup, prefix: str = "", top_k: int = 1
    ) -> Floats:
        """Return the task of one collective. `prefix` picks the amounts that its time goes to.

        Every such group runs at once, so each GPU has just its own network card. A ring enters a
        node by the cards of all its members there, and goes as fast as its slower part. A token
        that has `top_k` destinations crosses to each node once, as in DeepEP.
        """
        if ranks.size <= 1 or not size_bytes:
            return task_amounts()
        per_node = min(ranks.size, max(self._nodes.domain_gpus // ranks.stride, 1))
        if ranks.network_bytes_per_s is not None:  # It spans at least one node of each kind.
            per_node = min(per_node, math.ceil(ranks.size / 2))
        nodes = math.ceil(ranks.size / per_node)
        link_s = network_s = hops = 0.0
        if per_node > 1:
            local_bytes = size_bytes / nodes if kind == "all_to_all" else size_bytes
            link_s = self._time_s(Collective(kind, kind, local_bytes, per_node))
        if nodes > 1:
            bytes_per_s = ranks.network_bytes_per_s or self._nodes.network_bytes_per_s
            if kind == "all_to_all":
                network_s = size_bytes * (1 - 1 / nodes) / bytes_per_s
                network_s *= nodes * (1 - (1 - 1 / nodes) ** top_k) / top_k
            else:
                sent_bytes = float(Collective(kind, kind, size_bytes, ranks.size).bytes_moved)
                network_s = sent_bytes / per_node / bytes_per_s
            # An all-reduce goes up and down a tree, and a gather or a scatter around a ring.
            depth = math.log2(nodes)
            hops = {"all_to_all": depth, "all_reduce": 2 * depth}.get(kind, nodes - 1)
        times_s = {f"{prefix}network": network_s, f"{prefix}link": max(link_s - network_s, 0)}
        return task_amounts(**times_s, hops=hops, launches=2)

    def traffic(self, kind: str, size_bytes: float, launches: float = 1) -> Floats:
        """Return the task of kernels that only stream, at a usual share of the DRAM's bandwidth."""
        bytes_per_s = KernelConstants().memory * self._nodes.device.bytes_per_s
        return task_amounts(**{kind: size_bytes / bytes_per_s}, launches=launches)
