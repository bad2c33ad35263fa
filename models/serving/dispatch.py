"""How tokens reach their experts under data-parallel attention, and the memory that this takes.

Without an all-to-all kernel, every GPU gathers all the tokens and the outputs are scattered back.
With one, a token goes only to its experts' GPUs. `planners/engines` prints the flags that select
the kernel chosen here, so an estimate is of what the printed command runs.
"""

from dataclasses import replace

from ..base.dtypes import DTYPES, value_bytes
from ..base.ops import Collective, ExpertExchange, Moe, Op
from ..llm.feed_forward import Experts
from .engine_config import EngineConfig

MAX_LOW_LATENCY_TOKENS = 1024  # that one rank may send in a step; SGLang asserts this limit
_USUAL_LOW_LATENCY_TOKENS = 256  # vLLM's default with those kernels
_LOW_LATENCY_HIDDEN_SIZES = (
    2048,
    2560,
    3072,
    4096,
    5120,
    6144,
    7168,
    8192,
)  # DeepEP compiles these
_DEEPEP_CAPABILITIES = (9, 10)
_DEEPEP_NODE_GPUS = 8  # Its normal kernels forward tokens within groups of this many GPUs.
_DEEPEP_SMS = 20  # Both vLLM and SGLang give its normal kernels this many.
_LOW_LATENCY_BUFFERS = 4  # One sends and one receives, and each is doubled.
# Before these kernels send any token, the ranks tell each other how many will come.
_EXCHANGES_COUNTS = ("deepep_normal", "nvlink_two_sided")


def with_all_to_all(config: EngineConfig) -> EngineConfig:
    """Give a replica its engine's best kernel for the layout, with the defaults that it implies."""
    parallel = config.parallel
    if parallel.attention_dp == 1 or parallel.ep != parallel.tp or config.has_adapters:
        return config
    dtype = config.precision.of("experts")
    offered = (own for own, *dtypes in config.engine.all_to_all if dtype in dtypes or not dtypes)
    kernel = next((own for own in offered if _can_run(own, config)), None)
    if kernel == "deepep_normal":  # The host waits for the counts, which no CUDA graph can do.
        config = replace(config, engine=replace(config.engine, graph_tokens=0))
    if kernel == "deepep_low_latency":  # Its buffers grow with the limit on sequences.
        sequences = min(
            _USUAL_LOW_LATENCY_TOKENS, MAX_LOW_LATENCY_TOKENS // config.decode_query_len
        )
        config = replace(config, limits=config.limits._replace(max_num_seqs=sequences))
    return replace(config, all_to_all=kernel)


def _can_run(kernel: str, config: EngineConfig) -> bool:
    """Whether a kernel serves this GPU, layout and role. A server has one kernel for all steps."""
    device = config.device
    gpus = config.parallel.tp
    if device.link != "nvlink" or int(device.cuda_capability or 0) not in _DEEPEP_CAPABILITIES:
        return False
    if kernel.startswith("nvlink"):
        return gpus <= device.domain_gpus
    if not device.computes_in(config.precision.of("experts")):
        return False
    blocks = config.architecture.blocks
    hidden = next(block.expert_hidden for block, _ in blocks if isinstance(block, Experts))
    if kernel == "deepep_low_latency":
        return config.role == "decode" and hidden in _LOW_LATENCY_HIDDEN_SIZES
    fills_nodes = gpus <= _DEEPEP_NODE_GPUS or gpus % _DEEPEP_NODE_GPUS == 0
    return config.role == "prefill" and fills_nodes and hidden <= _LOW_LATENCY_HIDDEN_SIZES[-1]


def exchanges(config: EngineConfig, experts: Moe) -> list[Op]:
    """The collectives around one layer of `experts`, whose tokens are those of all the ranks."""
    gpus = config.parallel.tp
    size_bytes = 2.0 * experts.m * experts.k
    if not (kernel := config.all_to_all):
        kinds = ("all_gather", "reduce_scatter")
        return [Collective("dispatch", kind, size_bytes, gpus) for kind in kinds]
    ops: list[Op] = [
        ExpertExchange(
            "dispatch",
            kind,
            experts.m / gpus * experts.k * value_bytes(dtype),
            gpus,
            dtype=dtype,
            kernel=kernel,
            experts=experts.experts,
            top_k=experts.top_k,
            sms=_DEEPEP_SMS if kernel == "deepep_normal" else 0,
            imbalance=experts.rows * gpus / (experts.m * experts.top_k),
        )
        for kind, dtype in (("expert_dispatch", _sent_dtype(config)), ("expert_combine", "bf16"))
    ]
    counts = Collective("dispatch", "all_gather", 4.0 * experts.experts * gpus, gpus)
    return ops + [counts] * (kernel in _EXCHANGES_COUNTS)


def _sent_dtype(config: EngineConfig) -> str:
    """Tokens are quantised before they are sent, if the experts multiply in fewer bits."""
    dtype = config.precision.of("experts")
    if DTYPES[dtype].bits >= 16 or not config.device.computes_in(dtype):
        return "bf16"
    return "nvfp4" if dtype == "nvfp4" else "fp8"  # MXFP4 weights multiply 8-bit inputs.


def rank_tokens(config: EngineConfig) -> int:
    """The most tokens that one data-parallel rank sends in a step, which size its buffers."""
    sequences, tokens = config.limits
    if config.role == "decode":
        tokens = sequences * config.decode_query_len
    is_capped = config.all_to_all == "deepep_low_latency"
    return min(tokens, MAX_LOW_LATENCY_TOKENS) if is_capped else tokens


def exchange_bytes(config: EngineConfig) -> float:
    """One GPU's buffers for the tokens of all the ranks, and the experts' workspace for them.

    Buffers are sized for the worst routing, so they grow with the ranks and not with the load.
    """
    parallel = config.parallel
    blocks = (block for block, _ in config.architecture.blocks if isinstance(block, Experts))
    if parallel.attention_dp == 1 or not (block := next(blocks, None)):
        return 0
    token_bytes = 2 * block.expert_hidden
    pair_bytes = 2 * block.matrices(parallel)[1].outputs + token_bytes  # of a token and an expert
    tokens = rank_tokens(config)
    if config.all_to_all == "deepep_low_latency":  # Each expert has a slot for every token.
        slots = block.experts * -(-tokens // parallel.attention_tp)
        return slots * (_LOW_LATENCY_BUFFERS * token_bytes + pair_bytes)
    tokens *= parallel.attention_dp
    if config.all_to_all == "deepep_normal":  # It allocates for the tokens that do arrive.
        pairs = tokens * block.top_k / parallel.ep
        return 2 * min(pairs, tokens) * token_bytes + pairs * pair_bytes
    chunk_tokens = min(tokens, config.engine.expert_chunk_tokens or tokens)
    return 2 * tokens * token_bytes + chunk_tokens * block.top_k * pair_bytes
