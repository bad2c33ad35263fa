"""SGLang's own sums: the share of memory for weights and cache, and how it divides that share."""

from ...models.serving.cuda_graphs import captured_graphs
from ...models.serving.engine_config import EngineConfig

_FEWEST_ACTIVATION_TOKENS = 2048
_LONG_CONTEXT_TOKENS = 8192
_USUAL_TOWER = (24, 1024)  # the layers and hidden size of ViT-L/14
_REQUESTS_PER_CONTEXT = 512
_FEWEST_REQUESTS = 2048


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
    """The room that it keeps for activations, graphs and communication."""
    decode, prefill = captured_graphs(server)
    graph_batch = decode.max_tokens // server.decode_width
    tokens = server.limits.max_batched_tokens
    if server.role == "decode":
        tokens = (server.given_num_seqs or graph_batch) * server.decode_width
    reserve_mib = 512 + 1.5 * max(tokens, _FEWEST_ACTIVATION_TOKENS) + 128 * server.gpus
    reserve_mib += 2 * graph_batch
    if server.parallel.dp > 1:
        reserve_mib += graph_batch * server.parallel.dp * (4.5 if graph_batch > 300 else 3)
    if prefill.sizes:
        reserve_mib += 1536 if server.architecture.has_latent_attention else 8 * len(prefill.sizes)
    is_large = server.device.memory_mib > 60 * 1024
    return max(reserve_mib, 10 * 1024) if is_large else reserve_mib


def _images_factor(server: EngineConfig) -> float:
    """It leaves more for images, by a tenth for each further usual tower's worth of weights."""
    vision = server.architecture.vision
    if vision is None or not server.takes_images or server.role == "decode":
        return 1
    usual_layers, usual_hidden = _USUAL_TOWER
    size = (vision.layers or usual_layers) * (vision.hidden or usual_hidden) ** 2
    ratio = size / (usual_layers * usual_hidden**2)
    return 0.95 * min(max(1 - 0.1 * (ratio - 1), 0.8), 1.05)


def state_pool(server: EngineConfig, room_bytes: float) -> tuple[float, int]:
    """The bytes of `room_bytes` that go to recurrent state, and the requests that they seat."""
    engine = server.engine
    state_bytes = server.state.fixed_bytes
    if server.given_num_seqs and not server.caches_prefixes:
        slots = server.given_num_seqs
    else:
        share = engine.state_ratio / (1 + engine.state_ratio)
        slots = max(int(share * room_bytes // state_bytes) - 1, 0)
    sequence_slots = slots // engine.state_copies if server.caches_prefixes else slots
    return (slots + 1) * state_bytes, sequence_slots  # one more slot pads batches


def default_requests(server: EngineConfig, pool_tokens: int) -> int:
    """The limit on running requests where none is given, before the engine's upper bound."""
    return max(_REQUESTS_PER_CONTEXT * pool_tokens // server.context, _FEWEST_REQUESTS)
