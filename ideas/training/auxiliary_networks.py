"""AugLocal (study `auglocal`): each block of a ResNet learns from a loss of its own.

That loss is computed through an auxiliary network, which is shaped like a few of the later blocks.
A block's activations are then freed before the next one runs. The sampling of those blocks
follows the paper's code.
"""

from dataclasses import replace
from typing import Annotated

from pydantic import Field

from roofcast import InputError

from ...estimators.graphs.step import graph_step
from ...models.graphs.builder import GraphBuilder
from ...models.graphs.catalogue import load_graph, record_blocks
from ...models.graphs.job import GraphJob
from ...models.graphs.networks import ResNet
from ...models.graphs.passes import Pass, training_passes
from .. import Figures, ModelSetup, Share


class Setup(ModelSetup):
    """The network, and the size of its auxiliary networks."""

    batch: int
    local: bool = True  # or else one loss at the end
    auxiliary_blocks: Annotated[int, Field(ge=1, le=16)] = 4
    taper: Share = 0  # how far the last one shrinks towards 1 block


def sampled(place: int, blocks: int, setup: Setup) -> list[int]:
    """Return the blocks that the auxiliary network at `place` copies, evenly spaced to the last."""
    shrink = setup.taper * place / (blocks - 2)
    later = blocks - 1 - place
    count = min(round(setup.auxiliary_blocks * (1 - shrink) + shrink), later)
    return [round(place + later / count * step) for step in range(1, count + 1)]


def local_passes(network: ResNet, job: GraphJob, setup: Setup) -> list[Pass]:
    """Return the forward and backward passes of each block with its auxiliary network, in turn."""
    builder = GraphBuilder(job)
    passes = []
    stages = [0] + [stage for stage, _ in network.blocks(GraphBuilder(job))]
    x = network.stem(builder)
    for place, stage in enumerate(stages):
        if place:
            builder.block()
            x = network.residual(x, stage, 1 + (stage > stages[place - 1]))
        y = x
        halvings = stage  # of the resolution, which each stage halves
        for later in sampled(place, len(stages), setup):
            halves = stages[later] > halvings
            y = network.residual(y, stages[later], 1 + halves)
            halvings += halves
        y.mean().linear(network.classes)
        passes += training_passes(builder.blocks[-1:])
        x = replace(x, is_input=True)  # no gradient crosses to the next block
    return passes


def run(setup: Setup) -> Figures:
    """Return the memory and the time of a training step."""
    network = load_graph(setup.model)
    job = GraphJob(setup.batch, "tf32", train=True)
    if not isinstance(network, ResNet):
        raise InputError(f"{setup.model} is no residual network. Use one such as resnet50.")
    passes = (
        local_passes(network, job, setup)
        if setup.local
        else training_passes(record_blocks(network, job))
    )
    step = graph_step(passes, job, setup.device, setup.constants)
    return {
        "peak_bytes": step.state_bytes + step.activations_bytes,
        "state_bytes": step.state_bytes,
        "step_s": step.time_s,
    }
