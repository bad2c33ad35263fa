"""Finds the block of a branch that treats each token alone: an MLP, experts or a mix of streams."""

from collections.abc import Sequence

from ...llm.blocks import Block
from ...llm.feed_forward import Experts, LatentProjection, Mlp
from ...llm.residual import HyperConnection
from .branches import Branch
from .remainder import with_remainder
from .steps import Kind


def experts_blocks(branch: Branch) -> list[Block]:
    """Routed experts with their router, and the projections around those that are latent."""
    branch.check_kinds(Kind.EXPERTS, Kind.SOFTMAX, Kind.TOP_K)
    trace = branch.trace
    stacked, *others = (trace.steps[index] for index in branch.find(Kind.EXPERTS))
    experts, top_k, inputs = stacked.shape
    kept = [k for k, scored, _ in branch.shapes(Kind.TOP_K) if scored == experts]
    top_k = top_k or (kept[-1] if kept else 0)
    shapes = [trace.parameters[name] for name in stacked.weights]
    widths = [shape[1] * shape[2] // inputs for shape in shapes if len(shape) == 3]
    matrices = sum(widths) / max(min(widths), 1)
    routers = [each for each in branch.linears if each.outputs == experts]
    if others or matrices not in (2, 3) or not routers or not 0 < top_k <= experts:
        raise branch.unexplained("routes tokens in an unknown way")
    chosen = set(branch.find(Kind.TOP_K))
    after_routing = (name for name, i in branch.vectors.items() if trace.steps[i].sources & chosen)
    routed = Experts(
        branch.hidden,
        min(widths),
        experts,
        top_k,
        gated=matrices == 3,
        bias=len(shapes) == 2 * len(widths),
        shared_gate=any(each.outputs == 1 for each in branch.linears),
        scaled=experts in map(trace.values, after_routing),
        latent=0 if inputs == branch.hidden else inputs,
    )
    blocks: list[Block] = [routed]
    if routed.latent:
        is_normed = inputs in map(trace.values, branch.vectors)
        blocks.append(LatentProjection(branch.hidden, inputs, is_normed, branch.linears[-1].bias))
    return with_remainder(branch, blocks, "router")


def dense_blocks(branch: Branch, streams: int, routed: Sequence[Branch]) -> list[Block]:
    """An MLP is a shared expert if it reads the very tensor that a `routed` branch does."""
    hidden = branch.hidden
    mix = HyperConnection(hidden, streams)
    if streams > 1 and sum(map(branch.trace.values, branch.weights)) == mix.parameters:
        branch.check_kinds(Kind.SOFTMAX, Kind.PRODUCT)
        return with_remainder(branch, [mix], "streams")
    branch.check_kinds()
    *ups, down = branch.linears
    matrices = sum(each.outputs for each in ups if each.reads) / down.inputs
    if matrices not in (1, 2) or not branch.linears[0].inputs == down.outputs == hidden:
        return with_remainder(branch, [], "streams")
    is_shared = any(branch.operands & each.operands for each in routed)
    role = "shared_experts" if is_shared else "mlp"
    bias = all(each.bias for each in branch.linears)
    return with_remainder(branch, [Mlp(hidden, down.inputs, matrices == 2, bias, role)], role)
