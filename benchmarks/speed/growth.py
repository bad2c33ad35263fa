"""How time and memory grow with ten times the usual input. Start-up is included.

python benchmarks/speed/growth.py
"""

import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

ROOFCAST = str(Path(sys.executable).with_name("roofcast"))
SERVE = "simulate llama-3.1-8b --gpu h100 --replicas 4"


def trace(size: int) -> str:
    draw = random.Random(0).randint
    rows = (f"{n / 20},{draw(100, 2000)},{draw(10, 300)}\n" for n in range(size))
    return "arrived_at,input_tokens,output_tokens\n" + "".join(rows)


def own_log(size: int) -> str:
    rows = (line.split(",") for line in trace(size).splitlines()[1:])
    return "".join(f'{{"at": {at}, "in": {n}, "out": {m}}}\n' for at, n, m in rows)


def jobs(size: int) -> str:
    rows = (f"{n},llama-3.2-1b,h100,{512 + n}\n" for n in range(size))
    return "id,model,gpu,seq_len\n" + "".join(rows)


def power_log(size: int) -> str:
    rows = (f"2026/03/14 10:00:{n * 60 / size:09.6f}, {n % 8}, 400.5 W\n" for n in range(size))
    return "timestamp, index, power.draw [W]\n" + "".join(rows)


# The command, the text of its file, and the usual size.
CASES = {
    "a trace's requests": (f"{SERVE} --trace", trace, 20_000),
    "an own log's lines": (
        f"{SERVE} --trace-columns arrived_at=at,input_tokens=in,output_tokens=out --trace",
        own_log,
        20_000,
    ),
    "a table's rows": ("predict memory", jobs, 2000),
    "a power log's lines": ("inspect", power_log, 100_000),
}


def usage(command: str, text: str, folder: str) -> tuple[float, float]:
    """CPU-seconds and MiB."""
    (path := Path(folder, "input")).write_text(text)
    process = subprocess.Popen([ROOFCAST, *command.split(), path], stdout=subprocess.DEVNULL)
    _, status, used = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return used.ru_utime + used.ru_stime, used.ru_maxrss / 1024


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name, (words, make, usual) in CASES.items():
            some, many = (usage(words, make(n), scratch) for n in (usual, 10 * usual))
            print(
                f"{name}, {usual:,} and {10 * usual:,}: {some[0]:.1f} and {many[0]:.1f} CPU-s, "
                f"{some[1]:.0f} and {many[1]:.0f} MiB"
            )
