"""Records traces of decode and training steps, and times a decode step beside its CUDA graph."""

import inspect
import re
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from .machine import Call, Machine, half_dtype
from .replay import BATCH_SCALE, DECODE_BATCH, LARGE_GRAPH, TRACED_STEPS
from .run import Run, is_out_of_memory
from .workloads import (
    Job,
    Shape,
    Trainer,
    build_model,
    engine_conditions,
    generate,
    largest_shape,
    random_tokens,
    tokens_on,
)

_MODELS = ("qwen2.5-0.5b", "llama-3.2-1b")  # so small that a GPU waits for the host
_PROMPT_TOKENS = 512
_TRAINING_TOKENS = 1024
_SPARE_TOKENS = 32  # in the cache. No more steps than this may follow a prefill.


class Decoder:
    """Greedy decoding whose tensors never move, so that a CUDA graph can capture a step."""

    def __init__(self, model: Any, batch: int, tokens: int) -> None:
        self._model = model
        self._prompts = random_tokens(model, batch, tokens)
        self._last = random_tokens(model, batch, 1)
        self._cache = transformers.StaticCache(model.config, max_cache_len=tokens + _SPARE_TOKENS)
        # The keyword was renamed in the course of release 5.
        is_renamed = "cache" in inspect.signature(model.forward).parameters
        self._keywords = {"cache" if is_renamed else "past_key_values": self._cache}

    def prefill(self) -> None:
        """Start again from the prompts."""
        self._cache.reset()
        self._forward(self._prompts)

    def step(self) -> None:
        """Add a token to each sequence, without a word between the host and the device."""
        self._forward(self._last)

    @torch.no_grad()
    def _forward(self, ids: torch.Tensor) -> None:
        output = self._model(ids, use_cache=True, logits_to_keep=1, **self._keywords)
        self._last.copy_(output.logits.argmax(-1))


def _record(
    run: Run, machine: Machine, name: str, work: Callable[[Call], object], skipped: int = 0
) -> None:
    """Save the trace of a few steps, after `skipped` ones and one in which the profiler warms up.

    `work` runs them all, and calls its argument after each.
    """
    schedule = torch.profiler.schedule(wait=skipped, warmup=1, active=TRACED_STEPS, repeat=1)
    kinds = torch.profiler.ProfilerActivity
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        with torch.profiler.profile(
            activities=[kinds.CPU, kinds.CUDA] if machine.is_gpu else [kinds.CPU],
            schedule=schedule,
            on_trace_ready=lambda profiler: profiler.export_chrome_trace(str(path)),
            record_shapes=True,
        ) as profiler:
            work(profiler.step)
        run.results.add_trace(name, trace := path.read_bytes())
    if machine.is_gpu and not re.search(rb'"cat":\s*"kernel"', trace):
        run.failures.append(f"{name}, in whose trace the profiler recorded no kernel")


def _repeat(machine: Machine, step: Call, end_step: Call) -> None:
    """The host waits for each step, as it does where they are timed."""
    for _ in range(1 + TRACED_STEPS):
        step()
        machine.wait()
        end_step()


def _decode_us(machine: Machine, decoder: Decoder, step: Call) -> float:
    times_s = []
    for _ in range(5):  # Each is four steps.
        decoder.prefill()
        times_s += machine.timed(step, 0).times_s
    return 1e6 * statistics.median(times_s)


def _shape(machine: Machine) -> Shape:
    return largest_shape(machine, _MODELS, machine.free_bytes / 4)


def _decoder(machine: Machine, batch: int) -> Decoder:
    # Eager attention copies a value from the host to make its mask, which no graph can capture.
    model = build_model(machine, _shape(machine), half_dtype(machine), "fused")
    return Decoder(model, batch, tokens_on(machine, _PROMPT_TOKENS))


def _record_serving(run: Run, machine: Machine) -> None:
    """Decoding is timed first, since launches stay slower once the profiler has run."""
    decoder = _decoder(machine, DECODE_BATCH)
    run.results.save("step_us", decode=_decode_us(machine, decoder, decoder.step))
    _record(run, machine, "decode", partial(_repeat, machine, decoder.step))
    del decoder

    shape, tokens = _shape(machine), tokens_on(machine, _PROMPT_TOKENS)
    model = build_model(machine, shape, half_dtype(machine))
    answer = partial(generate, model, random_tokens(model, DECODE_BATCH, tokens), 2 + TRACED_STEPS)
    answer(lambda: None)
    batch = {"traced_batch": DECODE_BATCH, "traced_context": tokens + TRACED_STEPS}
    run.results.save("trace", serving={**engine_conditions(machine, shape), **batch})
    _record(run, machine, "serving", answer, skipped=1)  # That one is the prefill.


def record(run: Run) -> None:
    """Trace decode steps that a graph could capture, those of `generate`, and training steps."""
    machine = Machine(run.device)
    _record_serving(run, machine)
    machine.release()
    trainer = Trainer(machine, Job(_MODELS))
    sizes = 1, tokens_on(machine, _TRAINING_TOKENS)
    run.results.save("trace", training=trainer.conditions(*sizes))
    try:
        step = trainer.step(*sizes)
        step()  # It makes the optimizer's state, so the allocator still grows in the next one.
        _record(run, machine, "training", partial(_repeat, machine, step))
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        run.results.save("too_large", **{trainer.name(*sizes): "trace"})


def record_graphs(run: Run) -> None:
    """Time the decode step as real CUDA graphs, and then trace one.

    This needs a process in which no profiler has run, and which a failed capture may spoil.
    """
    machine = Machine(run.device)
    for name, batch in ((LARGE_GRAPH, BATCH_SCALE * DECODE_BATCH), ("graph", DECODE_BATCH)):
        decoder = _decoder(machine, batch)
        decoder.prefill()
        replay = machine.captured(decoder.step)
        run.results.save("step_us", **{name: _decode_us(machine, decoder, replay)})
    _record(run, machine, "graph", partial(_repeat, machine, replay))
