"""CPU time and peak memory of whole commands, side by side with those of another checkout.

    python benchmarks/speed/against_release.py ../shared OTHER/.venv/bin/roofcast
        [--aiconfigurator PROGRAM] [--repeats N] [--only COMMAND]

The limits are set against commit b29e08a. Start-up counts, and bytecode is cached as it is after an
install. Each figure is the best of the repeats, which take turns. The status is 1 if a limit is
missed. With --aiconfigurator, NVIDIA's tool (`pip install aiconfigurator==0.12.0`, in an
environment of its own) also answers the DeepSeek question, once.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

OURS = Path(sys.executable).with_name("roofcast")
README_PLAN = "plan llama-3.1-70b --workload chat --rate 20 --ttft 2s --tpot 60ms"
DEEPSEEK_PLAN = (
    "plan deepseek-r1 --input-tokens 922 --output-tokens 922 --length-spread 0.1 --rate 145 "
    "--ttft 25s --tpot 30ms --gpu gb200 --engine sglang --kv-dtype fp8 --no-cautious"
)
# Its search for the fewest GPUs (--target-request-rate 145) ends in an error in 0.12.0. So it gets
# the 48 of the real deployment, and finds the layouts that serve the most on them.
DEEPSEEK_IN_PEER = (
    "cli default --model-path deepseek-ai/DeepSeek-R1 --isl 922 --osl 922 "
    "--total-gpus 48 --ttft 25000 --tpot 30 --system gb200 --backend sglang"
)
AZURE_PLAN = "plan llama-3.1-70b --trace TRACE --rate 20 --ttft 2s --tpot 60ms"
REPLAY = "simulate llama-3.1-8b --gpu h100 --trace TRACE"
LARGE_LAYOUT = "train llama-3.1-405b --gpu h100 --gpus 16384 --seq-len 8192 --global-batch 2048"
FINE_TUNE = "train llama-3.1-8b --seq-len 2048 --global-batch 64 --tokens 1B"
PREFLIGHT = "memory llama-3.1-8b --gpu h100 --train full --framework transformers --zero 3 --dp 8"
PREFLIGHT_OF_CONFIG = "memory --config CONFIG --gpu h100 --dp 8"
# Between them, these load every module that the timed commands do.
WARM_UPS = (
    f"{REPLAY} --requests 50",
    "plan llama-3.1-8b --workload code --rate 1 --ttft 2s --gpu h100",
    "train llama-3.2-1b --gpu h100 --gpus 1 --seq-len 512 --global-batch 1",
)
MOST_GB = 1.0


Files = dict[str, Path]  # by the word that stands for each in a command


class Case(NamedTuple):
    name: str
    command: str
    baseline: str  # the other checkout's command
    most_share: float  # of the baseline's CPU time
    is_baseline_ours: bool = False  # The baseline then runs in this checkout too.


CASES = (
    Case("README's plan", README_PLAN, README_PLAN, 1 / 3),
    Case("Azure plan", AZURE_PLAN, AZURE_PLAN, 1 / 3),
    Case("Azure replay", REPLAY, REPLAY, 0.55),
    Case("DeepSeek plan, against README's", DEEPSEEK_PLAN, README_PLAN, 1),
    Case("8B on any GPUs, against 405B", FINE_TUNE, LARGE_LAYOUT, 1),
    Case("the same within 4 h", f"{FINE_TUNE} --deadline 4h", LARGE_LAYOUT, 1),
    Case("the same with LoRA", f"{FINE_TUNE} --method lora", LARGE_LAYOUT, 1),
    Case("with LoRA, within 2 h", f"{FINE_TUNE} --method lora --deadline 2h", LARGE_LAYOUT, 1),
    Case("memory --config, against memory", PREFLIGHT_OF_CONFIG, PREFLIGHT, 1.5, True),
    Case("the same with MODEL given", f"{PREFLIGHT_OF_CONFIG} llama-3.1-8b", PREFLIGHT, 1.5, True),
)


class Usage(NamedTuple):
    cpu_s: float  # of all its threads and child processes
    wall_s: float
    peak_gb: float  # of its largest process

    def __str__(self) -> str:
        return f"{self.cpu_s:6.2f} CPU-s {self.wall_s:6.2f} s {self.peak_gb:5.2f} GB"


def measure(program: Path, command: str, files: Files, folder: Path) -> Usage:
    """Runs a command in `folder`, and leaves what it printed in `output.txt` there."""
    words = [str(files.get(word, word)) for word in command.split()]
    environment = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
    }
    output = folder / "output.txt"
    start_s = time.perf_counter()
    with output.open("w") as file:
        process = subprocess.Popen(
            [program, *words], stdout=file, stderr=file, cwd=folder, env=environment
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{program} {command} failed:\n{output.read_text()[-2000:]}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Usage(usage.ru_utime + usage.ru_stime, time.perf_counter() - start_s, peak_bytes / 1e9)


def compare(other: Path, cases: list[Case], repeats: int, files: Files, folder: Path) -> bool:
    """Prints each case, and returns whether all keep to their limits."""
    for program in (other, OURS):
        for command in WARM_UPS:
            measure(program, command, files, folder)
    measure(OURS, PREFLIGHT_OF_CONFIG, files, folder)
    baselines = {case: (OURS if case.is_baseline_ours else other, case.baseline) for case in cases}
    usages: dict[tuple[Path, str], list[Usage]] = {
        run: [] for case in cases for run in (baselines[case], (OURS, case.command))
    }
    for _ in range(repeats):
        for (program, command), own in usages.items():
            own.append(measure(program, command, files, folder))
    verdicts = []
    print(f"{'':32}{'this checkout':32}{'the baseline':32}share  limit")
    for case in cases:
        name, command, _, most_share, _ = case
        ours, theirs = min(usages[OURS, command]), min(usages[baselines[case]])
        share = ours.cpu_s / theirs.cpu_s
        verdicts.append(share <= most_share and ours.peak_gb < MOST_GB)
        verdict = "" if verdicts[-1] else "  missed"
        print(f"{name:31}{ours}  {theirs}  {share:5.0%}  {most_share:5.0%}{verdict}")
    return all(verdicts)


def time_peer(program: Path, files: Files, folder: Path) -> None:
    measure(program, "cli default --help", files, folder)
    usage = measure(program, DEEPSEEK_IN_PEER, files, folder)
    print(f"{'DeepSeek, by AIConfigurator':31}{usage}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("shared", type=Path)
    parser.add_argument("other", type=Path, help="the `roofcast` program of another checkout")
    parser.add_argument("--aiconfigurator", type=Path, help="its `aiconfigurator` program")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--only", default="", help="a command whose cases alone are run, like train"
    )
    given = parser.parse_args()
    azure = given.shared.resolve() / "traces" / "azure-2023-conv.csv"
    config = given.shared.resolve() / "samples/trainers/axolotl/llama3-8b-full-fsdp.yaml"
    paths = {"TRACE": azure, "CONFIG": config}
    chosen = [case for case in CASES if case.command.startswith(given.only)]
    if not chosen:
        parser.error(f"no case runs {given.only}")
    for needed in filter(None, (azure, config, given.other, given.aiconfigurator)):
        if not needed.is_file():
            parser.error(f"there is no file {needed}")
    if given.repeats < 1:
        parser.error("--repeats must be at least 1")
    with tempfile.TemporaryDirectory() as scratch:
        is_within_limits = compare(
            given.other.absolute(), chosen, given.repeats, paths, Path(scratch)
        )
        if given.aiconfigurator:
            time_peer(given.aiconfigurator.absolute(), paths, Path(scratch))
    sys.exit(not is_within_limits)
