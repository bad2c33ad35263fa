"""The launch values that follow SGLang's own rules. Its flags are in `data/tools/sglang.toml`."""

import math
from dataclasses import replace
from typing import Any

from ...estimators.memory.sglang_pool import static_fraction
from ...models.base.units import GIB
from ...models.llm.feed_forward import Mlp
from ...models.serving.cuda_graphs import captured_graphs
from ...models.serving.dispatch import MAX_LOW_LATENCY_TOKENS, rank_tokens
from .checkpoints import yarn_overrides
from .settings import Replica, page_tokens
from .table import is_between

_GB_PER_GIB = GIB / 1e9
_PREFILL_REQUESTS = 256  # as many prompts as a rank's chunk is likely to hold, and more


class SglangReplica(Replica):
    """SGLang's limits are the whole replica's. It divides them among data-parallel ranks, and the
    requests among a pipeline's batches too."""

    def planned_options(self) -> dict[str, Any]:
        config = self.config
        sequences = config.given_num_seqs
        # Speculation lowers the default to 48 requests, and the ranks' buffers follow the limit.
        if not sequences and self.has_pooled_attention:  # Its default is for the whole replica.
            sequences = max(config.limits.max_num_seqs // self.attention_dp // self.pp, 1)
        if not sequences and self.role == "prefill":
            return {"max_num_seqs": _PREFILL_REQUESTS} if self.drafter else {}
        if not sequences and (self.drafter or self.has_attention_dp):
            # Without an all-to-all each GPU gathers every request, so the ranks share the default.
            ranks = 1 if self.all_to_all else self.attention_dp
            sequences = min(self._graph_batch, config.limits.max_num_seqs // ranks)
        if sequences and self.all_to_all == "deepep_low_latency":
            sequences = min(sequences, MAX_LOW_LATENCY_TOKENS // config.decode_query_len)
        return {"max_num_seqs": sequences} if sequences else {}

    @staticmethod
    def as_options(read: dict[str, Any]) -> dict[str, Any]:
        ranks = read.get("attention_dp", 1)
        shares = {"max_num_seqs": ranks * read.get("pp", 1), "max_batched_tokens": ranks}
        read |= {name: max(read[name] // n, 1) for name, n in shares.items() if name in read}
        if verified := read.pop("verified_tokens", None):
            read["draft_tokens"] = verified - 1
        if batch := read.pop("graph_batch", None):
            read["max_graph_tokens"] = batch * (1 + read.get("draft_tokens", 0))
        if rank_cache_gb := read.pop("rank_host_cache_gb", None):
            gpus = read["tp"] * read.get("pp", 1)
            read["kv_offload_gib"] = rank_cache_gb * gpus / _GB_PER_GIB
        return read

    @property
    def max_num_seqs(self) -> int | None:
        """A limit that is given changes SGLang's graphs and its reserve of memory, whatever its
        value. So no value counts as the default."""
        config = self.config
        is_given = config.given_num_seqs or self.drafter or self.all_to_all == "deepep_low_latency"
        return config.limits.max_num_seqs * self.attention_dp * self.pp if is_given else None

    @property
    def max_batched_tokens(self) -> int | None:
        """The chunk of all the ranks together."""
        config = self.config
        tokens = config.limits.max_batched_tokens * self.attention_dp
        _, default = config.engine.default_limits(config.device)
        return None if tokens == default else tokens

    @property
    def chunk_tokens(self) -> int:
        """The chunk of one rank."""
        return self.config.limits.max_batched_tokens

    @property
    def _graph_batch(self) -> int:
        return captured_graphs(self.config).decode.max_tokens // self.config.decode_query_len

    @property
    def _misleads(self) -> bool:
        """Whether the printed limit on requests is not the one that graphs were sized for."""
        return bool(self.max_num_seqs) and (self.pp > 1 or not self.config.given_num_seqs)

    @property
    def graph_batch(self) -> int | None:
        """The requests of the largest decode graph."""
        config = self.config
        if config.max_graph_tokens:
            return max(config.max_graph_tokens // config.decode_query_len, 1)
        return self._graph_batch or None if self._misleads else None

    @property
    def memory_fraction(self) -> float | None:
        """SGLang's own reserve counts the tokens of every rank against each GPU, which would leave
        a wide replica no cache. And older releases keep room for images that they reject."""
        config = self.config
        keeps_room = self.text_only and is_between(self.version, until="1.0.1")
        is_needed = keeps_room or self.attention_dp > 1 or self._misleads
        if self.deployment.memory_fraction or not is_needed:
            return self.deployment.memory_fraction
        unscaled = replace(config.engine, long_context_factor=1)  # it scales a given one itself
        return round(static_fraction(replace(config, engine=unscaled)), 3)

    @property
    def hf_overrides(self) -> dict[str, Any] | None:
        """The changes to config.json that stretch the context."""
        return yarn_overrides(self.config, "rope_scaling", has_theta=True)

    @property
    def rank_host_cache_gb(self) -> int | None:
        """The prefix cache in host memory, for each GPU."""
        host_cache_gib = self.config.mechanisms.cache.kv_offload_gib or 0
        return math.ceil(host_cache_gib * _GB_PER_GIB / self.gpus) or None

    @property
    def host_cache_is_smaller(self) -> bool:
        """Whether that cache may be smaller than the GPU's own."""
        free_bytes = self.config.device.memory_bytes - self.config.weights_bytes
        return (self.rank_host_cache_gb or 0) * 1e9 < free_bytes

    @property
    def page_tokens(self) -> int:
        """Both pools need the same page, so each takes the larger of their defaults."""
        return max(page_tokens(each) for each in (self.config, self.peer) if each)

    @property
    def needs_larger_page(self) -> bool:
        """Whether the other pool's page is larger than this one's default."""
        return self.page_tokens > page_tokens(self.config)

    @property
    def chunk_splits_page(self) -> bool:
        """Whether a rank's chunk ends inside a page."""
        return self.chunk_tokens % self.page_tokens > 0

    @property
    def verified_tokens(self) -> int | None:
        """What SGLang calls its draft tokens includes the model's own."""
        return self.draft_tokens and self.draft_tokens + 1

    @property
    def decode_tokens(self) -> int:
        """The most tokens that one GPU sends to the experts in a step that only decodes."""
        tokens = self.config.limits.max_num_seqs * self.config.decode_query_len
        return math.ceil(tokens / self.attention_tp)

    @property
    def low_latency_tokens(self) -> int:
        """The tokens for which DeepEP's low-latency kernels keep buffers. They take a multiple of
        four."""
        return min(4 * math.ceil(self.decode_tokens / 4), MAX_LOW_LATENCY_TOKENS)

    @property
    def one_sided_tokens(self) -> int:
        """The tokens for which FlashInfer's NVLink kernels keep a workspace."""
        if self.role:
            return rank_tokens(self.config)
        return max(self.chunk_tokens, self._graph_batch * self.config.decode_query_len)

    @property
    def cuts_shared_experts(self) -> bool:
        """Without an all-to-all, SGLang splits shared experts over all of a stage's GPUs, whatever
        the ranks. This says whether they do not split that finely."""
        return (self.attention_dp > 1 and not self.all_to_all) and any(
            isinstance(block, Mlp)
            and block.role == "shared_experts"
            and block.width % (self.tp * self.group_size)
            for block, _ in self.architecture.blocks
        )
