"""SGLang's own arithmetic: its share of memory for weights and cache, and how it divides that.

The constants are those of SGLang's source. `docs/oracles.md` says how they are checked against it.
"""

from ...models.base.units import MIB
from ...models.serving.cuda_graphs import captured_graphs
from ...models.serving.dispatch import exchange_bytes
from ...models.serving.engine_config import EngineConfig

_MIN_ACTIVATION_TOKENS = 2048
_LONG_CONTEXT_TOKENS = 8192
_USUAL_TOWER_LAYERS = 24  # of ViT-L/14
_USUAL_TOWER_HIDDEN = 1024
_REQUESTS_PER_CONTEXT = 512
_MIN_REQUESTS = 2048
# These two are roofcast's. They put a wide layout near the 0.8 of SGLang's published recipes.
_MOST_GATHERED_SHARE = 0.1
_LEAST_DP_RESERVE_SHARE = 0.15


def static_fraction(config: EngineConfig) -> float:
    """What SGLang resolves `--mem-fraction-static` to, whether or not it is given."""
    fraction = config.engine.memory_fraction
    if not fraction:
        fraction = round(1 - _reserve_mib(config) / config.device.memory_mib, 3)
        fraction *= _images_factor(config)
    if config.context > _LONG_CONTEXT_TOKENS:
        fraction *= config.engine.long_context_factor
    return fraction


def _reserve_mib(config: EngineConfig) -> float:
    """The room that SGLang keeps for activations, communication and CUDA graphs."""
    decode, prefill = captured_graphs(config)
    graph_batch = decode.max_tokens // config.decode_query_len
    tokens = config.limits.max_batched_tokens
    if config.role == "decode":
        tokens = (config.given_num_seqs or graph_batch) * config.decode_query_len
    reserve_mib = 512 + 1.5 * max(tokens, _MIN_ACTIVATION_TOKENS) + 128 * config.gpus
    reserve_mib += 2 * graph_batch
    if prefill.sizes:
        reserve_mib += 1536 if config.architecture.has_latent_attention else 8 * len(prefill.sizes)
    if (ranks := config.parallel.attention_dp) > 1:
        # SGLang's rule for the graphs of gathered batches takes most of a GPU at many ranks, and
        # has no room for exchanges. So a printed command states this fraction instead.
        memory_mib = config.device.memory_mib
        gathered_mib = graph_batch * ranks * (4.5 if graph_batch > 300 else 3)
        reserve_mib += min(gathered_mib, _MOST_GATHERED_SHARE * memory_mib)
        reserve_mib += exchange_bytes(config) / MIB
        reserve_mib = max(reserve_mib, _LEAST_DP_RESERVE_SHARE * memory_mib)
    is_large_gpu = config.device.memory_mib > 60 * 1024
    return max(reserve_mib, 10 * 1024) if is_large_gpu else reserve_mib


def _images_factor(config: EngineConfig) -> float:
    """SGLang leaves more room for images, by a tenth for each further usual tower's weights."""
    vision = config.architecture.vision
    if vision is None or not config.takes_images or config.role == "decode":
        return 1
    size = (vision.layers or _USUAL_TOWER_LAYERS) * (vision.hidden or _USUAL_TOWER_HIDDEN) ** 2
    ratio = size / (_USUAL_TOWER_LAYERS * _USUAL_TOWER_HIDDEN**2)
    return 0.95 * min(max(1 - 0.1 * (ratio - 1), 0.8), 1.05)


def state_pool(config: EngineConfig, room_bytes: float) -> tuple[float, int]:
    """The bytes of `room_bytes` that go to recurrent state, and the requests that fit in them."""
    engine = config.engine
    state_bytes = config.state.fixed_bytes
    request_states = engine.state_copies if config.caches_prefixes else 1
    if config.decode_query_len > 1:  # Each token that a step verifies leaves a state of its own.
        request_states += config.decode_query_len
    if config.given_num_seqs and not config.caches_prefixes:
        states = config.given_num_seqs * request_states
    else:
        share = engine.state_ratio / (1 + engine.state_ratio)
        states = max(int(share * room_bytes // state_bytes) - 1, 0)
    return (states + 1) * state_bytes, states // request_states  # one more state pads batches


def default_requests(config: EngineConfig, pool_tokens: int) -> int:
    """SGLang's limit on running requests where none is given, before its upper bound."""
    return max(_REQUESTS_PER_CONTEXT * pool_tokens // config.context, _MIN_REQUESTS)
