"""How quickly `memory` answers: in a fresh process, and once it is loaded.

python benchmarks/speed/preflight.py
"""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import roofcast

FIRST_QUERY = "import roofcast; roofcast.memory('llama-3.1-8b', gpu='h100', context=8192)"
JOBS: dict[str, dict[str, object]] = {
    "inference": {"model": "llama-3.1-70b", "tp": 4},
    "in vLLM": {"model": "deepseek-v2-lite", "engine": "vllm"},
    "training": {"model": "llama-3.1-8b", "train": "lora", "recompute": "full"},
    "a no, with the changes that would fit": {"model": "llama-3.1-70b"},
}


def median_ms(action: Callable[[int], object], repeats: int) -> float:
    times_s = []
    for turn in range(repeats):
        start_s = time.perf_counter()
        action(turn)
        times_s.append(time.perf_counter() - start_s)
    return statistics.median(times_s) * 1e3


def fresh_ms(program: str) -> float:
    return median_ms(lambda _: subprocess.run([sys.executable, "-c", program], check=True), 15)


def main() -> None:
    numpy_ms, first_ms = fresh_ms("import numpy"), fresh_ms(FIRST_QUERY)
    print(f"{numpy_ms:7.1f} ms  import numpy")
    print(f"{first_ms:7.1f} ms  import roofcast and answer: {first_ms / numpy_ms:.1f} times that")
    for name, job in JOBS.items():
        # Each query has another context, so that no answer is one given before.
        each_ms = median_ms(
            lambda n, job=job: roofcast.memory(gpu="h100", context=2000 + n, **job), 500
        )
        print(f"{each_ms:7.2f} ms  a further query: {name}")


if __name__ == "__main__":
    main()
