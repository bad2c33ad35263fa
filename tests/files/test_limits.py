"""Past each limit that docs/files.md states, a command refuses within 2 GB of memory."""

import gzip
import json
import subprocess
import sys

import pytest

SIMULATE = "simulate qwen3-8b --gpu h100"
HEADER = b"arrived_at,input_tokens,output_tokens\n"
CONFIG = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 2}
CONFIG |= {"num_hidden_layers": 2, "intermediate_size": 64, "vocab_size": 9}
DEEP = "[" * 100_000 + "]" * 100_000
CAPPED = """
import contextlib, io, json, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9, 2 * 10**9))
from roofcast.cli.main import main
for words in json.loads(sys.argv[1]):
    with contextlib.redirect_stderr(said := io.StringIO()):
        try: main(words)
        except SystemExit as stop: print(json.dumps([stop.code, said.getvalue()]))
"""


def repeated(start, line, megabytes):
    """Gzipped, so that a large file is quick to make."""
    return gzip.compress(start) + gzip.compress(line * (2**20 // len(line))) * megabytes


CASES = {
    "a.csv": (f"{SIMULATE} --trace", repeated(HEADER, b"0,1,1\n", 3000), "over 512 MiB"),
    "b.csv": (f"{SIMULATE} --trace", repeated(HEADER, b"0,1,1\n", 60), "up to 10,000,000"),
    "c.csv": (f"{SIMULATE} --trace", HEADER + b"0,99999999,1", "0 to 16,777,216"),
    "d.jsonl": (f"{SIMULATE} --trace", f'{{"timestamp": {DEEP}}}', "is not a request"),
    "e.toml": ("simulate", repeated(b"", b"# a\n", 40), "over 32 MiB"),
    "f.toml": ("simulate", f"model = {DEEP}", "nested too deeply"),
    "g.json": ("memory", f'{{"model_type": {DEEP}}}', "nested too deeply"),
    "h.json": ("memory", CONFIG | {"num_hidden_layers": 10**9}, "4,096"),
    "i.json": ("memory", CONFIG | {"hidden_size": 10**12}, "134,217,728"),
    "j.json": ("inspect", f'{{"traceEvents": [{{"cat": {DEEP}}}]}}', "nested too deeply"),
    "k.csv": ("simulate qwen3-8b --gpu h100 --requests 20m --trace", HEADER, "10,000,000"),
    "l.toml": (
        "sweep"
        + "".join(
            f" --vary {k}={','.join(map(str, range(1, 99)))}" for k in ("tp", "seed", "rate")
        ),
        'model = "qwen3-8b"',
        "Keep to 100,000",
    ),
}


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on memory")
def test_input_past_a_limit_is_refused_in_one_line(write):
    commands = [
        [*words.split(), str(write(name, text))] for name, (words, text, _) in CASES.items()
    ]
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, json.dumps(commands)], capture_output=True, text=True
    )
    assert done.stderr == ""
    for (*_, expected), line in zip(CASES.values(), done.stdout.splitlines(), strict=True):
        status, said = json.loads(line)
        assert status == 2 and said.count("\n") == 1 and expected in said, said


def test_running_out_of_memory_gets_a_message(run, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    monkeypatch.setattr("roofcast._serving.scenario_from_options", exhausted)
    done = run(SIMULATE)
    assert done.status == 2 and "fewer requests" in done.err


def test_an_overloaded_deployment_ends_and_says_so(run):
    done = run(SIMULATE, "--workload chat --rate 5000 --requests 300 --ttft 2s --json").json
    assert done["overloaded"] and "throughput" in done["missed_targets"]
