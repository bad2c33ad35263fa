"""Finds the block of a branch that keeps a state of a fixed size."""

import math
from dataclasses import replace

from ...llm.blocks import SINGLE_GPU, Block
from ...llm.recurrent import Recurrent
from .branches import Branch
from .remainder import with_remainder
from .steps import Kind


def recurrent_blocks(branch: Branch) -> list[Block]:
    """A convolution and a scan, or either alone, between an input and an output projection."""
    convolved = branch.shapes(Kind.CONVOLVED)
    states = branch.shapes(Kind.STATE)
    # A convolution or a scan whose state is not in the cache keeps it where it cannot be seen.
    branch.check_kinds(
        *((Kind.CONVOLUTION, Kind.CONVOLVED) if convolved else ()),
        *((Kind.PRODUCT, Kind.STATE) if states else ()),
    )
    kernels = {kernel for _, kernel in convolved} or {1}
    if len(kernels) > 1 or len(states) > 1 or len(branch.linears) < 2:
        raise branch.unexplained("keeps a state of an unknown kind")
    *projections, output = branch.linears
    inner = output.inputs
    channels = sum(channels for channels, _ in convolved)
    block = Recurrent(
        branch.hidden,
        heads=states[0][0] if states else inner,
        projected=sum(each.outputs for each in projections if each.reads),
        inner=inner,
        conv_channels=channels,
        conv_kernel=kernels.pop(),
        state_values=sum(map(math.prod, states)),
        other_values=0,
        bias=all(each.bias for each in branch.linears if each.reads or each.writes),
    )
    if block.state_values % inner or inner % block.heads:
        raise branch.unexplained("keeps a state of an unknown kind")
    later = [each for each in projections if not each.reads]
    if len(later) == 2 and later[0].inputs == later[1].outputs == inner == block.heads:
        block = replace(block, step_rank=later[1].inputs, step_outputs=later[0].outputs)
    elif states and convolved and not _skips_the_scan(branch):
        block = _as_delta_rule(branch, block)
    parameters = sum(map(branch.trace.values, branch.weights))
    vectors = parameters - sum(each.values for each in branch.linears)
    claimed = block.parameters - sum(m.inputs * m.outputs for m in block.matrices(SINGLE_GPU))
    block = replace(block, other_values=max(vectors - claimed, 0))
    return with_remainder(branch, [block], "attention")


def _skips_the_scan(branch: Branch) -> bool:
    """Mamba weighs the convolution's outputs and adds them to the scan's. A delta rule does not."""
    convolutions = set(branch.find(Kind.CONVOLUTION))
    return any(branch.trace.steps[i].sources <= convolutions for i in branch.vectors.values())


def _as_delta_rule(branch: Branch, block: Recurrent) -> Recurrent:
    """Tensor parallelism splits its key heads, each of which may serve several value heads."""
    key_dim = block.state_values // block.inner
    convolved = {i for each in branch.find(Kind.CONVOLUTION) for i in branch.before(each)}
    gating = branch.before(branch.find(Kind.STATE)[0]) - convolved
    low_rank = tuple((each.inputs, each.outputs) for each in branch.linears[:-1] if not each.reads)
    return replace(
        block,
        heads=max((block.conv_channels - block.inner) // (2 * key_dim), 1),
        projected=block.projected - sum(rank for rank, _ in low_rank),
        delta_heads=block.heads,
        channel_decay=any(
            each.step in gating and each.outputs == block.heads * key_dim for each in branch.linears
        ),
        low_rank=low_rank,
    )
