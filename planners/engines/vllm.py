"""The launch values that follow vLLM's own rules. Its flags are in `data/tools/vllm.toml`."""

from dataclasses import replace
from typing import Any

from ...models.hardware.mig import is_slice
from ...models.serving.cuda_graphs import captured_graphs
from ...models.serving.engines import EngineSpec, load_engine
from .checkpoints import yarn_overrides
from .settings import Replica
from .table import is_between


class VllmReplica(Replica):
    """vLLM's tensor parallelism is that of one data-parallel rank, whose limits it is given."""

    def planned_options(self) -> dict[str, Any]:
        config = self.config
        sequences, tokens = config.limits
        if self.batches == 1:
            return {}
        most = tokens if config.given_num_seqs else min(sequences, tokens)
        return {"max_num_seqs": max(min(sequences, most // self.batches), 1)}

    @staticmethod
    def as_options(read: dict[str, Any]) -> dict[str, Any]:
        read["tp"] = read.pop("attention_tp") * read.get("attention_dp", 1)
        if read.pop("spreads_experts", False):
            read["ep"] = read["tp"]
        if "kv_offload_gib" in read:
            read["kv_offload_gib"] *= read.get("attention_dp", 1)
        if "max_model_len" in read:
            read["context"] = read.pop("max_model_len")
        engine = load_engine("vllm", read.get("engine_version"))
        if "max_num_seqs" in read:
            batches = _batches_in_limit(engine, read.get("pp", 1))
            read["max_num_seqs"] = max(read["max_num_seqs"] // batches, 1)
        return read

    @property
    def batches(self) -> int:
        return _batches_in_limit(self.config.engine, self.pp)

    @property
    def all_sequences(self) -> int:
        """The limit on the sequences of all of a pipeline's batches."""
        config = self.config
        return config.limits.max_num_seqs * (self.batches if config.given_num_seqs else 1)

    @property
    def has_too_many_sequences(self) -> bool:
        """Whether a step's tokens are fewer than that limit."""
        return self.batches > 1 and self.all_sequences > self.config.limits.max_batched_tokens

    @property
    def _has_known_defaults(self) -> bool:
        """vLLM chooses its limits by NVML's memory, which on a MIG slice may be the whole GPU's."""
        return not is_slice(self.config.device)

    @property
    def max_num_seqs(self) -> int | None:
        """From 0.11.1, vLLM lowers its default to the budget. Older releases would refuse it."""
        default, _ = self.config.engine.default_limits(self.config.device)
        if is_between(self.version, since="0.11.1"):
            default = min(default, self.step_tokens)
        is_default = self.all_sequences == default == self.config.limits.max_num_seqs
        return None if is_default and self._has_known_defaults else self.all_sequences

    @property
    def max_batched_tokens(self) -> int | None:
        """By default a step holds a whole prompt unless prompts are chunked. From 0.11.1, it is no
        more than the sequences could fill."""
        config = self.config
        _, default = config.engine.default_limits(config.device)
        if not config.engine.chunked:
            default = max(default, config.context)
        if is_between(self.version, since="0.11.1"):
            default = min(default, self.all_sequences * config.context)
        tokens = self.step_tokens
        is_default = tokens == default and self._has_known_defaults
        return None if is_default and self.all_to_all != "deepep_low_latency" else tokens

    @property
    def max_graph_tokens(self) -> int | None:
        """The largest graph, if it is not the one that the limits lead to."""
        config = self.config
        if config.max_graph_tokens is None:
            return None
        usual = captured_graphs(replace(config, max_graph_tokens=None))
        return None if captured_graphs(config) == usual else config.max_graph_tokens

    @property
    def max_model_len(self) -> int | None:
        """Unlike SGLang, vLLM knows that Gemma 3's positions already include its rotary scaling."""
        is_known = self.model_type == "gemma3" and self.served_context == self.model_context
        return None if is_known else self.context

    @property
    def hf_overrides(self) -> dict[str, Any] | None:
        """Until 0.12 the base frequency has a key of its own, outside the rotary scaling."""
        has_theta = is_between(self.version, since="0.12")
        key = "rope_parameters" if has_theta else "rope_scaling"
        return yarn_overrides(self.config, key, has_theta)

    @property
    def kv_offload_gib(self) -> str | None:
        """Each data-parallel rank is an engine with a host cache of its own."""
        host_cache_gib = self.config.mechanisms.cache.kv_offload_gib
        return f"{host_cache_gib / self.attention_dp:g}" if host_cache_gib else None

    @property
    def splits_part_of_rank(self) -> bool:
        """Whether decode context parallelism spans only some of the GPUs that split attention."""
        return 1 < self.dcp < self.attention_tp


def _batches_in_limit(engine: EngineSpec, pp: int) -> int:
    """Return the batches of a pipeline that share one limit on sequences, as they do from V1 on."""
    return pp if engine.overlaps_stages and engine.generation != "V0" else 1
