"""Sets `estimate`'s knee beside real load sweeps, each with its source left out of the fit.

    python benchmarks/knee.py ../shared

It needs the folds that `accuracy.py ../shared serving-source` stores, and rewrites its table in
docs/accuracy.md.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from accuracy_page import fill_page, table
from held_out import serving_folds

from roofcast.estimators.memory.startup import measured_run_pool, with_given_limit
from roofcast.estimators.serving.static.knee import KNEE_GAIN, find_knee
from roofcast.estimators.serving.static.steps import StaticBatch
from roofcast.fitting.commands.refit import models_beside
from roofcast.fitting.rows.serving import read_case
from roofcast.fitting.rows.typed import ModelLoader
from roofcast.models.files.csv_tables import Row
from roofcast.models.records.calibration import Calibration, load_calibration
from roofcast.models.records.measurements import read_cases

ROOT = Path(__file__).resolve().parents[1]
_FEWEST_LOADS = 4
_THROUGHPUT = "measured_output_tokens_per_s"
# These differ between the runs of one sweep.
_OF_THE_RUN = ("id", "concurrency", "requests", "notes", "max_num_seqs", "max_batched_tokens")
# `estimate` has none of these.
_MECHANISMS = ("draft_tokens", "prefill_tp", "shared_prefix_tokens", "repeated_prompt_share")


def sweeps(shared: Path) -> Iterator[list[Row]]:
    """Yields the runs of each replica that was given several numbers of requests at once."""
    found = defaultdict(list)
    for name in ("serving", "field"):
        for row in read_cases(shared / "measured" / f"{name}.csv", "serving"):
            is_plain = not any(map(row.number, _MECHANISMS)) and (row.number("replicas") or 1) == 1
            if (
                is_plain
                and row.number(_THROUGHPUT)
                and row.text("load") in ("static", "concurrency")
            ):
                same = (
                    c for c in row.table.columns if c not in _OF_THE_RUN and "measured" not in c
                )
                key = (row.text("sweep"),) if name == "field" else tuple(map(row.text, same))
                found[*key, row.text("power_limit_w")].append(row)
    for key, rows in found.items():
        if key[0] and len({row.number("concurrency") for row in rows}) >= _FEWEST_LOADS:
            yield sorted(rows, key=lambda row: row.number("concurrency"))


class Outcome(NamedTuple):
    """One sweep beside its predicted knee."""

    source: str
    levels_off: bool  # Its last doubling gained little.
    ratio: float  # of the predicted knee to the measured one, or else to half its highest load
    kept: float  # the share of its best throughput that it had at the predicted knee


def predicted_knee(row: Row, models: ModelLoader, calibration: Calibration) -> int:
    """Returns `knee_batch` for a run's deployment and its mean lengths."""
    case = read_case(row, models)
    config, workload = case.config, case.workload
    if case.load == "static" and not row.number("max_num_seqs"):  # Its limit is only its own size.
        usual = config.engine.default_limits(config.device, config.offline)
        config = with_given_limit(config, max(config.limits.max_num_seqs, usual.max_num_seqs))
    lengths = (round(each.mean()) for each in (workload.input_tokens, workload.output_tokens))
    static = StaticBatch(config, calibration, *lengths)
    return find_knee(static, measured_run_pool(config, calibration, 1)).batch


def outcome(rows: list[Row], knee_batch: int) -> Outcome:
    """Applies the knee's rule to the measured throughput, interpolated between the loads."""
    loads, rates = np.array([[r.number("concurrency"), r.number(_THROUGHPUT)] for r in rows]).T

    def share_at(load):
        return np.interp(np.log(load), np.log(loads), np.maximum.accumulate(rates) / rates.max())

    sizes = np.geomspace(loads[0], loads[-1] / 2, 200)
    grows = share_at(2 * sizes) > KNEE_GAIN * share_at(sizes)
    measured = sizes[np.flatnonzero(grows).max(initial=0)]
    source = rows[0].text("source")
    return Outcome(source, not grows[-1], knee_batch / measured, share_at(knee_batch))


def summary(outcomes: list[Outcome]) -> str:
    """Returns the page's table. Every sweep weighs alike."""
    level = [each for each in outcomes if each.levels_off]
    growing = [each for each in outcomes if not each.levels_off]
    ratios, kept = np.array([[each.ratio, each.kept] for each in level]).T

    def counted(own: list[Outcome]) -> str:
        return f"{len(own)}, from {len({each.source for each in own})} sources"

    figures = {
        "sweeps that level off": counted(level),
        "predicted knee over measured, median": f"{np.median(ratios):.2f}",
        "within a factor of two": f"{np.mean(np.abs(np.log2(ratios)) <= 1):.0%}",
        "share of the best measured throughput at the predicted knee: median, and least": (
            f"{np.median(kept):.0%}, {kept.min():.0%}"
        ),
        "sweeps that still grow at their highest load": counted(growing),
        "of those, with a predicted knee below half that load": sum(e.ratio < 1 for e in growing),
    }
    return table(["figure", "value"], figures.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path)
    shared = parser.parse_args().shared.resolve()
    models = models_beside(shared / "measured")
    without = {}
    for sources, path in serving_folds(shared, ROOT / "build" / "held_out"):
        without |= dict.fromkeys(sources, load_calibration(path))
    outcomes = [
        outcome(rows, predicted_knee(rows[-1], models, without[rows[0].text("source")]))
        for rows in sweeps(shared)
    ]
    print(text := summary(outcomes))
    fill_page(ROOT / "docs" / "accuracy.md", {"knee": lambda: text})


if __name__ == "__main__":
    main()
