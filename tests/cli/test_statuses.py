"""A script can tell from the exit status what happened."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import typer

from roofcast.cli.app import build_app

MAIN = "from roofcast.cli.main import main; main()"
# Interrupts itself as a module starts to load. A library may turn that into another error.
INTERRUPTING = """
import signal, sys
class Finder:
    def find_spec(self, name, *_):
        if name == {module!r}:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                raise ImportError(name) from None
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Finder())
"""


def test_a_repeated_gpu_is_refused_wherever_it_is_not_compared(run):
    commands = typer.main.get_command(build_app()).commands
    single = [
        (name, option.name)
        for name, command in commands.items()
        for option in command.params
        if option.name in ("gpu", "tp") and not option.multiple
    ]
    assert {"memory", "estimate", "simulate", "train", "inspect"} <= dict(single).keys()
    for name, key in single:
        done = run(name, f"--{key} a --{key}=b")
        assert done.status == 2 and f"--{key} is given 2 times" in done.err


def test_a_change_may_be_added_to_the_end_of_a_command(run):
    command = "memory qwen3-8b --gpu h100 --json"
    assert run(command, "--context 1k --context 2k") == run(command, "--context 2k")


def test_predict_counts_its_failed_rows(run, write):
    header, good, bad = "gpu,op,dtype,m,n\n", "l4,add,bf16,8,8\n", "none,add,bf16,8,8\n"
    for rows, status, said in ((bad * 2, 2, "2 of 2 rows failed"), (good + bad, 0, "1 of 2 rows")):
        done = run("predict kernels", write("cases.csv", header + rows))
        assert done.status == status and said in done.err and len(done.out.splitlines()) == 3
    assert run("predict kernels", write("cases.csv", header + good))[::2] == (0, "")


@pytest.mark.parametrize("module", ["typer", "roofcast._memory"])
def test_an_interrupt_while_loading_is_quiet(module):
    program = INTERRUPTING.format(module=module) + MAIN
    done = subprocess.run(
        [sys.executable, "-c", program, "memory", "qwen3-8b"], capture_output=True
    )
    assert (done.returncode, done.stderr) == (130, b"")


def is_starting_a_worker(process):
    """Whether a worker has loaded NumPy, which is while it imports roofcast."""
    with suppress(psutil.Error):
        workers = (c for c in process.children() if "popen_loky" in " ".join(c.cmdline()))
        return any("numpy" in each.path for child in workers for each in child.memory_maps())
    return False


def test_an_interrupt_while_workers_start_is_quiet_and_ends_them(tmp_path):
    words = "sweep example:token-budget --vary seed=1,2,3 --vary requests=1000000 --workers 2"
    program = INTERRUPTING.format(module="") + MAIN
    command = [sys.executable, "-c", program, *words.split(), "--store", tmp_path]
    with psutil.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as process:
        while process.poll() is None and not is_starting_a_worker(process):
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        # The pipe closes only once every worker has ended too.
        assert (process.communicate(timeout=120)[1], process.returncode) == (b"", 130)
