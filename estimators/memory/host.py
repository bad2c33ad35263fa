"""What a replica takes of its host: a core for each of its processes, and memory for offloads."""

from ...models.base.units import GIB
from ...models.hardware.bills import ReplicaNeeds
from ...models.llm.blocks import SINGLE_GPU
from ...models.llm.residual import NGRAM_ROLE
from ...models.llm.sizes import fullest_stage
from ...models.serving.engine_config import EngineConfig


def replica_needs(config: EngineConfig) -> ReplicaNeeds:
    """Return the GPUs, the processes and the host memory of one replica."""
    offloaded_bytes = config.tier("host").cache_gib * GIB
    if config.mechanisms.placement.offload_tier == "host":
        offloaded_bytes += config.offloaded.stored_bytes * config.gpus
    if config.engine.host_ngrams:  # The ranks of a node share one copy.
        whole = fullest_stage(config.architecture, SINGLE_GPU, config.precision)
        copies = min(config.nodes, config.parallel.attention_dp)
        offloaded_bytes += copies * whole.weights_by_role.get(NGRAM_ROLE, 0)
    return ReplicaNeeds(config.gpus, _processes(config), offloaded_bytes)


def _processes(config: EngineConfig) -> int:
    """Count the busy processes: a worker for each GPU, and those that feed them."""
    ranks = config.parallel.attention_dp
    match config.engine.name:
        case "vllm":  # Each rank has an API server, and an engine core that is a lone GPU's worker.
            return config.gpus + ranks * (1 if config.gpus == ranks else 2)
        case "sglang":  # The others tokenize and detokenize.
            return config.gpus + 2
        case "trtllm":
            return config.gpus + 1
    return 1
