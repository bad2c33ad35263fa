"""Profiles and times the steps that `what_ifs.py` predicts, as a user would."""

import json
import multiprocessing
import os
import time
from collections.abc import Callable
from copy import deepcopy
from itertools import product
from pathlib import Path
from statistics import mean, median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
from what_if_models import MODELS, Fusion

Step = Callable[[], object]
SCALES = (2, 0.5, 4)  # in the order in which they are run
TRACED_STEPS = 3


def timed(step: Step) -> tuple[float, bool]:
    """Return a step's microseconds, and whether its threads had their cores throughout."""

    def waited_s() -> float:
        threads = Path("/proc/self/task").glob("*/schedstat")
        return sum(int(each.read_text().split()[1]) for each in threads) / 1e9

    before_s, start_s = waited_s(), time.perf_counter()
    step()
    time_s = time.perf_counter() - start_s
    return 1e6 * time_s, waited_s() - before_s < 0.04 * time_s


def wait_for_cores() -> None:
    """Wait, for up to two minutes, until Linux has a free core for each thread."""
    spare, quiet = len(os.sched_getaffinity(0)) - torch.get_num_threads(), 0
    for _ in range(6000):
        others = int(Path("/proc/loadavg").read_text().split()[3].split("/")[0]) - 1
        if (quiet := quiet + 1 if others <= spare else 0) > 3:
            return
        time.sleep(0.02)


def measured_us(step: Step) -> float:
    """Return the median of five steps after a warm-up. Those that were interrupted are retaken."""
    while True:
        wait_for_cores()
        for _ in range(3):
            step()
        times = [timed(step) for _ in range(5)]
        if len(clean_us := [time_us for time_us, is_clean in times if is_clean]) > 2:
            return median(clean_us)


def profiled(step: Step, path: Path, steps: int, **settings: bool) -> float:
    """Save a trace, and return the mean time of its steps. One that was interrupted is retaken."""
    while True:
        wait_for_cores()
        schedule = torch.profiler.schedule(wait=1, warmup=2, active=steps, repeat=1)
        times = []
        with torch.profiler.profile(schedule=schedule, **settings) as profiler:
            for _ in range(3 + steps):
                times.append(timed(step))
                profiler.step()
        if all(is_clean for _, is_clean in times[3:]):
            profiler.export_chrome_trace(str(path))
            return mean(time_us for time_us, _ in times[3:])


def stepper(model: Any, inputs: Any, optimizer: Any = None) -> Step:
    def step() -> None:
        with torch.set_grad_enabled(optimizer is not None):
            output = model(inputs)
            if optimizer:
                logits = (output if torch.is_tensor(output) else output[0]).flatten(0, -2)
                labels = torch.zeros(len(logits), dtype=torch.long)
                torch.nn.functional.cross_entropy(logits, labels).backward()
                optimizer.step()
                optimizer.zero_grad()

    return step


def fused(model: Any, fusion: Fusion) -> Any:
    model = deepcopy(model)
    for parent in list(model.modules()):
        for name, module in parent.named_children():
            if type(module).__name__ != fusion.class_name:
                continue
            if fusion.replacement:
                setattr(parent, name, fusion.replacement())
            else:
                module.compile(dynamic=False)
    return model


class Run(NamedTuple):
    model: str
    mode: str
    threads: int

    def changes(self) -> list[dict[str, Any]]:
        """Return the options of each what-if, after none."""
        changes: list[dict[str, Any]] = [{}]
        if self.mode == "inference":
            changes += [{"fuse": each.chain} for each in MODELS[self.model].fusions]
        changes += [{"scale_batch": scale} for scale in SCALES]
        return changes + [{"to_dtype": "bf16"}] * (self.mode == "inference" and self.threads == 1)

    def steps(self) -> Callable[[dict[str, Any]], Step]:
        """Build the model, and return what makes its step after a change."""
        torch.set_num_threads(self.threads)
        torch.manual_seed(0)
        case, is_training = MODELS[self.model], self.mode == "training"
        model = case.build().train(is_training)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-5) if is_training else None

        def changed(options: dict[str, Any]) -> Step:
            inputs = case.inputs(round(case.batch * options.get("scale_batch", 1)))
            if "to_dtype" in options:
                inputs = inputs.bfloat16() if inputs.is_floating_point() else inputs
                return stepper(deepcopy(model).bfloat16(), inputs)
            fusions = [each for each in case.fusions if each.chain == options.get("fuse")]
            return stepper(fused(model, *fusions) if fusions else model, inputs, optimizer)

        return changed


def profile_and_change(run: Run, trace: Path) -> list[float]:
    """Profile the step, and then time each change in the same process."""
    changed = run.steps()
    for step in [changed({})] * 3:
        step()
    profiled(step, trace, TRACED_STEPS, record_shapes=True)
    return [measured_us(changed(options)) for options in run.changes()]


def change_alone(run: Run, options: dict[str, Any]) -> float:
    return measured_us(run.steps()(options))


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    """The heap's history changes how many pages fault, so no run may inherit another's."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


def record(folder: Path, names: list[str]) -> None:
    """Record each model that is named, or all, unless the folder has it."""
    threads = sorted({1, len(os.sched_getaffinity(0))})
    for count, name, mode in product(threads, names or MODELS, ("inference", "training")):
        run, path = Run(name, mode, count), folder / f"{name}-{mode}-{count}.runs"
        if path.exists():
            continue
        times_us = in_new_process(profile_and_change, run, path.with_suffix(".json"))
        shared = run._asdict() | {"steps": TRACED_STEPS, "before_us": times_us[0]}
        rows = [
            shared
            | {"options": options, "after_us": time_us}
            | {"alone_us": in_new_process(change_alone, run, options)}
            for options, time_us in zip(run.changes()[1:], times_us[1:], strict=True)
        ]
        path.write_text(json.dumps(rows))


def profiler_costs() -> str:
    """Measure what the profiler adds for each event, on a step that is all the host's time."""
    torch.set_num_threads(1)
    case = MODELS["OLMo 2"]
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
                own_us.append(profiled(step, path, 1, **each) - measured_us(step))
        kinds = [event.get("cat") for event in json.loads(path.read_text())["traceEvents"]]
    plain_us, shapes_us, stacks_us = map(median, added_us)
    operators, calls = kinds.count("cpu_op"), kinds.count("python_function")
    return (
        f"The profiler adds {plain_us / operators:.2f} us for each operator, or "
        f"{shapes_us / operators:.2f} with shapes, and {(stacks_us - plain_us) / calls:.2f} for "
        "each call of Python with stacks.\n"
    )
