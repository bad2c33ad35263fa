"""Runs every study, and rewrites docs/studies.md and its plot.

python benchmarks/studies_page.py
"""

import time
from pathlib import Path

import roofcast
from roofcast.planners.analysis.studies import BOUNDED_WITHIN
from roofcast.reports.display import plots
from roofcast.reports.plots.drawing import write_image
from roofcast.reports.text import studies

DOCS = Path(__file__).resolve().parents[1] / "docs"
INTRODUCTION = """\
# Studies

Each published system, predicted beside its published figure. [Using studies](using-studies.md)
defines the levels, and `roofcast study ID` gives a study's setup, assumptions and sources.
`python benchmarks/studies_page.py` writes this page.

A language model wrote the setups and causes from each system's abstract and repository. The
systems' authors have not checked them. A study is *in the fit* if the calibration saw measurements
of that very system, so it is no independent check. One is *edited* if its setup or claim changed
after its first run. Of several published figures, the furthest off is shown.
"""


def table(header, rows) -> str:
    cells = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(cell.replace('|', '/') for cell in row)} |\n" for row in cells)


def name(finding) -> str:
    marks = ["in the fit"] * finding.in_fit + ["edited"] * bool(finding.edits)
    link = f"[{finding.id}](../data/studies/{finding.id}.toml)"
    return f"{link} ({', '.join(marks)})" if marks else link


def section(level: str, findings) -> str:
    ours = "speed of light" if level == "limit" else "predicted"
    header = ["study", "metric", "published", ours, "leaves out" if level == "cost" else "verdict"]
    rows = [
        [
            *(name(each), each.metric, *studies.figures_text(each)),
            each.leaves_out
            if level == "cost"
            else ". ".join(filter(None, (studies.verdict(each), each.cause))),
        ]
        for each in findings
        if each.level == level
    ]
    return f"## {level.capitalize()}\n\n{table(header, rows)}"


def holds_by_span(finding) -> bool:
    if finding.level != "bounded" or finding.published is None:
        return False
    nearest = min(
        max(finding.predicted, finding.published), finding.published_high or finding.published
    )
    return abs(finding.predicted / nearest - 1) > BOUNDED_WITHIN


def page(findings) -> str:
    held = [each for each in findings if each.holds]
    trends = sum(each.published is None for each in held)
    edited, spanned = sum(bool(each.edits) for each in held), sum(map(holds_by_span, held))
    return "\n".join(
        [
            INTRODUCTION,
            table(studies.COUNT_COLUMNS, studies.counts(findings)),
            f"Of the {len(held)} that hold, {trends} claim only a trend, and {spanned} are bounded "
            f"ones whose likeliest setup alone is over 25% off. In {edited}, the study or the "
            "model was edited after the first run, so they are not blind.\n",
            "![Each prediction over its published figure](studies.png)\n",
            *(section(level, findings) for level in studies.LEVELS),
        ]
    )


if __name__ == "__main__":
    start_s, found = time.process_time(), roofcast.study(all=True)
    print(f"{len(found)} studies in {time.process_time() - start_s:.0f} CPU-seconds")
    (DOCS / "studies.md").write_text(page(found))
    write_image(DOCS / "studies.png", plots(found)[0].drawing)
