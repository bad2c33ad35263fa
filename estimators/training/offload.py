"""How long a layer's offloaded tensors take to move, and the CPU to update them.

All the GPUs of a node use its memory and its drive at once, so each gets an equal part.
"""

from ...models.hardware.tiers import BANDWIDTH_EFFICIENCY, port_bytes_per_s
from ...models.training.cluster import NodeGroup
from ...models.training.job import Training
from ...models.training.passes import ModelUnit
from ...models.training.rank_parameters import LayerState, RankParameters
from .tensors.layers import LayerCounter

_CPU_UPDATE_EFFICIENCY = 0.6  # assumed: the update's bandwidth over that of a plain copy


def cpu_update_bytes_per_s(nodes: NodeGroup, tier: str = "host") -> float:
    """Return the memory bandwidth with which the CPU updates one rank's state in a tier."""
    return _CPU_UPDATE_EFFICIENCY * nodes.tier(tier).link_bytes_per_s / nodes.node_gpus


def frozen_bytes(job: Training, state: LayerState) -> float:
    """Return the bytes in which a unit's weights move if they are not trained."""
    return min(state.base_bytes, state.parameters * job.compute_bytes)


def offload_times_s(
    rank: RankParameters, nodes: NodeGroup, unit: ModelUnit, state: LayerState
) -> dict[str, float]:
    """Return the seconds of each offloading task of a unit, by its field of `Unit`."""
    job = rank.job
    tiers = job.offloaded

    def copy_s(size_bytes: float, part: str = "") -> float:
        """Return the time of a copy between the GPU and a part's tier, or else the host."""
        tier = nodes.tier(tiers.get(part, "host"))
        port = port_bytes_per_s(nodes.device, "host")
        return size_bytes / min(port, tier.link_bytes_per_s / nodes.node_gpus)

    times_s = {}
    trained_bytes = state.trained * rank.trained_bytes
    if "weights" in tiers:
        share = rank.share(state, "weights")
        times_s["load_weights"] = copy_s(state.base_bytes * share, "weights")
        if job.is_full and "optimizer" not in tiers:  # what the GPU has updated goes back
            times_s["upload"] = copy_s(trained_bytes * share, "weights")
    if job.reference_model == "offloaded" or (job.reference_model != "none" and "weights" in tiers):
        size_bytes = frozen_bytes(job, state) * rank.share(state, "weights")
        times_s["load_reference"] = copy_s(size_bytes, "weights")
    if "activations" in tiers and not isinstance(unit, str) and job.has_backward:
        token_bytes = LayerCounter(rank).layer(unit).offloaded
        times_s["copy_activations"] = copy_s(token_bytes * job.micro_batch_tokens, "activations")
    if "optimizer" not in tiers:
        return times_s

    gpu_share = job.gpu_update_share if job.updates_on_cpu else 1
    cpu_share = 1 - gpu_share
    leaving_share = 1 if "gradients" in tiers else cpu_share
    gradient_bytes = leaving_share * (state.gradients / max(state.trained, 1)) * trained_bytes
    gradient_bytes *= rank.share(state, "gradients")
    times_s["offload_gradients"] = copy_s(gradient_bytes, "gradients")

    share = rank.share(state, "optimizer")
    optimizer_bytes = rank.optimizer_bytes(state) * share
    is_on_drive = tiers["optimizer"] == "nvme"
    others_on_drive = sum(tiers.get(part) == "nvme" for part in ("weights", "gradients"))
    drive_bytes = 2 * optimizer_bytes * is_on_drive + trained_bytes * share * others_on_drive
    drive_bytes_per_s = BANDWIDTH_EFFICIENCY * nodes.tier("nvme").bandwidth_gb_s * 1e9
    times_s["swap_optimizer"] = drive_bytes / (drive_bytes_per_s / nodes.node_gpus)

    cpu_bytes_per_s = cpu_update_bytes_per_s(nodes, "host" if is_on_drive else tiers["optimizer"])
    times_s["cpu_update"] = cpu_share * rank.update_traffic_bytes(state) / cpu_bytes_per_s

    stays_offloaded = "weights" in tiers and job.is_full
    new_weights_bytes = 0 if stays_offloaded else cpu_share * trained_bytes * share
    times_s["upload"] = copy_s(gpu_share * optimizer_bytes + new_weights_bytes)
    return times_s
