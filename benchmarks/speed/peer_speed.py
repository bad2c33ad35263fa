"""Requests simulated in a CPU-second, by roofcast and by NVIDIA's AISimulate.

    python benchmarks/speed/peer_speed.py ../shared [--peer-python PYTHON] [--repeats N]

Both replay Azure's 2023 conversation trace on Llama 3.1 8B, one H100 and vLLM, with the same batch
limits and no prefix cache. Each repeat is a new process, which warms up on the first few requests.
Its time is that of the whole trace, read from a file, less that of those few once more: so start-up
counts for neither. Without --peer-python, the peer is installed under build/.
"""

import argparse
import itertools
import json
import math
import os
import resource
import subprocess
import sys
import tempfile
import venv
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

# Keyword arguments of `roofcast.simulate`.
VARIANTS: dict[str, dict[str, Any]] = {
    "roofcast": {},
    "with prefix caching": {"shared_prefix_tokens": 512, "prefix_groups": 50},
    "with a prefill pool": {"prefill_replicas": 1},
}

PEER = "aisimulate"
# The last build before 0.13.0. That release is a stub, which fetches its wheel from elsewhere.
PEER_VERSION = "0.13.0.dev202610270000000085"
PEER_VENV = Path(__file__).resolve().parents[2] / "build" / PEER
FEW = 20
MAX_NUM_SEQS, MAX_BATCHED_TOKENS = 1024, 8192
HASHED_BLOCK_TOKENS = 512


def replay_in_roofcast(trace: str, **options: Any) -> int:
    import roofcast

    limits = {"max_num_seqs": MAX_NUM_SEQS, "max_batched_tokens": MAX_BATCHED_TOKENS}
    run = roofcast.simulate("llama-3.1-8b", gpu="h100", trace=trace, **limits | options)
    return run.completed


def replay_in_peer(trace: str) -> int:
    """Through its library, which spares it the supervisor and the reports of its command."""
    from aisimulate.config.cli import CorePredictionConfig
    from aisimulate.predict import run_prediction
    from aisimulate.stack import resolve_runner_factory
    from aisimulate.sweeper.replay import ReplayOutputRequirements

    worker = {
        "scheduler": {"max_sequences": MAX_NUM_SEQS, "max_batched_tokens": MAX_BATCHED_TOKENS},
        "kv_cache": {"prefix_caching": False},
    }
    source = {"type": "trace", "paths": [trace], "block_size": HASHED_BLOCK_TOKENS}
    config = {
        "traffic": {"source": source, "load": {"type": "trace_timestamps"}},
        "engine": {
            "model": "meta-llama/Meta-Llama-3.1-8B",
            "hardware": "h100_sxm",
            "backend": "vllm",
            "workers": {"aggregated": worker},
        },
    }
    result = run_prediction(
        CorePredictionConfig.model_validate(config),
        stack="engine",
        runner_factory=resolve_runner_factory("engine"),
        output_requirements=ReplayOutputRequirements(),
    )
    return int(result.summary["completed_requests"])


def spent_s() -> float:
    """The CPU time of all threads, and of child processes."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def time_here(name: str, few: str, whole: str) -> None:
    """Prints the CPU time, the requests that each replay completed, and the version."""
    replay: Callable[[str], int] = (
        replay_in_peer if name == PEER else partial(replay_in_roofcast, **VARIANTS[name])
    )
    times_s, completed = [], []
    for trace in (few, few, whole):
        start_s = spent_s()
        completed.append(replay(trace))
        times_s.append(spent_s() - start_s)
    release = version(PEER if name == PEER else "roofcast")
    print(json.dumps([times_s[2] - times_s[1], completed[1:], release]))


def write_traces(trace: Path, folder: Path) -> tuple[int, dict[str, list[str]]]:
    """The count of requests, and the few and the whole in each format. No prompts share a block."""
    from roofcast.models.traffic.traces import read_trace

    blocks, lines, read = itertools.count(), [], read_trace(trace)
    for arrival_s, prompt, answer in zip(*read[:3], strict=True):
        hashes = list(itertools.islice(blocks, math.ceil(prompt / HASHED_BLOCK_TOKENS)))
        lengths = {"input_length": int(prompt), "output_length": int(answer)}
        lines.append(json.dumps({"timestamp": 1e3 * arrival_s, **lengths, "hash_ids": hashes}))
    texts = {
        "few.csv": trace.read_text().splitlines()[: 1 + FEW],
        "few.jsonl": lines[:FEW],
        "whole.jsonl": lines,
    }
    for name, text in texts.items():
        (folder / name).write_text("\n".join(text) + "\n")
    few_csv, few_lines, whole_lines = (str(folder / name) for name in texts)
    return len(lines), {"csv": [few_csv, str(trace)], "jsonl": [few_lines, whole_lines]}


def installed_peer() -> Path:
    python, stamp = PEER_VENV / "bin" / "python", PEER_VENV / PEER_VERSION
    if not stamp.exists():
        print(f"Installing {PEER} in {PEER_VENV}", file=sys.stderr)
        venv.create(PEER_VENV, with_pip=True)
        words = ["install", "--quiet", "--only-binary", ":all:", f"{PEER}=={PEER_VERSION}"]
        if subprocess.run([python, "-m", "pip", *words], check=False).returncode:
            sys.exit(f"{PEER} could not be installed. Name a Python with it, by --peer-python.")
        stamp.touch()
    return python


def measure(python: Path, name: str, traces: list[str], requests: int) -> tuple[float, str]:
    """Requests in a CPU-second, and the simulator's version."""
    call = f"from peer_speed import time_here; time_here(*{[name, *traces]!r})"
    done = subprocess.run(
        [python.absolute(), "-c", call],
        cwd=Path(__file__).parent,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        sys.exit(f"{name} failed:\n{done.stderr[-2000:]}")
    cpu_s, completed, release = json.loads(done.stdout.splitlines()[-1])
    if completed != [FEW, requests]:
        sys.exit(f"{name} completed {completed[1]:,} of {requests:,}, and {completed[0]} of {FEW}.")
    return (requests - FEW) / cpu_s, release


def main(shared: Path, peer_python: Path, repeats: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        requests, traces = write_traces(shared / "traces" / "azure-2023-conv.csv", Path(folder))
        runs = {PEER: (peer_python, traces["jsonl"])}
        runs |= dict.fromkeys(VARIANTS, (Path(sys.executable), traces["csv"]))
        rates: dict[str, list[float]] = {name: [] for name in runs}
        releases = {}
        for _ in range(repeats):  # in turns, so that a busy spell slows all alike
            for name, (python, own) in runs.items():
                rate, releases[name] = measure(python, name, own, requests)
                rates[name].append(rate)
    print(f"Each completed all {requests:,} requests. The best of {repeats}, and the worst:")
    for name, own in rates.items():
        print(
            f"{max(own):9,.0f} ({min(own):,.0f}) requests a CPU-second, "
            f"{max(own) / max(rates[PEER]):5.2f}x  {name} {releases[name]}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("shared", type=Path)
    parser.add_argument("--peer-python", type=Path, help=f"a Python that has {PEER}")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    if given.repeats < 1:
        parser.error("--repeats must be at least 1")
    main(given.shared.resolve(), given.peer_python or installed_peer(), given.repeats)
