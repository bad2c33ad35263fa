"""Each block of a residual network learns from a loss of its own, through a few sampled blocks."""

from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from ...estimators.graphs.step import graph_step
from ...models.base.errors import InputError
from ...models.graphs.builder import GraphBuilder
from ...models.graphs.catalogue import GraphJob, load_graph
from ...models.graphs.networks import ResNet
from ...models.graphs.passes import Pass, training_passes
from ...models.records.calibration import load_calibration
from .. import OnGpu


@dataclass(frozen=True, kw_only=True)
class Setup(OnGpu):
    model: str
    batch: int
    dtype: str = "tf32"
    local: bool = True  # or else one loss at the end
    auxiliary_blocks: Annotated[int, Field(ge=1, le=16)] = 4
    taper: Annotated[float, Field(ge=0, le=1)] = 0  # how far the last one shrinks towards 1 block


def sampled(place: int, blocks: int, setup: Setup) -> list[int]:
    """The later blocks whose shapes its auxiliary network has: evenly spaced, up to the last."""
    shrink, later = setup.taper * place / (blocks - 2), blocks - 1 - place
    count = min(round(setup.auxiliary_blocks * (1 - shrink) + shrink), later)
    return [round(place + later / count * step) for step in range(1, count + 1)]


def local_passes(network: ResNet, job: GraphJob, setup: Setup) -> list[Pass]:
    tape, passes = GraphBuilder(job.mode, job.batch), []
    stages = [0] + [stage for stage, _ in network.blocks(GraphBuilder(job.mode, job.batch))]
    x = network.stem(tape)
    for place, stage in enumerate(stages):
        if place:
            tape.block()
            x = network.residual(x, stage, 1 + (stage > stages[place - 1]))
        y, halvings = x, stage
        for later in sampled(place, len(stages), setup):
            halves = stages[later] > halvings
            y, halvings = network.residual(y, stages[later], 1 + halves), halvings + halves
        y.mean().linear(network.classes)
        passes += training_passes(tape.blocks[-1:])
        x = replace(x, is_input=True)  # no gradient crosses to the next block
    return passes


def run(setup: Setup) -> dict[str, float]:
    network, job = load_graph(setup.model), GraphJob(setup.batch, setup.dtype, train=True)
    if not isinstance(network, ResNet):
        raise InputError(f"{setup.model} is no residual network. Use one such as resnet50.")
    passes = (
        local_passes(network, job, setup) if setup.local else training_passes(job.blocks(network))
    )
    step = graph_step(passes, job, setup.device, load_calibration(setup.calibration))
    return {
        "peak_bytes": step.state_bytes + step.activations_bytes,
        "activations_bytes": step.activations_bytes,
        "state_bytes": step.state_bytes,
        "step_s": step.time_s,
    }
