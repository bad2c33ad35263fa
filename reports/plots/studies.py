"""Plots of studies: predictions beside published figures."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from ...models.scenarios.study import LEVELS
from ...planners.analysis.studies import REPRODUCED_WITHIN, Finding, Findings
from .drawing import Plot, bars, limit_style, literal, logarithmic, point_style

_FURTHEST_RATIO = 10  # at which a prediction over its published figure is cut off


def finding_plots(finding: Finding) -> Iterator[Plot]:
    """A study has a plot once it has been run."""
    if finding.setups:
        yield Plot("setups", "Each setup's prediction", partial(_setups, finding))


def findings_plots(findings: Findings) -> Iterator[Plot]:
    """Several studies share one plot, of those that judge a published figure."""
    if len(findings) == 1:
        yield from finding_plots(findings[0])
    elif judged := [each for each in findings if each.holds is not None and each.published]:
        yield Plot("predicted", "Predicted over published figures", partial(_claims, judged))


def _setups(finding: Finding, ax: Axes) -> None:
    """A figure for one setup is drawn beside its bar, and a claim for all of them across them."""
    sizes = {f"setup {place}": each.predicted for place, each in enumerate(finding.setups, 1)}
    bars(sizes, literal(finding.metric), ax)
    ax.containers[-1].set_label("speed of light" if finding.level == "limit" else "predicted")
    if len(finding.published_each) == len(sizes) > 1:
        places = np.arange(len(sizes)) + 0.25  # clear of the bars' numbers
        ax.scatter(finding.published_each, places, color="black", zorder=3, label="published")
    else:
        for end in (finding.published, finding.published_high):
            if end is not None:
                ax.axvline(end, **limit_style("published"))


def _ratios(finding: Finding) -> list[float]:
    """Return each setup's prediction over the published figure, or the nearest of a range."""
    predicted = np.array([setup.predicted for setup in finding.setups])
    published = np.array(finding.published_each)
    if finding.published_high is not None:
        published = np.clip(predicted, published[0], finding.published_high)
    return list(np.clip(predicted / published, 1 / _FURTHEST_RATIO, _FURTHEST_RATIO))


def _claims(findings: list[Finding], ax: Axes) -> None:
    """Draw each study's first setup over its published figure, with a bar across its others."""
    ax.axhspan(1 - REPRODUCED_WITHIN, 1 + REPRODUCED_WITHIN, color="0.9", label="within 20%")
    for place, finding in enumerate(sorted(findings, key=_ratios), 1):
        ratios = _ratios(finding)
        style = point_style(list(LEVELS).index(finding.level))
        ax.plot(
            [place] * len(ratios), ratios, "-", markevery=[0], ms=4, label=finding.level, **style
        )
    ax.set(xlabel="studies, in order", ylabel="predicted over published")
    logarithmic(ax, "y")
