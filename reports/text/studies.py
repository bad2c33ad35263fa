"""Studies as text: one in full, or many in a table."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from ...models.scenarios.study import LEVELS
from ...planners.analysis.experiments import Prediction
from ...planners.analysis.studies import Finding
from ..formatting import footer, lines, paragraph, sections, table, warnings


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.{3 + (abs(value) >= 100)}g}"


def _span(low: float | None, high: float | None) -> str:
    ends = dict.fromkeys(number(end) for end in (low, high) if end is not None)
    return " to ".join(ends) or "-"


def _furthest(finding: Finding) -> tuple[float, float]:
    """Of several published figures, the one that decides the verdict, and its prediction."""
    pairs = zip(finding.published_each, (setup.predicted for setup in finding.setups), strict=True)
    if finding.level == "limit":
        return max(pairs, key=lambda pair: pair[0] / pair[1])
    return max(pairs, key=lambda pair: abs(pair[1] / pair[0] - 1))


def figures_text(finding: Finding) -> list[str]:
    """The published and the predicted one."""
    if len(finding.published_each) > 1 and finding.as_published:
        return list(map(number, _furthest(finding)))
    return [
        _span(finding.published, finding.published_high),
        _span(finding.predicted_low, finding.predicted_high),
    ]


def verdict(finding: Finding) -> str:
    if finding.share_of_limit is not None:
        share = f"{finding.share_of_limit:.0%} of the limit"
        return f"beats the limit: {finding.share_of_limit:.0%}" if finding.beats_limit else share
    return {True: "holds", False: "misses", None: "-"}[finding.holds]


def counts(findings: Sequence[Finding]) -> list[list[str]]:
    """A row for each level: its studies, those that hold, and the same in and outside the fit."""

    def held(some: list[Finding]) -> str:
        judged = [each.holds for each in some if each.holds is not None]
        return f"{sum(judged)} of {len(judged)}" if judged else "-"

    rows = []
    for level in LEVELS:
        own = [each for each in findings if each.level == level]
        apart = ([each for each in own if each.in_fit == side] for side in (False, True))
        rows.append([level, str(len(own)), held(own), *map(held, apart)])
    return rows


COUNT_COLUMNS = ("level", "studies", "hold", "outside the fit", "in the fit")


def findings_text(findings: Sequence[Finding], exported: str | None = None) -> str:
    if exported:
        return f"Wrote {exported}. Edit it, and run: roofcast study {shlex.quote(exported)}"
    if len(findings) == 1:
        return finding_text(findings[0])
    if not any(each.setups for each in findings):
        rows = [[each.id, each.level, each.metric] for each in findings]
        hint = "Run one with `roofcast study ID`, or every one with --all."
        return sections(table(["id", "level", "metric"], rows, left=(0, 1, 2)), hint)
    rows = [[f.id, f.level, *figures_text(f), verdict(f)] for f in findings]
    return sections(
        table(["id", "level", "published", "predicted", ""], rows, left=(0, 1, 4)),
        table(COUNT_COLUMNS, counts(findings)),
        paragraph(
            "Of several figures, the furthest off is shown. `roofcast study ID` gives them all, "
            "with the metric, the assumptions and the cause of a miss."
        ),
        footer(findings[0].record),
    )


def _setup_text(setup: Prediction) -> str:
    def short(key: str, value: object) -> object:
        is_file = key in ("model", "gpu") and str(value).endswith((".json", ".toml"))
        return Path(str(value)).stem if is_file else value

    return ", ".join(f"{key} {short(key, value)}" for key, value in setup.setup.items())


def _answer(finding: Finding) -> str:
    if not finding.as_published:
        return "This is your setup, so the claim is not judged."
    if finding.share_of_limit is not None:
        flag = ", so it beats the limit of this setup" if finding.beats_limit else ""
        return f"The claim is {finding.share_of_limit:.0%} of that{flag}."
    if finding.holds is None:
        return "This prices the mechanism, and does not judge the claim."
    return "It holds." if finding.holds else f"It misses: it {' and '.join(finding.misses)}."


def _listed(title: str, items: Sequence[str]) -> str | None:
    return lines(f"{title}:", *(paragraph(f"- {item}") for item in items)) if items else None


def _result(finding: Finding) -> list[str | None]:
    first, ours = finding.setups[0], "speed of light" if finding.level == "limit" else "predicted"
    has_each = len(finding.published_each) > 1 and finding.as_published
    setups = [
        [
            _setup_text(each) or place + 1,
            *map(number, [*finding.published_each[place : place + has_each], each.predicted]),
            each.bound_by or "-",
        ]
        for place, each in enumerate(finding.setups)
    ]
    columns = ["setup", *["published"] * has_each, ours, "bound by"]
    unchecked = sorted({name for each in finding.setups for name in each.unchecked})
    notes = [
        first.bound_by and f"Bound by: {first.bound_by}.",
        first.basis and f"Basis: {first.basis}.",
        unchecked and f"No measurement checks: {', '.join(unchecked)}.",
        finding.in_fit and "The fit saw this system's measurements.",
    ]
    return [
        lines(
            paragraph(finding.metric[:1].upper() + finding.metric[1:]),
            None
            if has_each
            else table([], zip(("published", ours), figures_text(finding), strict=True)),
            paragraph(_answer(finding)),
            finding.cause and paragraph(f"Likely cause: {finding.cause}"),
        ),
        table(columns, setups, left=(0, len(columns) - 1)) if len(setups) > 1 else None,
        table(
            ["of the first setup" if len(setups) > 1 else "figure", ""],
            [[name, number(value)] for name, value in first.figures.items()],
        ),
        paragraph(" ".join(note for note in notes if isinstance(note, str))),
        warnings(dict.fromkeys(text for each in finding.setups for text in each.warnings)),
    ]


def finding_text(finding: Finding) -> str:
    return sections(
        lines(
            paragraph(f"{finding.name} ({finding.level}). {finding.idea}"),
            paragraph(f"Claim: {finding.claim}"),
        ),
        *(_result(finding) if finding.setups else []),
        _listed("Assumed", finding.assumptions),
        finding.leaves_out and paragraph(f"Left out: {finding.leaves_out}"),
        _listed("Edited after its first run", finding.edits),
        paragraph(f"Sources: {'; '.join(finding.sources)}"),
        footer(finding.record),
    )
