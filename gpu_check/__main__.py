"""Measures one GPU with random weights, and sets roofcast's predictions beside the results.

Run it again with the same folder to go on with any stage that failed or ran out of time.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .environment import ROOT, prepare
from .results import DONE, FAILED, PARTIAL, PARTIAL_STATUS, REFUSED_STATUS, RefusedError, Results


class Stage(NamedTuple):
    """One process of the check."""

    function: str  # as `pkgutil.resolve_name` takes it
    share_s: float  # of the default budget. The later stages share what it leaves.
    measures: bool = True  # otherwise it only reads results, and can run on any machine
    needs_gpu: bool = False  # otherwise a rehearsal on the CPU has it too


# The last one that measures uses all the time that it gets.
STAGES = {
    "machine": Stage("gpu_check.stages.machine:identify", 35),
    "trace": Stage("gpu_check.stages.traces:record", 45),
    "graph": Stage("gpu_check.stages.traces:record_graphs", 30, needs_gpu=True),
    "tests": Stage("gpu_check.stages.gpu_tests:run_tests", 55),
    "serving": Stage("gpu_check.stages.serving:time_generation", 75),
    "training": Stage("gpu_check.stages.training:time_steps", 45),
    "memory": Stage("gpu_check.stages.training:find_peaks", 70),
    "power": Stage("gpu_check.stages.kernels:measure_power", 20),
    "profile": Stage("gpu_check.stages.kernels:profile", 30),
    "replay": Stage("gpu_check.stages.replay:use_traces", 35, measures=False),
    "report": Stage("gpu_check.stages.report:print_report", 20, measures=False),
}
_KEPT_CHARACTERS = 20_000  # of a stage's output
_SHOWN_LINES = 15  # of the output of one that failed
_STOPPING_S = 5
_OVERRUN = 1.5  # A stage is stopped only at this many times its share, at the later ones' cost.
_FIRST_OVERRUN = 12  # The first may load torch from a cold disk, and no other can run without it.


def _run_process(
    command: Sequence[str], environment: Mapping[str, str], most_s: float
) -> tuple[int | None, str]:
    """Return a command's exit status, or None if it ran out of time, and its output."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            command,
            cwd=ROOT,
            env=environment,
            stdin=subprocess.PIPE,  # The stage ends when this closes, even if we are killed.
            stdout=output,
            stderr=output,
            process_group=0,
        )
        status = None
        try:
            with suppress(subprocess.TimeoutExpired):
                status = process.wait(most_s)
        finally:  # Nothing that the stage started may keep the GPU.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # A process can be stuck in the driver.
                process.communicate(timeout=_STOPPING_S)
        output.seek(0)
        return status, output.read()


def _run_stage(
    names: Sequence[str],
    results: Results,
    device: str,
    environment: Mapping[str, str],
    end_s: float,
) -> str:
    """Run the first of the stages that are left, save and print how it ended, and return that."""
    start_s = time.monotonic()
    name = names[0]
    own_s, *later_s = (STAGES[each].share_s for each in names)
    overrun = _FIRST_OVERRUN if name == "machine" else _OVERRUN
    aim_s, most_s = (
        max(end_s - start_s, 0) * share_s / (share_s + sum(later_s))
        for share_s in (own_s, overrun * own_s)
    )
    ends = [str(time.time() + each_s) for each_s in (aim_s, most_s)]
    arguments = [STAGES[name].function, str(results.folder), device, *ends]
    command = [sys.executable, "-m", "gpu_check.stages", *arguments]
    status, output = _run_process(command, environment, most_s)
    if status == REFUSED_STATUS:
        raise RefusedError(output.strip().splitlines()[-1])
    outcome = {0: DONE, PARTIAL_STATUS: PARTIAL}.get(-1 if status is None else status, FAILED)
    if status is None:
        output += f"\nIt was stopped after its {most_s:.0f} s."
    elif status < 0:
        output += f"\nIt was ended by a signal: {signal.strsignal(-status)}."
    took_s = round(time.monotonic() - start_s, 1)
    entry = {"outcome": outcome, "took_s": took_s, "output": output[-_KEPT_CHARACTERS:]}
    results.save("stages", **{name: entry})
    print(f"{name:<9} {outcome:<8} {took_s:5.1f} s", flush=True)
    if name == "report":
        print(output, flush=True)
    elif outcome == FAILED:
        print(
            *(f"    {line}" for line in output.splitlines()[-_SHOWN_LINES:]), sep="\n", flush=True
        )
    return outcome


def _stages_to_run(asked: Sequence[str], results: Results, device: str) -> list[str]:
    """Return the stages that were asked for, or else those that are not done, in their order."""
    earlier = results.findings("stages")
    undone = {name for name in STAGES if earlier.get(name, {}).get("outcome") != DONE}
    # Even a finished folder is checked to be this device's, and is scored again.
    wanted = {*asked} or (undone | {"machine", "replay"}) & STAGES.keys()
    wanted = {name for name in wanted if device != "cpu" or not STAGES[name].needs_gpu}
    if wanted & {"trace", "graph"}:
        wanted.add("replay")
    if any(STAGES[name].measures for name in wanted):
        wanted.add("machine")
    return [name for name in STAGES if name in wanted or name == "report"]


def check(options: argparse.Namespace) -> int:
    """Run the stages within the budget, and return the exit status."""
    end_s = time.monotonic() + options.budget
    results = Results(options.out.expanduser().resolve())
    outcomes = {}
    with tempfile.TemporaryDirectory() as scratch:
        environment = prepare(Path(scratch), options.wheels, options.device)
        try:
            results.folder.mkdir(parents=True, exist_ok=True)
            results.check()
            results.save("stages")
        except OSError as error:
            raise RefusedError(f"{options.out}: {error.strerror}. Name another folder.") from None
        names = _stages_to_run(options.stages, results, options.device)
        for index, name in enumerate(names):
            outcomes[name] = _run_stage(names[index:], results, options.device, environment, end_s)
            if outcomes.get("machine") == FAILED:  # No row could say what it was measured on.
                break
    print(f"The results are in {results.folder}.")
    for outcome, text in {PARTIAL: "ran out of time", FAILED: "failed"}.items():
        if listed := ", ".join(name for name in outcomes if outcomes[name] == outcome):
            print(f"These stages {text}, and the same command goes on with them: {listed}.")
    return int(FAILED in outcomes.values())


def _options(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m gpu_check", description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"Run only these of: {', '.join(STAGES)}.")
    parser.add_argument("--out", type=Path, help="The folder. Default: build/gpu-check/DEVICE.")
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda", help="cpu is a rehearsal, in small."
    )
    parser.add_argument(
        "--budget",
        type=int,
        default=sum(stage.share_s for stage in STAGES.values()),
        help="The seconds for all stages together. Default: %(default)s.",
    )
    parser.add_argument(
        "--wheels", type=Path, default=ROOT / "wheels", help="A folder with missing packages."
    )
    options = parser.parse_args(words)
    if unknown := [name for name in options.stages if name not in STAGES]:
        parser.error(f"{unknown[0]} is not a stage. Use some of: {', '.join(STAGES)}.")
    if options.budget <= 0:
        parser.error(f"--budget is {options.budget}. Give a number of seconds above 0.")
    options.out = options.out or ROOT / "build" / "gpu-check" / options.device
    return options


def main(words: Sequence[str] | None = None) -> int:
    """Return 0, or 1 if a stage failed, 2 if the check could not start, and 130 if interrupted."""
    try:
        return check(_options(words))
    except (RefusedError, OSError) as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted. The same command goes on from here.", file=sys.stderr)
        return 130


if __name__ == "__main__":
    # The stage has a process group of its own, so these signals would leave it running.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    sys.exit(main())
