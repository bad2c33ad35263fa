"""What `models --gpu` says of each model: the most accurate type in which it runs on the GPUs, and
the context and the speed that one user then gets."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ...estimators.serving.point import estimate_point
from ...models.base.dtypes import DTYPES
from ...models.base.errors import InputError
from ...models.base.settings import build
from ...models.hardware.devices import Device
from ...models.llm.architecture import Architecture
from ...models.records.calibration import Calibration
from ...models.serving.deployment import Deployment
from ...models.serving.engines import load_engine
from ...models.serving.resolve import resolve
from ...models.training.stages import divisors
from ..engines.checkpoints import loads_gguf
from ..engines.launch import launch_refusal
from ..engines.refusals import check_loadable, launchable_engine
from ..search import first_passing
from .inference import InferenceMemory
from .model import Options, Query

USEFUL_CONTEXT = 8192  # A type counts only if it leaves room for so many tokens.
PROMPT_TOKENS = 1024  # The speed is that of one sequence, after a prompt of this length.
TOO_LARGE = "too large"
_HOST_TOO_SMALL = "too large for the host"
_CONTEXT_STEP = 1024
# The types that people run, from the most accurate down.
_GGUF_TYPES = ("q8_0", "q6_k", "q5_k_m", "q4_k_m", "q3_k_m", "q2_k")
_OTHER_TYPES = ("fp8", "int4")
_OFFLOADED_BITS = 5  # With experts on the host, the weights get the usual type just below this.


def runs_on(
    models: Sequence[Architecture],
    device: Device,
    gpus: int,
    engine: str | None,
    calibration: Calibration,
) -> list[dict[str, Any]]:
    """Return each model's run on so many GPUs. `docs/commands.md` explains the keys.

    The engine is by default the one that people use there: llama.cpp in one machine on a desk, and
    elsewhere vLLM, unless that runs nothing on such a GPU.
    """
    is_on_a_desk = device.is_desktop and not device.plan_default and gpus <= device.gpus_per_node
    usual = ["llama.cpp"] if is_on_a_desk else ["vllm", "llama.cpp"]
    for name in [launchable_engine(engine)] if engine else usual:
        runs = list(map(_Machine(device, gpus, name, calibration).run_of, models))
        if any(run["fits"] for run in runs):
            break
    return runs


class _Run(NamedTuple):
    """How a model runs for one user. `options` give the same deployment to `memory`."""

    weight_dtype: str
    weights_bytes: int  # on all the GPUs together
    host_bytes: int
    context: int
    tokens_per_s: float | None  # An encoder generates none.
    options: Options


class _Machine(NamedTuple):
    """So many GPUs of one type, which serve one replica with an engine."""

    device: Device
    gpus: int
    engine: str
    calibration: Calibration

    def run_of(self, model: Architecture) -> dict[str, Any]:
        """Return how the model best runs here, or the `reason` why it does not.

        A model that runs only with some experts on the host does not fit, and has that as its
        `offloaded` run.
        """
        answer: dict[str, Any] = {"gpu": self.device.id, "gpus": self.gpus, "engine": self.engine}
        answer |= {"fits": False, **dict.fromkeys((*_Run._fields, "offloaded", "reason"))}
        try:
            check_loadable(model, self.engine, load_engine(self.engine).version)
        except InputError as error:
            return answer | {"reason": str(error)}
        reason = ""
        layouts = list(self._layouts(model))
        for dtype in self._types(model):
            for options in ({**layout, "weight_dtype": dtype} for layout in layouts):
                if not (reason := self._fault(model, options)):
                    return answer | {"fits": True} | self._run(model, options)._asdict()
        offloaded = self._offloaded_run(model)
        return answer | {"reason": reason, "offloaded": offloaded and offloaded._asdict()}

    def _types(self, model: Architecture) -> list[str]:
        """List the stored type if the engine loads it, and then those that are smaller."""
        stored = "bf16" if model.precision.weight_dtype == "fp32" else model.precision.weight_dtype
        bits = DTYPES[stored].bits
        if not loads_gguf(self.engine):
            return [stored, *(name for name in _OTHER_TYPES if DTYPES[name].bits < bits - 1)]
        if stored == "mxfp4":  # Files of other types keep these experts as they are.
            return [stored]
        converted = [name for name in _GGUF_TYPES if DTYPES[name].bits < bits + 1]
        return converted if model.precision.quantised else [stored, *converted]

    def _layouts(self, model: Architecture) -> Iterator[Options]:
        """Yield the ways to use all the GPUs, the quickest for one user first.

        An encoder runs in no pipeline, so it leaves idle the GPUs that it cannot be split over.
        """
        widths = [1] if loads_gguf(self.engine) else divisors(self.gpus)
        most_stages = model.layers if model.is_decoder else 1
        for tp in sorted(filter(model.splits_over, widths), reverse=True):
            layout = {"tp": tp, "pp": min(self.gpus // tp, most_stages)}
            yield layout
            if 1 < tp <= model.experts:
                yield layout | {"ep": tp}

    def _options(self, model: Architecture, options: Options) -> dict[str, Any]:
        text_only = {"text_only": True} if model.takes_images else {}
        return {"engine": self.engine, **options, **text_only}

    def _fault(self, model: Architecture, options: Options, context: int = USEFUL_CONTEXT) -> str:
        """Say why one sequence of this context would not safely run, or return ""."""
        context = min(context, model.context or context)
        options = self._options(model, {**options, "context": context})
        deployment = build(Deployment, options)
        if refusal := launch_refusal(resolve(model, deployment, device=self.device), deployment):
            return refusal
        job = InferenceMemory(Query(model, options, self.calibration, self.device))
        if job.peak.high_bytes > self.device.memory_bytes:
            return TOO_LARGE
        return _HOST_TOO_SMALL if job.shortages else ""

    def _run(self, model: Architecture, options: Options) -> _Run:
        """Return the longest context and the speed of a model that runs with these options."""
        longest = model.context or USEFUL_CONTEXT
        fewest, most = USEFUL_CONTEXT // _CONTEXT_STEP + 1, -(-longest // _CONTEXT_STEP)
        too_long = first_passing(
            lambda steps: bool(self._fault(model, options, steps * _CONTEXT_STEP)),
            fewest,
            most,
            guess=most,
            stride=most // 2,
        )
        context = (too_long - 1) * _CONTEXT_STEP if too_long else longest
        options = self._options(model, {**options, "context": context})
        config = resolve(model, build(Deployment, options), device=self.device)
        prompt_tokens = min(PROMPT_TOKENS, context - 2)
        speed = estimate_point(
            config, self.calibration, 1, prompt_tokens, None if model.pooling else 2
        )
        return _Run(
            options["weight_dtype"],
            round(config.weights_bytes * config.gpus),
            round(config.offloaded.stored_bytes * config.gpus),
            context,
            speed.tpot_ms and 1e3 / speed.tpot_ms,
            options,
        )

    def _offloaded_run(self, model: Architecture) -> _Run | None:
        """Return the run with the fewest layers' experts on the host, if the engine has one."""
        if not (model.experts and loads_gguf(self.engine)) or self.device.has_unified_memory:
            return None
        dtype = next(name for name in self._types(model) if DTYPES[name].bits < _OFFLOADED_BITS)

        def options(layers: int) -> Options:
            return {"pp": self.gpus, "weight_dtype": dtype, "n_cpu_moe": layers}

        # The host's own memory limits the layers from above, so the search is for the GPUs' alone.
        layers = first_passing(
            lambda n: self._fault(model, options(n)) in ("", _HOST_TOO_SMALL),
            1,
            model.layers,
            guess=model.layers,
            stride=model.layers // 2,
        )
        if layers and not self._fault(model, options(layers)):
            return self._run(model, options(layers))
        return None
