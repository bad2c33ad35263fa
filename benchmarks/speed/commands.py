"""CPU time and peak memory of whole commands, start-up included.

python benchmarks/speed/commands.py ../shared
"""

import csv
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

ROOFCAST = str(Path(sys.executable).with_name("roofcast"))
COMMANDS = (
    "plan llama-3.1-70b --trace TRACE --rate 20 --ttft 2s --tpot 60ms",
    "simulate llama-3.1-8b --gpu h100 --trace TRACE",
    "simulate llama-3.1-8b --gpu h100 --trace TRACE --no-leap",
    "simulate llama-3.1-8b --gpu h100 --replicas 100 --workload chat --rate 1000 --requests 100k",
    "simulate llama-3.1-8b --gpu h100 --replicas 100 --workload chat --rate 1000 --requests 1m",
    "train llama-3.1-405b --gpu h100-sxm --gpus 16384 --seq-len 8192 --global-batch 2048",
    "predict serving CASES",
    "study --all",
    "fleet FLEET",
)


def measure(words: list[str], program: str = ROOFCAST) -> str:
    process = subprocess.Popen([program, *words], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(words)} failed")
    return f"{usage.ru_utime + usage.ru_stime:6.1f} CPU-s {usage.ru_maxrss / 1024:6.0f} MiB "


def write_cases(shared: Path, path: Path) -> None:
    """600 measured runs, drawn at random."""
    with (shared / "measured" / "serving.csv").open(newline="") as file:
        rows = random.Random(0).sample(list(csv.DictReader(file)), 600)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        for row in rows:
            writer.writerow(row | {"model": shared / "models" / row["model"].replace("/", "--")})


def main(shared: Path, cases: Path) -> None:
    write_cases(shared, cases)
    paths = {"TRACE": shared / "traces" / "azure-2023-conv.csv", "CASES": cases}
    paths["FLEET"] = Path(__file__).with_name("thousand-gpus.toml")
    for command in COMMANDS:
        print(measure([str(paths.get(word, word)) for word in command.split()]), command)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]).resolve(), Path(folder, "cases.csv"))
