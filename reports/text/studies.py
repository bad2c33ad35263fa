"""Studies as text: one in full, or many in a table."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from ...models.scenarios.study import LEVELS
from ...planners.analysis.experiments import Prediction
from ...planners.analysis.studies import Finding
from ..formatting import footer, lines, listing, paragraph, sections, significant, table, warnings


def _figure(value: float) -> str:
    return significant(value, 4 if abs(value) >= 100 else 3)


def _span(low: float | None, high: float | None) -> str:
    ends = dict.fromkeys(_figure(end) for end in (low, high) if end is not None)
    return " to ".join(ends) or "-"


def figures_text(finding: Finding) -> list[str]:
    """Return the published figure and the predicted one. Either may be a range.

    If each setup has a published figure, it returns the pair that decides the verdict.
    """
    if not (len(finding.published_each) > 1 and finding.as_published):
        return [
            _span(finding.published, finding.published_high),
            _span(finding.predicted_low, finding.predicted_high),
        ]

    def distance(pair: tuple[float, float]) -> float:
        published, predicted = pair
        return published / predicted if finding.level == "limit" else abs(predicted / published - 1)

    pairs = zip(finding.published_each, (setup.predicted for setup in finding.setups), strict=True)
    return list(map(_figure, max(pairs, key=distance)))


def verdict(finding: Finding) -> str:
    """Say in a few words whether the claim holds, or how near it comes to the speed of light."""
    if finding.share_of_limit is not None:
        share = f"{finding.share_of_limit:.0%} of the limit"
        return f"beats the limit: {finding.share_of_limit:.0%}" if finding.beats_limit else share
    return {True: "holds", False: "misses", None: "-"}[finding.holds]


def counts(findings: Sequence[Finding]) -> list[list[str]]:
    """Return a row of `COUNT_COLUMNS` for each level of study."""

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
    """Show one study in full, or a table of several, or say where one was `exported` to."""
    if exported:
        return f"Wrote {exported}. Edit it, and run: roofcast study {shlex.quote(exported)}"
    if len(findings) == 1:
        return finding_text(findings[0])
    if not any(each.setups for each in findings):
        rows = ((each.id, each.level, each.metric) for each in findings)
        hint = "Run one with `roofcast study ID`, or every one with --all."
        return sections(listing(rows, ["id", "level", "metric"]), hint)
    return sections(
        listing(
            ((each.id, each.level, *figures_text(each), verdict(each)) for each in findings),
            ["id", "level", "published", "predicted", "verdict"],
        ),
        listing(counts(findings), COUNT_COLUMNS),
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


def _result(finding: Finding) -> str:
    has_figure_for_each = len(finding.published_each) > 1 and finding.as_published
    predicted = "speed of light" if finding.level == "limit" else "predicted"
    setups = [
        {
            "setup": _setup_text(setup) or index + 1,
            "published": _figure(finding.published_each[index]) if has_figure_for_each else None,
            predicted: _figure(setup.predicted),
            "bound by": setup.bound_by,
        }
        for index, setup in enumerate(finding.setups)
    ]
    overall = listing(zip(("published", predicted), figures_text(finding), strict=True))
    first = finding.setups[0]
    title = "of the first setup" if setups[1:] else "figure"
    unchecked = sorted({name for setup in finding.setups for name in setup.unchecked})
    return sections(
        lines(
            paragraph(finding.metric[:1].upper() + finding.metric[1:]),
            "" if has_figure_for_each else overall,
            paragraph(_answer(finding)),
            finding.cause and paragraph(f"Likely cause: {finding.cause}"),
        ),
        table(setups) if setups[1:] else "",
        table({title: name, "": _figure(value)} for name, value in first.figures.items()),
        paragraph(
            first.bound_by and f"Bound by: {first.bound_by}.",
            first.basis and f"Basis: {first.basis}.",
            f"No measurement checks: {', '.join(unchecked)}." if unchecked else "",
            "The fit saw this system's measurements." if finding.in_fit else "",
        ),
        warnings(dict.fromkeys(text for setup in finding.setups for text in setup.warnings)),
    )


def finding_text(finding: Finding) -> str:
    """Show a study's claim, its prediction if it was run, its assumptions and its sources."""
    return sections(
        lines(
            paragraph(f"{finding.name} ({finding.level}). {finding.idea}"),
            paragraph(f"Claim: {finding.claim}"),
        ),
        _result(finding) if finding.setups else "",
        _listed("Assumed", finding.assumptions),
        finding.leaves_out and paragraph(f"Left out: {finding.leaves_out}"),
        _listed("Edited after its first run", finding.edits),
        paragraph(f"Sources: {'; '.join(finding.sources)}"),
        footer(finding.record),
    )
