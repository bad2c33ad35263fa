"""Runs the command of every node of wide layouts through vLLM and SGLang."""

from oracles.answers import write_answers
from oracles.engines.checkpoints import PUBLISHED, among_checkpoints
from oracles.engines.layout_cases import (
    KNOWN,
    PUBLISHED_MODELS,
    REFUSED,
    layout_cases,
    printable,
)
from oracles.engines.serving_answers import Question, ask
from oracles.engines.serving_cases import Case, replicas


def main() -> None:
    """Write the head's answer in full, and for each other node what it answers differently."""
    with among_checkpoints():
        cases: list[Case] = []
        for engine in ("vllm", "sglang"):
            cases += printable({**case, "engine": engine} for case in KNOWN)
            cases += layout_cases(engine, 34)
            cases += layout_cases(engine, 8, PUBLISHED_MODELS) if PUBLISHED.is_dir() else []
        groups = {
            "layouts": [(case, _questions(case)) for case in cases],
            "layouts_refusals": [(case, [_questions(case)[0][:1]]) for case in REFUSED],
        }
    answers = ask(
        [q for group in groups.values() for _, own in group for each in own for q in each]
    )
    for name, group in groups.items():
        rows = []
        for case, pools in group:
            row = []
            for head, *workers in pools:
                first = answers[head]
                differences = [
                    {key: own for key, own in answers[each].items() if first.get(key) != own}
                    for each in workers
                ]
                row.append([head[0], first, differences])
            rows.append({"case": case, "answers": row})
        write_answers(name, rows)


def _questions(case: Case) -> list[list[Question]]:
    """The command of each node of each pool."""
    return [[(each, own.config.device) for each in own.commands] for own in replicas(case)]


if __name__ == "__main__":
    main()
