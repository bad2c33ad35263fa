"""Compares the screen's guess of a pool's replicas with what the simulator needs.

    python benchmarks/screen.py [FIRST [LAST]]

It takes promising candidates of the random questions in `exhaustive.py`, and finds the highest rate
at which each passes a plan's deciding trial. Of two pools, the one that is not tested is ample.
"""

import math
import random
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from exhaustive import ask, random_question

from roofcast.planners.search import first_passing
from roofcast.planners.serving.question import Question
from roofcast.planners.space.candidates import Candidate, Pool

RATE_STEP = 1.04
MOST_REPLICAS = 60


def _guess_over_need(question: Question, candidate: Candidate, pool: Pool) -> Iterator[float]:
    replicas = max(round(pool.replicas), 1)
    growth = 3 * max(replicas / pool.replicas, 1)
    counts = (
        replicas if p is pool else math.ceil(growth * p.replicas) + 1 for p in candidate.pools
    )
    design = candidate.design.sized(*counts)

    def passes(level: int) -> bool:
        rate_per_s = replicas * pool.rate_per_s / RATE_STEP**level
        load = question.load.with_traffic(replace(question.load.traffic, rate=rate_per_s))
        return not load.confirm(design, record=False).missed

    if replicas <= MOST_REPLICAS and (level := first_passing(passes, -25, 35, 0, 2)) is not None:
        yield RATE_STEP**-level


def main() -> None:
    first = int(sys.argv[1]) if sys.argv[1:] else 100
    last = int(sys.argv[2]) if sys.argv[2:] else first + 39
    ratios = defaultdict(list)
    for number in range(first, last + 1):
        options, gpus = random_question(number)
        draw = random.Random(number)
        options.pop("concurrency", None)
        options["rate"] = options.get("rate", 3) * draw.choice((1, 1, 4, 10))
        question = ask(options, gpus, None)
        checked = (each for each in question.screened.candidates if not each.is_unchecked)
        ranked = sorted(checked, key=lambda each: each.gpus_per_rate)
        for is_split in (False, True):
            best = [each for each in ranked if bool(each.prefill) == is_split][:5]
            for candidate in draw.sample(best, min(2 - is_split, len(best))):
                for pool in [] if candidate.fault else candidate.pools:
                    role = pool.replica.config.role or "both"
                    ratios[role] += _guess_over_need(question, candidate, pool)
    for role, own in ratios.items():
        low, median, high = np.quantile(own, (0.05, 0.5, 1))
        print(f"{role:8} {len(own):3} pools: p5 {low:.2f}, median {median:.2f}, most {high:.2f}")


if __name__ == "__main__":
    main()
