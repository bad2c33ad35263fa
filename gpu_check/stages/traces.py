"""Records traces of decode and training steps, and times a decode step beside its CUDA graph."""

import inspect
import io
import re
import statistics
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import torch
import transformers

from .machine import Call, Machine
from .replay import ARCHIVE, TRACED_STEPS
from .run import Run
from .workloads import (
    Job,
    Trainer,
    build_model,
    largest_shape,
    random_tokens,
    serving_dtype,
    tokens_on,
)

_MODELS = ("qwen2.5-0.5b", "llama-3.2-1b")  # so small that a GPU waits for the host
_DECODE_BATCH = 8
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


def _trace(machine: Machine, step: Call) -> bytes:
    """Return the trace of a few steps after one that warms up. The host waits for each."""
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=TRACED_STEPS, repeat=1)
    kinds = torch.profiler.ProfilerActivity
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        with torch.profiler.profile(
            activities=[kinds.CPU, kinds.CUDA] if machine.is_gpu else [kinds.CPU],
            schedule=schedule,
            on_trace_ready=lambda profiler: profiler.export_chrome_trace(str(path)),
            record_shapes=True,
        ) as profiler:
            for _ in range(1 + TRACED_STEPS):
                step()
                machine.wait()
                profiler.step()
        return path.read_bytes()


def record(run: Run) -> None:
    """Fill the archive of traces. The capture comes last, since a failed one spoils the process."""
    machine = Machine(run.device)
    archive = io.BytesIO()

    def step_us(step: Call) -> float:
        timings = []
        for _ in range(5):  # Each is four steps.
            decoder.prefill()
            timings += machine.timed(step, 0).times_s
        return 1e6 * statistics.median(timings)

    def save(name: str, step: Call) -> None:
        trace = _trace(machine, step)
        with zipfile.ZipFile(archive, "a", zipfile.ZIP_DEFLATED) as files:
            files.writestr(f"{name}.json", trace)
        run.results.write(ARCHIVE, archive.getvalue())
        if machine.is_gpu and not re.search(rb'"cat":\s*"kernel"', trace):
            run.failures.append(f"{name}, in whose trace the profiler recorded no kernel")

    shape = largest_shape(machine, _MODELS, machine.free_bytes / 4)
    model = build_model(machine, shape, serving_dtype(machine))
    tokens = tokens_on(machine, _PROMPT_TOKENS)
    decoder = Decoder(model, _DECODE_BATCH, tokens)
    name = f"{shape.name} {_DECODE_BATCH}x{tokens}"
    run.results.save("trace", decode=name, eager_step_us=step_us(decoder.step))
    save("decode", decoder.step)

    trainer = Trainer(machine, Job(_MODELS))
    sizes = 1, tokens_on(machine, _TRAINING_TOKENS)
    run.results.save("trace", training=trainer.name(*sizes))
    try:
        save("training", trainer.step(*sizes))
    except torch.OutOfMemoryError:
        print("The training step ran out of memory, and is left out.")

    decoder.prefill()
    if replay := machine.captured(decoder.step):
        run.results.save("trace", graph_step_us=step_us(replay))
        save("graph", replay)
