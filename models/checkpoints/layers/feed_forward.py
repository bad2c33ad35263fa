"""The readers of dense MLPs and of experts."""

from ...llm.blocks import Block
from ...llm.feed_forward import Experts, LatentProjection, Mlp
from ..config import Config


def read_mlp(config: Config) -> Mlp:
    """A layer's dense MLP."""
    width = config.optional("intermediate_size_mlp") or config.optional("intermediate_size")
    ratio = config.trait("MlpRatio")
    if not width and type(ratio) in (int, float) and 1 <= ratio <= 64:
        width = int(ratio * config.hidden)
    gated = config.has("Gated") or str(config.get("feed_forward_proj")).startswith("gated")
    return Mlp(
        config.hidden, width or config.size("intermediate_size"), gated, config.has("MlpBias")
    )


def read_experts(config: Config) -> list[Block]:
    """The routed experts, and any shared expert or dense MLP that runs beside them."""
    width = config.optional("moe_intermediate_size") or config.size("intermediate_size")
    experts = config.size("num_experts")
    routed = Experts(
        config.hidden,
        width,
        experts,
        top_k=config.size("num_experts_per_tok", largest=experts),
        gated=config.has("Gated"),
        bias=config.has("ExpertBias"),
        shared_gate=config.has("SharedGate"),
        scaled=config.has("ExpertsBesideMlp"),
        latent=config.optional("moe_latent_size"),
    )
    blocks: list[Block] = [routed]
    if routed.latent:
        is_normed = bool(config.get("latent_moe_use_norm"))
        blocks += [LatentProjection(config.hidden, routed.latent, is_normed, config.has("MlpBias"))]
    stated_width = config.optional("shared_expert_intermediate_size")
    if shared_width := stated_width or width * config.optional("n_shared_experts"):
        blocks.append(Mlp(config.hidden, shared_width, routed.gated, role="shared_experts"))
    if config.has("ExpertsBesideMlp"):
        blocks.append(read_mlp(config))
    return blocks
