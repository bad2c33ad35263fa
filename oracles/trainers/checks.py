"""Runs a trainer's cases through its oracle, and stores the answers if it accepts them all."""

import sys
import traceback
from collections.abc import Callable, Iterable

from oracles.answers import write_answers
from oracles.trainers.cases import Case, Options, cases, differences

DTYPE_NAMES = {
    "torch.float32": "fp32",
    "torch.bfloat16": "bf16",
    "torch.float16": "fp16",
    "torch.uint8": "fp8",  # as Megatron stores 8-bit moments
}


def check(frameworks: Iterable[str], resolve: Callable[[Case], Options]) -> None:
    """Exit with status 1 if a tool refuses a case, or resolves one differently from roofcast."""
    if failures := sum(_failures(framework, resolve) for framework in frameworks):
        sys.exit(f"{failures} cases failed")


def _failures(framework: str, resolve: Callable[[Case], Options]) -> int:
    answers = []
    failures = 0
    for case in cases(framework):
        try:
            resolved = resolve(case)
        except (Exception, SystemExit):  # a parser refuses by exiting
            fault = traceback.format_exc(limit=-2)
        else:
            answers.append(case.answer(resolved))
            different = differences(case.trainer, resolved)
            fault = f"Resolved and sized differ: {different}" if different else ""
        if fault:
            failures += 1
            print(f"FAILED {case.options}\n{fault}", file=sys.stderr)
    if not failures:
        write_answers(framework, answers)
    return failures
