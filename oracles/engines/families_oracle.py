"""Runs the commands for models with caches of their own through vLLM and SGLang, and has vLLM lay
out its KV pool for each."""

from oracles.answers import write_answers
from oracles.engines.checkpoints import PUBLISHED, among_checkpoints
from oracles.engines.families_cases import LENGTHS, REFUSED, family_cases
from oracles.engines.serving_answers import ask
from oracles.engines.serving_cases import replicas


def main() -> None:
    """Write the engines' answers. They take the published configs."""
    if not PUBLISHED.is_dir():
        print("families: skipped, as PUBLISHED_CONFIGS names no folder")
        return
    with among_checkpoints():
        cases = family_cases("vllm") + family_cases("sglang")
        groups = {
            name: [(case, [(r.command, r.config.device) for r in replicas(case)]) for case in own]
            for name, own in (("families", cases), ("families_refusals", REFUSED))
        }
    answers = ask([q for group in groups.values() for _, own in group for q in own], LENGTHS)
    for name, group in groups.items():
        rows = [
            {"case": case, "answers": [[each[0], answers[each]] for each in questions]}
            for case, questions in group
        ]
        write_answers(name, rows)


if __name__ == "__main__":
    main()
