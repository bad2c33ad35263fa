"""Profiles and times the steps that `what_ifs.py` predicts."""

import copy
import json
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from what_if_models import SETS, Case

Step = Callable[[], object]
ROUNDS = 3  # in each of which every variant is timed, so that a drift of the machine cancels
SCALES = (0.25, 4)


def timed(step: Step) -> tuple[float, bool]:
    """Return a step's microseconds on the CPU, and whether no other process interrupted it."""
    start_s, start_cpu_s = time.perf_counter(), time.process_time()
    step()
    cpu_s = time.process_time() - start_cpu_s
    return 1e6 * cpu_s, time.perf_counter() - start_s < 1.02 * cpu_s


def wait_for_a_core() -> None:
    """Wait, for up to two minutes, until Linux has no more to run than it has cores."""
    for _ in range(2400):
        running = int(Path("/proc/loadavg").read_text().split()[3].split("/")[0])
        if running <= len(os.sched_getaffinity(0)):
            return
        time.sleep(0.05)


def profiled(step: Step, path: Path, **settings: bool) -> float:
    """Save the trace of one step after a warm-up. One that was interrupted is taken again."""
    for _ in range(30):
        wait_for_a_core()
        schedule = torch.profiler.schedule(wait=0, warmup=2, active=1)
        with torch.profiler.profile(schedule=schedule, **settings) as profiler:
            for _ in range(2):
                step()
                profiler.step()
            time_us, is_clean = timed(step)
        if is_clean:
            break
    else:
        print(f"{path.name}: every try was interrupted.")
    profiler.export_chrome_trace(str(path))
    return time_us


def stepper(model: Any, inputs: Any, optimizer: Any = None) -> Step:
    def step() -> None:
        with torch.set_grad_enabled(optimizer is not None):
            output = model(**inputs) if isinstance(inputs, dict) else model(inputs)
            if optimizer:
                logits = (output if torch.is_tensor(output) else output[0]).flatten(0, -2)
                labels = torch.zeros(len(logits), dtype=torch.long)
                torch.nn.functional.cross_entropy(logits, labels).backward()
                optimizer.step()
                optimizer.zero_grad()

    return step


def compiled(model: Any, class_name: str | None) -> Any:
    model = copy.deepcopy(model)
    for module in model.modules() if class_name else [model]:
        if class_name in (None, type(module).__name__):
            module.compile(dynamic=False)
    return model


def in_bf16(inputs: Any) -> Any:
    if isinstance(inputs, dict):
        return {key: in_bf16(each) for key, each in inputs.items()}
    return inputs.bfloat16() if inputs.is_floating_point() else inputs


def record(path: Path, labels: dict[str, str], case: Case) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    is_training = labels["mode"] == "training"
    model, inputs = case.build().train(is_training), case.inputs(case.batch)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5) if is_training else None
    variants: dict[str, tuple[dict[str, Any], Step]] = {"": ({}, stepper(model, inputs, optimizer))}
    for scale in SCALES:
        step = stepper(model, case.inputs(round(scale * case.batch)), optimizer)
        variants[f"batch x{scale}"] = {"scale_batch": scale}, step
    if not is_training:
        for chain, name in case.fusions.items():
            step = stepper(compiled(model, name), inputs)
            variants[f"fuse {name or 'all'}"] = {"fuse": chain}, step
        step = stepper(copy.deepcopy(model).bfloat16(), in_bf16(inputs))
        variants["precision bf16"] = {"to_dtype": "bf16"}, step
    times_us: dict[str, list[float]] = {name: [] for name in variants}
    traces = [f"{path.stem}-{turn}.json" for turn in range(ROUNDS)]
    for trace in traces:
        profiled(variants[""][1], path.with_name(trace), record_shapes=True)
        for name, (_, step) in variants.items():
            times_us[name] += [timed(step)[0] for _ in range(4)][2:]
    shared = labels | {"traces": traces, "before_us": median(times_us.pop(""))}
    runs = [
        shared | {"what-if": name, "options": variants[name][0], "after_us": median(each)}
        for name, each in times_us.items()
    ]
    path.write_text(json.dumps(runs))


def jobs(folder: Path, names: list[str]) -> Iterator[Step]:
    """Yield what records each model that is named, or all, unless the folder has it."""
    for title, cases in SETS.items():
        for name, case in cases.items():
            for mode in ("inference", "training"):
                path = folder / f"{name}-{mode}.runs"
                if name in (names or cases) and not path.exists():
                    yield partial(record, path, {"set": title, "model": name, "mode": mode}, case)


def profiler_costs() -> str:
    """Measure what the profiler adds for each event, on a step that is all the host's time."""
    torch.set_num_threads(1)
    case = SETS["developed on"]["Llama"]
    once = stepper(case.build().eval(), case.inputs(1)[:, :2])

    def step() -> None:
        for _ in range(5):
            once()

    settings: list[dict[str, bool]] = [{}, {"record_shapes": True}, {"with_stack": True}]
    added_us: list[list[float]] = [[] for _ in settings]
    with TemporaryDirectory() as folder:
        path = Path(folder) / "trace.json"
        for _ in range(9):
            for own_us, each in zip(added_us, settings, strict=True):
                own_us.append(profiled(step, path, **each) - min(timed(step)[0] for _ in range(2)))
        kinds = [event.get("cat") for event in json.loads(path.read_text())["traceEvents"]]
    plain_us, shapes_us, stacks_us = map(median, added_us)
    operators, calls = kinds.count("cpu_op"), kinds.count("python_function")
    return (
        f"The profiler adds {plain_us / operators:.2f} us for each operator, or "
        f"{shapes_us / operators:.2f} with shapes, and {(stacks_us - plain_us) / calls:.2f} for "
        "each call of Python with stacks.\n"
    )
