"""The launch values that follow TensorRT-LLM's own rules, for `data/tools/trtllm.toml`."""

from typing import Any

from ...models.base.units import GIB
from .checkpoints import yarn_overrides
from .settings import Replica

_USUAL_SEQUENCES = 1024  # a plan's limit, where none is given
_DEFAULT_GRAPH_BATCH = 128


class TrtllmReplica(Replica):
    """TensorRT-LLM's limits are those of one attention rank, and of one batch in a pipeline."""

    def planned_options(self) -> dict[str, Any]:
        """By default it rejects a prompt that exceeds a step, and runs large batches without
        graphs. NVIDIA's own recipes change both, and so does a plan."""
        config = self.config
        if self.role == "prefill":
            return {"chunked_prefill": True}
        most = config.limits.max_batched_tokens // config.decode_query_len
        sequences = min(config.given_num_seqs or _USUAL_SEQUENCES, most)
        tokens = sequences * config.decode_query_len
        return {"chunked_prefill": True, "max_num_seqs": sequences, "max_graph_tokens": tokens}

    @staticmethod
    def as_options(read: dict[str, Any]) -> dict[str, Any]:
        if read.pop("has_attention_dp", False):
            read["attention_dp"] = read["tp"]
        if batch := read.pop("graph_batch", None):
            read["max_graph_tokens"] = batch * (1 + read.get("draft_tokens", 0))
        if rank_cache_bytes := read.pop("rank_host_cache_bytes", None):
            read["kv_offload_gib"] = rank_cache_bytes * read["tp"] * read.get("pp", 1) / GIB
        if read.pop("chunks_prompts", False):
            read["chunked_prefill"] = True
        is_synchronous, pads = read.pop("is_synchronous", False), read.pop("pads_graphs", False)
        if read.get("role") and is_synchronous and not pads:
            read["role"] = "prefill"
        return read

    @property
    def stores_fp8_cache(self) -> bool:
        """Whether the checkpoint asks for an fp8 cache, which no option turns off."""
        return self.architecture.precision.kv == "fp8" and not self.needs_checkpoint

    @property
    def is_synchronous(self) -> bool:
        """Whether it must finish a step before it schedules the next."""
        return self.role == "prefill" or self.drafter in ("model", "ngram")

    @property
    def pads_graphs(self) -> bool:
        """Whether a batch is padded to the next size of CUDA graph. Only decodes have graphs."""
        return self.role != "prefill"

    @property
    def max_num_seqs(self) -> int | None:
        """The limit on a batch's requests, unless it is the default."""
        config = self.config
        default, _ = config.engine.default_limits(config.device)
        return None if config.limits.max_num_seqs == default else config.limits.max_num_seqs

    @property
    def max_batched_tokens(self) -> int | None:
        """The limit on a step's tokens, unless it is the default."""
        _, default = self.config.engine.default_limits(self.config.device)
        return None if self.step_tokens == default else self.step_tokens

    @property
    def expert_chunk_tokens(self) -> int | None:
        """The most tokens that meet the experts at once, if all the ranks together have more."""
        most = self.config.engine.expert_chunk_tokens
        return (
            most if self.step_tokens * self.attention_dp > most and self.has_attention_dp else None
        )

    @property
    def rejects_long_prompts(self) -> bool:
        """Whether a prompt within the given context could exceed a step that must hold it whole."""
        config = self.config
        is_whole = config.is_context_given and self.role != "decode" and not self.chunks_prompts
        return is_whole and config.context > config.limits.max_batched_tokens

    @property
    def graph_batch(self) -> int | None:
        """The requests of the largest CUDA graph, unless that is the default."""
        batch = (self.config.max_graph_tokens or 0) // self.config.decode_query_len
        return None if batch in (0, _DEFAULT_GRAPH_BATCH) else batch

    @property
    def rank_host_cache_bytes(self) -> int | None:
        """The prefix cache in host memory, for each GPU."""
        return round((self.config.mechanisms.cache.kv_offload_gib or 0) * GIB / self.gpus) or None

    @property
    def hf_overrides(self) -> dict[str, Any] | None:
        """The changes to config.json that would stretch the context."""
        return yarn_overrides(self.config, "rope_scaling", has_theta=True)

    @property
    def options_file(self) -> str:
        """The file of further options. Each pool has its own, as they may share a folder."""
        return f"trtllm-{self.role}.yaml" if self.role else "trtllm.yaml"
