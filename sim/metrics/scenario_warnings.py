"""Warnings about a scenario: requests that are too long to serve, and options that do nothing."""

from ...models.base.errors import DoesNotFitError, InputError
from ...models.base.units import gib
from ...models.llm.architecture import Architecture
from ...models.serving.deployment import Deployment
from ...models.traffic.workloads import Workload
from ..serving.design import Design


def idle_option_warnings(
    deployment: Deployment, model: Architecture, workload: Workload
) -> list[str]:
    """Names the options to which this model or this traffic gives nothing to do."""
    mechanisms = deployment.mechanisms
    cache = mechanisms.cache
    warnings = []
    wants_prefixes = cache.prefix_caching or cache.kv_offload_gib or cache.eviction != "lru"
    if not workload.traits.blocks and (wants_prefixes or deployment.router == "prefix_aware"):
        warnings.append(
            "This traffic shares no prefixes, so no cache can hit. Add --shared-prefix-tokens or "
            "--turns, or use a trace with hash_ids."
        )
    if workload.traits.adapters is None and mechanisms.variants.given():
        warnings.append("This traffic uses no adapters. Add --adapters N.")
    wants_experts = mechanisms.parallelism.expert_skew or mechanisms.placement.experts_offload_share
    if wants_experts and not model.experts:
        warnings.append(f"{model.name} has no experts to skew or to offload.")
    return warnings


def count_too_long(workload: Workload, context: int) -> int:
    """How many of the measured requests have more tokens than the context."""
    return int((workload.total_tokens[workload.measured] > context).sum())


def context_message(workload: Workload, model: str, context: int, most: int | None = None) -> str:
    """Says which requests are too long. `most` is the longest context that could be asked for."""
    longest = workload.total_tokens[workload.measured].max()
    advice = "Use a model with a longer context"
    if most is None or longest <= most:
        advice += f", or raise it with --context {longest}"
    return (
        f"{count_too_long(workload, context):,} of {workload.measured_count:,} requests, of up to "
        f"{longest:,} tokens, exceed the context of {context:,} tokens for {model}, and are "
        f"rejected. {advice}."
    )


def length_warnings(design: Design, workload: Workload) -> list[str]:
    """Says why the design rejects some of the measured requests. Raises if it rejects them all."""
    config = design.config
    rejected = design.rejects(workload)[workload.measured]
    lengths = workload.total_tokens[workload.measured]
    faults = []
    if count_too_long(workload, config.context):
        message = context_message(workload, config.architecture.name, config.context)
        faults.append(InputError(message))
    if (large := lengths[rejected & (lengths <= config.context)]).size:
        message = (
            f"{large.size:,} of {len(lengths):,} requests, of up to {large.max():,} tokens, "
            f"exceed what the KV pool of {config} holds ({design.rank_pool.tokens:,} tokens"
            f"{', less in the prefill pool' * bool(design.prefill)}), and are rejected. "
        )
        if config.adapter_bytes > design.rank_pool.size_bytes / 10:
            message += f"An adapter takes {gib(config.adapter_bytes)} of it. "
        if config.mechanisms.cache.kv_allocation == "reserved":
            message += "Lower --context, which each reserves. "
        cure = "Raise --tp, choose a larger GPU, or use --kv-dtype fp8."
        faults.append(DoesNotFitError(message + cure))
    if rejected.all():
        raise faults[-1]
    return list(map(str, faults))
