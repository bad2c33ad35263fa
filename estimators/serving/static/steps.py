"""The prefill and the middle decode step of a static batch, priced operator by operator."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ....models.base.ops import FloatOrArray, Floats, Gemm, Op, Tile
from ....models.records.calibration import Calibration
from ....models.serving import operators
from ....models.serving.cuda_graphs import captured_graphs
from ....models.serving.engine_config import EngineConfig
from ...kernel.parts import summed_parts
from ...kernel.pricer import Kernel
from ..constants import serving_constants
from ..pricing import EnginePricer
from ..step import StepCosts, images_host_s, padded_tokens, step_classes
from ..step_time import FrontEndWork, StepClasses, StepTime, front_end_s, step_time
from ..streaming import OffloadTraffic, is_streaming

IMAGE_TOWER = "image_tower"


class Call(NamedTuple):
    """An operator of a step, over all layers."""

    name: str  # All of the image tower's operators have one.
    kernel: Kernel
    repeats: FloatOrArray
    parts: Floats  # of all its calls


class Step(NamedTuple):
    """One step of each size of batch."""

    calls: list[Call]
    classes: StepClasses
    time: StepTime


class StaticBatch:
    """Requests of these lengths in one engine. Each method takes a batch's size, or an array."""

    def __init__(
        self,
        config: EngineConfig,
        calibration: Calibration,
        input_tokens: int,
        output_tokens: int,
        gemm_tile: Tile | None = None,
    ) -> None:
        self.config = config
        self.calibration = calibration
        self.input_tokens = input_tokens
        self.output_tokens = output_tokens
        self.decode_steps = output_tokens - 1  # The prefill gives the first token.
        self.context = input_tokens + (0 if config.architecture.pooling else output_tokens)
        self.pricer = EnginePricer(config.device, calibration, config.engine, config.throttle)
        self.constants = serving_constants(calibration, config)
        self._gemm_tile = gemm_tile
        self._traffic = None
        if is_streaming(config):
            self._traffic = OffloadTraffic(config, self.constants.overheads)
        self._pooling_arrival = None
        if config.architecture.pooling:
            arrival = FrontEndWork(1, input_tokens)
            self._pooling_arrival = StepCosts(config, calibration).outside_steps(arrival)

    def prefill(self, batch: FloatOrArray) -> Step:
        """Price the step that takes in all the prompts."""
        return self._step(batch, self.input_tokens)

    def decode(self, batch: FloatOrArray) -> Step:
        """Price the step midway through the outputs."""
        return self._step(batch, None, self.input_tokens + max(self.output_tokens - 2, 0) / 2)

    def arrival(self, batch: int) -> FrontEndWork:
        """Return what the front end does before the batch's last request can start."""
        return self._pooling_arrival or FrontEndWork(1, self.input_tokens, batch - 1, batch - 1)

    def ttft_s(self, batch: int, prefill_s: float) -> float:
        """Return the time to the last request's first token, given that of the prefill's step."""
        waiting_s = front_end_s(self.constants.overheads, self.arrival(batch))
        return float(prefill_s + (waiting_s + batch * images_host_s(self.config)))

    def _step(self, batch: FloatOrArray, new: int | None, prefix: float = 0) -> Step:
        """Each sequence prefills `new` tokens, or decodes if that is None."""
        config = self.config
        all_tokens = 1.0 * batch * (new or 1)
        batch = -(-batch // config.parallel.attention_dp)  # All ranks wait for the fullest.
        sequences = np.array(batch, float, ndmin=1)
        tokens = sequences * (new or 1)
        prompts = sequences * bool(new)
        # llama.cpp reads the weights again for each micro-batch.
        passes = np.ceil(tokens / (config.micro_batch_tokens if config.engine.backend else tokens))
        pass_tokens = padded_tokens(tokens, prompts, captured_graphs(config)) / passes
        repeats = passes * config.gpu_layers_share(pass_tokens)

        def sized(sizes: Floats) -> FloatOrArray:
            return sizes if np.ndim(batch) else sizes.item()

        if new is None:
            attention = operators.attention_operators(config, batch, None, prefix)
        else:
            attention = operators.prompt_operators(config, batch, new)
        by_tokens = operators.token_operators(config, sized(pass_tokens))
        calls = [
            self._call(op.name, op, count)
            for op, count in (
                *((op, count * sized(repeats)) for op, count in by_tokens),
                *operators.cross_dp_operators(config, all_tokens),
                *attention,
                *operators.sampling_operators(config, batch),
            )
        ]
        tower = [
            self._call(IMAGE_TOWER, op, count)
            for op, count in (operators.image_operators(config, batch) if new else ())
        ]
        images = _total(tower) if tower else None
        classes = step_classes(config, _total(calls), tokens, sequences - prompts, prompts, images)
        if traffic := self._traffic:
            moved = [traffic.step_bytes(0, round(each), (), ()) for each in pass_tokens.tolist()]
            classes = traffic.added_to(classes, list(passes * np.transpose(moved)))
        time = step_time(classes, self.constants.overheads, self.constants.device)
        return Step(calls + tower, classes, time)

    def _call(self, name: str, op: Op, count: FloatOrArray) -> Call:
        if self._gemm_tile and isinstance(op, Gemm):
            op = replace(op, tile=self._gemm_tile)
        kernel = self.pricer.kernel(op)
        parts = summed_parts([(self.pricer.priced(kernel), 1)])
        return Call(name, kernel, count, np.asarray(count)[..., None] * parts)


def _total(calls: list[Call]) -> Floats:
    return np.atleast_2d(sum(call.parts for call in calls))
