"""Compares each plan's cheapest option with what simulating every candidate finds.

    python benchmarks/exhaustive.py [FIRST [LAST]]

The questions are small and random, and each is drawn from its own number. Every layout is tried in
every role, under every batch limit and in every pair, at each count that would cost less than the
plan. The screen's guesses play no part in that.
"""

import itertools
import math
import random
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

from roofcast.models.scenarios.serving import scenario_from_options
from roofcast.planners.screen import pairing, screening
from roofcast.planners.serving.plan import plan_serving
from roofcast.planners.serving.question import Question
from roofcast.planners.space.candidates import Candidate
from roofcast.planners.space.layouts import Degrees
from roofcast.planners.space.search_space import SearchSpace, pools_usd_per_hour

QUESTIONS = 30
# Each model comes with GPU types that suit it, and a rate that needs a few of them.
MODELS = (
    ("llama-3.1-8b", ("l4", "l40s", "a100", "h100"), 15),
    ("qwen3-32b", ("l40s", "a100", "h100", "h200", "mi300x"), 6),
    ("llama-3.1-70b", ("h100", "h200", "b200", "mi300x"), 5),
    ("qwen3-30b-a3b", ("l40s", "a100", "h100", "h200"), 15),
    ("gpt-oss-120b", ("h100", "h200", "b200"), 20),
    ("gemma-3-27b", ("a100", "h100", "rtx-pro-6000-server"), 6),
)
TRAFFIC = (("chat", 1), ("code", 1), ("rag", 0.4), ("reasoning", 0.15))


def random_question(number: int) -> tuple[dict[str, Any], list[str]]:
    draw = random.Random(number)
    model, gpus, rate_per_s = draw.choice(MODELS)
    workload, factor = draw.choice(TRAFFIC)
    load = {"rate": round(rate_per_s * factor * 2 ** draw.uniform(-1.5, 1.5), 2)}
    options = {
        "model": model,
        "workload": workload,
        **(load if draw.random() < 0.85 else {"concurrency": draw.choice((32, 128, 300))}),
        "ttft": draw.choice((1, 2, 5, 15)),
        "tpot": draw.choice((0.025, 0.04, 0.06, 0.12)),
        "percentile": draw.choice((50, 90, 99, 99)),
        "confidence": draw.choice((50, 90)),
        "engine": draw.choice(("vllm", "vllm", "sglang")),
    }
    return options, draw.sample(gpus, 2)


def ask(options: dict[str, Any], gpus: list[str], most_gpus: int | None = 16) -> Question:
    space = SearchSpace(gpus, Degrees(), most_gpus, 0, {}, None, True, False, True)
    return Question.of(scenario_from_options(options), space)


def every_candidate(question: Question) -> list[Candidate]:
    """Screens the space with none of the screen's pruning."""
    with (
        mock.patch.multiple(screening, _SLACK=1e9, _ROLE_GAIN=1e9, _NEAR_BEST=0, _MOST_LIMITS=1000),
        mock.patch.object(pairing, "_PREFILLS_TRIED", 1000),
    ):
        return question.screen(question.layouts).candidates


def _largest_sizes(
    question: Question, candidate: Candidate, under_usd: float
) -> Iterator[tuple[float, int, int]]:
    """Yields the sizes under a cost that no other such size exceeds in both pools."""
    for prefills in itertools.count(1) if candidate.prefill else [0]:
        beside = [(pool.layout, prefills) for pool in candidate.pools[1:]]
        counts = range(1, question.space.most_replicas(candidate.layout, *beside) + 1)
        costs = ((pools_usd_per_hour((candidate.layout, n), *beside) or 0, n) for n in counts)
        if not (cheap := [each for each in costs if each[0] < under_usd - 1e-6]):
            return
        yield *cheap[-1], prefills


def cheapest_usd(question: Question, under_usd: float) -> tuple[float, str]:
    """Returns the least cost at which any candidate passes the plan's own deciding trial.

    A token budget below the measured range is a plan's last resort, and so is left out.
    """
    found = ""
    for candidate in every_candidate(question):
        is_cheaper = not candidate.is_unchecked
        while is_cheaper:
            is_cheaper = False
            for usd, replicas, prefills in _largest_sizes(question, candidate, under_usd):
                if candidate.fault:
                    break
                design = candidate.design.sized(replicas, prefills)
                if not question.load.confirm(design, record=False, retry=True).missed:
                    pools = (f"{p.layout.offer.name} {p.layout.parallel}" for p in candidate.pools)
                    found = (
                        f"{replicas} + {prefills} of {' + '.join(pools)}, {candidate.main.limits}"
                    )
                    under_usd, is_cheaper = usd, True
                    break
    return under_usd, found


def main() -> None:
    first = int(sys.argv[1]) if sys.argv[1:] else 0
    last = int(sys.argv[2]) if sys.argv[2:] else QUESTIONS - 1
    ratios = []
    for number in range(first, last + 1):
        options, gpus = random_question(number)
        question = ask(options, gpus)
        found = plan_serving(question, 1, advises=False).options
        planned_usd = (found[0].usd_per_hour or 0) if found else math.inf
        best_usd, better = cheapest_usd(question, planned_usd)
        ratios.append(1 if best_usd == planned_usd else planned_usd / best_usd)
        asked = " ".join(map(str, (*options.values(), *gpus)))
        print(f"{number:2} {asked}: ${planned_usd:.2f}, {ratios[-1]:.3f} {better}", flush=True)
    within = sum(ratio <= 1.03 for ratio in ratios)
    print(f"{within} of {len(ratios)} plans are within 3%; the worst is {max(ratios):.3f}.")


if __name__ == "__main__":
    main()
