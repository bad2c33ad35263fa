"""SGLang's own arithmetic: its share of memory for weights and cache, and how it divides that.

The constants are those of SGLang's source. `docs/oracles.md` says how they are checked against it.
"""

from ...models.serving.cuda_graphs import captured_graphs
from ...models.serving.engine_config import EngineConfig

_MIN_ACTIVATION_TOKENS = 2048
_LONG_CONTEXT_TOKENS = 8192
_USUAL_TOWER_LAYERS = 24  # of ViT-L/14
_USUAL_TOWER_HIDDEN = 1024
_REQUESTS_PER_CONTEXT = 512
_MIN_REQUESTS = 2048


def static_fraction(server: EngineConfig) -> float:
    """What SGLang resolves `--mem-fraction-static` to, whether or not it is given."""
    fraction = server.engine.memory_fraction
    if not fraction:
        fraction = round(1 - _reserve_mib(server) / server.device.memory_mib, 3)
        fraction *= _images_factor(server)
    if server.context > _LONG_CONTEXT_TOKENS:
        fraction *= server.engine.long_context_factor
    return fraction


def _reserve_mib(server: EngineConfig) -> float:
    """The room that SGLang keeps for activations, communication and CUDA graphs."""
    decode, prefill = captured_graphs(server)
    graph_batch = decode.max_tokens // server.decode_width
    tokens = server.limits.max_batched_tokens
    if server.role == "decode":
        tokens = (server.given_num_seqs or graph_batch) * server.decode_width
    reserve_mib = 512 + 1.5 * max(tokens, _MIN_ACTIVATION_TOKENS) + 128 * server.gpus
    reserve_mib += 2 * graph_batch
    if server.parallel.dp > 1:  # data-parallel attention pads and gathers every group's batch
        reserve_mib += graph_batch * server.parallel.dp * (4.5 if graph_batch > 300 else 3)
    if prefill.sizes:
        reserve_mib += 1536 if server.architecture.has_latent_attention else 8 * len(prefill.sizes)
    is_large_gpu = server.device.memory_mib > 60 * 1024
    return max(reserve_mib, 10 * 1024) if is_large_gpu else reserve_mib


def _images_factor(server: EngineConfig) -> float:
    """SGLang leaves more room for images, by a tenth for each further usual tower's weights."""
    vision = server.architecture.vision
    if vision is None or not server.takes_images or server.role == "decode":
        return 1
    size = (vision.layers or _USUAL_TOWER_LAYERS) * (vision.hidden or _USUAL_TOWER_HIDDEN) ** 2
    ratio = size / (_USUAL_TOWER_LAYERS * _USUAL_TOWER_HIDDEN**2)
    return 0.95 * min(max(1 - 0.1 * (ratio - 1), 0.8), 1.05)


def state_pool(server: EngineConfig, room_bytes: float) -> tuple[float, int]:
    """The bytes of `room_bytes` that go to recurrent state, and the requests that fit in them."""
    engine = server.engine
    state_bytes = server.state.fixed_bytes
    if server.given_num_seqs and not server.caches_prefixes:
        states = server.given_num_seqs
    else:
        share = engine.state_ratio / (1 + engine.state_ratio)
        states = max(int(share * room_bytes // state_bytes) - 1, 0)
    requests = states // engine.state_copies if server.caches_prefixes else states
    return (states + 1) * state_bytes, requests  # one more state pads batches


def default_requests(server: EngineConfig, pool_tokens: int) -> int:
    """SGLang's limit on running requests where none is given, before its upper bound."""
    return max(_REQUESTS_PER_CONTEXT * pool_tokens // server.context, _MIN_REQUESTS)
