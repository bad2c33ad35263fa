"""Reads and writes what the oracles answered, which the tests keep as data."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).resolve().parents[1] / "tests" / "oracles" / "answers"


def write_answers(name: str, answers: Iterable[Mapping[str, object]]) -> None:
    """Write a JSON list with one answer a line, so that a diff shows which ones changed."""
    rows = [json.dumps(answer, separators=(",", ":")) for answer in answers]
    (FOLDER / f"{name}.json").write_text("[\n" + ",\n".join(rows) + "\n]\n")
    print(f"{name}: wrote {len(rows)} answers")


def read_answers(name: str) -> list[dict[str, Any]]:
    """Return the answers that `write_answers` stored under this name."""
    answers: list[dict[str, Any]] = json.loads((FOLDER / f"{name}.json").read_text())
    return answers
