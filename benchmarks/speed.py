"""CPU time and peak memory of whole commands, start-up included.

python benchmarks/speed.py ../shared/traces/azure-2023-conv.csv
"""

import os
import subprocess
import sys
from pathlib import Path

ROOFCAST = str(Path(sys.executable).with_name("roofcast"))
COMMANDS = (
    "plan llama-3.1-70b --trace TRACE --rate 20 --ttft 2s --tpot 60ms",
    "simulate llama-3.1-8b --gpu h100 --trace TRACE",
    "simulate llama-3.1-8b --gpu h100 --trace TRACE --no-leap",
    "simulate llama-3.1-8b --gpu h100 --replicas 100 --workload chat --rate 1000 --requests 1m",
)


def main(trace: str) -> None:
    for command in COMMANDS:
        words = [trace if word == "TRACE" else word for word in command.split()]
        process = subprocess.Popen([ROOFCAST, *words], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{command} failed")
        cpu_s = usage.ru_utime + usage.ru_stime
        print(f"{cpu_s:6.1f} CPU-s {usage.ru_maxrss / 1024:6.0f} MiB  {command}")


if __name__ == "__main__":
    main(sys.argv[1])
