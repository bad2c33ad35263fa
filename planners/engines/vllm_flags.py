"""How vLLM is told each launch setting, and which of them it would choose by itself."""

import operator
from dataclasses import asdict, replace

from ...models.serving.cuda_graphs import captured_graphs
from ...models.serving.engine_config import EngineConfig
from .flags import Flag, compact_json, is_between
from .settings import TORCH_NAMES, LaunchSettings, Yarn, unless

_CHUNKED_ABOVE_TOKENS = 32768  # of context, where V0 chunks prompts unless it is told not to
_USUAL_ADAPTER_RANK = 16
_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
# The address that a replica gives its peers. The default, localhost, reaches no other node.
_NIXL_HOST = "VLLM_NIXL_SIDE_CHANNEL_HOST=\"$(hostname -I | cut -d' ' -f1)\""
_NIXL_STATE_LAYOUT = "VLLM_SSM_CONV_STATE_LAYOUT=DS"  # the only one that it could once send


def _rope_parameters(yarn: Yarn) -> str:
    return compact_json({"max_position_embeddings": yarn.context, "rope_parameters": asdict(yarn)})


def _rope_scaling(yarn: Yarn) -> str:
    scaling = asdict(yarn)
    del scaling["rope_theta"]  # it has a key of its own in those releases
    return compact_json({"max_position_embeddings": yarn.context, "rope_scaling": scaling})


def _connector(role: str) -> str:
    return compact_json({"kv_connector": "NixlConnector", "kv_role": _ROLES[role]})


def _cache_type(dtype: str) -> str:
    return TORCH_NAMES.get(dtype, dtype)


FLAGS = (
    Flag("revision", "--revision"),
    Flag("tp", "--tensor-parallel-size"),
    Flag("context", "--max-model-len"),
    Flag("yarn", "--hf-overrides", _rope_scaling, since="0.6.6", until="0.12"),
    Flag("yarn", "--hf-overrides", _rope_parameters, since="0.12"),
    Flag("max_num_seqs", "--max-num-seqs"),
    Flag("max_batched_tokens", "--max-num-batched-tokens"),
    Flag("whole_prompts", until="0.5.3"),
    Flag("whole_prompts", "--enable-chunked-prefill", lambda _: "False", since="0.5.3"),
    Flag("max_graph_tokens", "--cuda-graph-sizes", since="0.9.2", until="0.11.1"),
    Flag("max_graph_tokens", "--max-cudagraph-capture-size", since="0.11.1"),
    Flag("memory_fraction", "--gpu-memory-utilization"),
    Flag("dtype", "--dtype", TORCH_NAMES.get),
    Flag("quantisation", "--quantization", since="0.4.2"),
    Flag("deprecated_format", until="0.14.1"),
    Flag("deprecated_format", "--allow-deprecated-quantization", since="0.14.1"),
    Flag("kv_dtype", "--kv-cache-dtype", lambda dtype: dtype == "fp8" and dtype, until="0.11"),
    Flag("kv_dtype", "--kv-cache-dtype", _cache_type, since="0.11"),
    Flag("weights_offload_gib", "--cpu-offload-gb", since="0.5.3"),
    Flag("remote_code", "--trust-remote-code"),
    Flag("text_only", "--limit-mm-per-prompt", lambda _: "image=0,video=0", "0.6.6", "0.9.2"),
    Flag("text_only", "--limit-mm-per-prompt", lambda _: '{"image":0,"video":0}', "0.9.2", "0.17"),
    Flag("text_only", "--language-model-only", since="0.17"),
    Flag("adapters", "--enable-lora"),
    Flag("adapter_rank", "--max-lora-rank"),
    Flag("adapter_slots", "--max-loras"),
    Flag("prefix_caching", "--enable-prefix-caching"),
    Flag("prefix_caching", "--no-enable-prefix-caching", operator.not_, since="0.8"),
    Flag("host_cache", "--kv-offloading-size", "{:g}".format, since="0.11.1"),
    Flag("priorities", "--scheduling-policy", lambda _: "priority", since="0.6.6"),
    Flag("role", "--kv-transfer-config", _connector, since="0.9.2"),
)


def start(version: str) -> list[str]:
    """The words before the model."""
    if is_between(version, until="0.5.2"):
        return ["python", "-m", "vllm.entrypoints.openai.api_server", "--model"]
    return ["vllm", "serve"]


def environment(server: EngineConfig, settings: LaunchSettings) -> list[str]:
    """The shell's assignments that go before the command."""
    if not settings.role:
        return []
    if server.stage.state.fixed_bytes and is_between(server.engine.version, until="0.36"):
        return [_NIXL_HOST, _NIXL_STATE_LAYOUT]
    return [_NIXL_HOST]


def own_settings(server: EngineConfig, common: LaunchSettings) -> LaunchSettings:
    """The common settings, less those that vLLM would choose anyway, and with its own."""
    graphs = captured_graphs(server)
    has_usual_graphs = graphs == captured_graphs(replace(server, max_graph_tokens=None))
    return replace(
        common,
        context=None if _derives_context(server) else common.context,
        max_num_seqs=unless(server.limits.max_num_seqs, _usual_sequences(server)),
        max_batched_tokens=unless(server.limits.max_batched_tokens, _usual_budget(server)),
        whole_prompts=not server.engine.chunked and server.context > _CHUNKED_ABOVE_TOKENS,
        max_graph_tokens=None if has_usual_graphs else server.max_graph_tokens,
        deprecated_format=server.architecture.checkpoint.quant_method == "fbgemm_fp8",
        adapter_rank=unless(common.adapter_rank, _USUAL_ADAPTER_RANK),
        adapter_slots=unless(common.adapter_slots, 1),
        host_cache=server.mechanisms.cache.kv_offload_gib or None,
    )


def _derives_context(server: EngineConfig) -> bool:
    """Unlike SGLang, vLLM knows that Gemma 3's positions already include its rotary scaling."""
    model = server.architecture
    return model.model_type == "gemma3" and server.context == model.context


def _usual_sequences(server: EngineConfig) -> int:
    """Newer releases lower the default to the budget, where older ones would refuse the pair."""
    usual = server.engine.default_limits(server.device).max_num_seqs
    if is_between(server.engine.version, since="0.11.1"):
        return min(usual, server.limits.max_batched_tokens)
    return usual


def _usual_budget(server: EngineConfig) -> int:
    """A step must hold a whole prompt unless prompts are chunked. Newer releases lower the default
    to what the sequences could fill."""
    usual = server.engine.default_limits(server.device).max_batched_tokens
    if not server.engine.chunked:
        return max(usual, server.context)
    if is_between(server.engine.version, since="0.11.1"):
        return min(usual, server.limits.max_num_seqs * server.context)
    return usual
