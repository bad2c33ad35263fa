"""Asks whether the kernels' learned corrections would make whole steps more accurate.

    python benchmarks/trees_in_steps.py ../shared                # all runs that are not stored
    python benchmarks/trees_in_steps.py ../shared serving-none serving-gemm

Each run turns on the shipped trees of some families of kernels, fits the engines' or the trainers'
constants on top of them, and answers the rows of sources that this fit left out. The folds are
those of `accuracy.py`. Answers are stored in build/trees_in_steps/; delete them after a refit. Once
all are there, it rewrites its table in docs/accuracy.md.
"""

import argparse
import json
import math
import statistics
import time
from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
from accuracy_page import NAMES, fill_page, table
from held_out import load_scorer, source_folds

from roofcast.estimators.kernel.constants import Library, kernel_constants, library_key
from roofcast.estimators.kernel.learned.features import kernel_family, learned_correction
from roofcast.estimators.kernel.parts import TIMES
from roofcast.estimators.kernel.pricer import Kernel, Pricer
from roofcast.estimators.kernel.relatives import microarchitecture, reference
from roofcast.estimators.kernel.work import operator_work
from roofcast.estimators.serving.tables import StepTables
from roofcast.fitting.commands.refit import fit_runs, models_beside
from roofcast.fitting.fits.training import fit_training
from roofcast.fitting.rows.observations import observe
from roofcast.fitting.rows.replay import COLUMNS, Replay
from roofcast.fitting.rows.serving import read_case
from roofcast.fitting.rows.training import case_reader
from roofcast.models.base.errors import InputError
from roofcast.models.base.ops import Collective, Op
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.hardware.devices import load_device
from roofcast.models.records.calibration import Calibration, library_entry, load_calibration
from roofcast.models.records.measurements import SERVING_TABLES, read_folder
from roofcast.models.serving.deployment import Deployment
from roofcast.models.serving.resolve import resolve

ROOT = Path(__file__).resolve().parents[1]
STORE = ROOT / "build" / "trees_in_steps"
# Each choice of trees has the words of which one must be in a family's name.
FAMILIES = {
    "none": (),
    "all": ("",),
    "gemm": ("gemm",),
    "attention": ("attention",),
    "experts": ("moe",),
    "collectives": ("collective", "exchange"),
}
RUNS = [*(f"serving-{trees}" for trees in FAMILIES), "training-none", "training-all"]
_FIGURES = {"serving": ("tpot_ms", "ttft_ms", "output_tokens_per_s"), "training": ("step_s",)}
# Tables take attention as linear in the cached tokens. With a correction for each end, some slopes
# are negative and the fit fails. So the trees see one length: this for a decode, and 0 for prompts.
_DECODE_PREFIX = 2047.0
# The count of kernel rows by microarchitecture, library and version.
_versions: Counter[tuple[str, str, str]] = Counter()


class CorrectedPricer(Pricer):
    """Multiplies all of a kernel's times by the correction of the calibration's trees."""

    def kernel(self, op: Op, warm: bool = False) -> Kernel:
        kernel = super().kernel(op, warm)
        if not (packed := self.calibration.corrections.get(kernel_family(op))):
            return kernel
        # The trees see the shape as it was benchmarked, in the library whose constants steps use.
        benchmarked = Pricer(self.device, self.calibration, self._fastest_library(op))
        seen = replace(op, prefix=_DECODE_PREFIX * op.decode) if hasattr(op, "prefix") else op
        factor = learned_correction(packed, benchmarked.tree_features(seen, warm=True))
        factor = factor.item() if factor.size == 1 else factor
        times = ("arithmetic_s", "memory_s", "extra_passes_s", "waves")
        return kernel._replace(
            work=kernel.work._replace(**{n: getattr(kernel.work, n) * factor for n in times}),
            constants=kernel.constants._replace(launch_s=kernel.constants.launch_s * factor),
        )

    def _fastest_library(self, op: Op) -> Library:
        gpu = reference(self.device)
        name = operator_work(op, gpu).kernel
        fastest = kernel_constants(self.calibration, name, gpu)
        libraries = ("nccl",) * isinstance(op, Collective) + ("vllm", "trtllm", "sglang", "torch")
        keys = {library: library_key(Library(library), op) for library in libraries}
        found = (
            library
            for library, key in keys.items()
            if library_entry(name, key) in self.calibration.kernels
            and kernel_constants(self.calibration, name, gpu, key) == fastest
        )
        library = next(found, libraries[0])
        return Library(library, _usual_version(microarchitecture(gpu), library))


@cache
def _usual_version(kind: str, library: str) -> str:
    """Returns the version with most rows on this microarchitecture, or else on any."""
    own = [key for key, _ in _versions.most_common() if key[1] == library]
    return next((key for key in own if key[0] == kind), own[0])[2]


def _start(trees: str) -> Calibration:
    """Returns what no serving or training run informs, with only these trees."""
    shipped = load_calibration()
    corrections = {
        family: packed
        for family, packed in shipped.corrections.items()
        if any(word in family for word in FAMILIES[trees])
    }
    return Calibration(
        kernels=shipped.kernels, corrections=corrections, footprint=shipped.footprint
    )


def _serving(shared: Path, tables: dict, start: Calibration) -> dict[str, dict]:
    models = models_beside(shared / "measured")
    rows = {f"{name} {row.text('id')}": row for name in SERVING_TABLES for row in tables[name]}
    runs = [observe(row, models, start) for row in rows.values()]
    answers = {}
    for sources in source_folds(shared, "serving"):
        seen = [run for run in runs if run.row.text("source") not in sources]
        fitted = fit_runs(start, seen, models)[0]
        for key, row in rows.items():
            if row.text("source") not in sources:
                continue
            try:
                figures = Replay(read_case(row, models), fitted).figures()
            except InputError:
                continue  # The scorer counts it as wholly wrong.
            answers[key] = {c: figures[f] / unit for c, (f, unit) in COLUMNS.items()}
    return answers


def _training(shared: Path, tables: dict, start: Calibration) -> dict[str, dict]:
    models, rows = models_beside(shared / "measured"), tables["training"]
    answers = {}
    for sources in source_folds(shared, "training"):
        fitted = fit_training(start, [r for r in rows if r.text("source") not in sources], models)
        read = case_reader(models, fitted)
        for row in (row for row in rows if row.text("source") in sources):
            step_s = read(row).critical_path(fitted).step_s
            answers[f"training {row.text('id')}"] = {"step_s": step_s}
    return answers


def run(shared: Path, tables: dict, name: str) -> dict[str, dict]:
    """Returns each row's figures, by table and id. No median needs intervals, so none is fitted."""
    kind, trees = name.split("-")
    with (
        patch("roofcast.estimators.serving.pricing.Pricer", CorrectedPricer),
        patch("roofcast.estimators.training.tasks.Pricer", CorrectedPricer),
        patch("roofcast.fitting.commands.refit.with_checked_intervals", lambda fit, *_: fit),
        patch("roofcast.fitting.fits.training.held_out_splits", lambda *_: []),
        patch("roofcast.fitting.fits.training.with_conformal_scales", lambda model, *_: model),
    ):
        return {"serving": _serving, "training": _training}[kind](shared, tables, _start(trees))


def _source_errors(shared: Path, name: str) -> dict[str, dict[str, float]]:
    """Returns each source's median error in each figure, from a stored run."""
    scorer, kind = load_scorer(shared), name.partition("-")[0]
    answers = json.loads((STORE / f"{name}.json").read_text())
    rows = {
        f"{own} {row['id']}": row
        for own in (SERVING_TABLES if kind == "serving" else (kind,))
        for row in scorer.read(shared / "measured" / f"{own}.csv")
    }
    scores = scorer.score(list(rows.values()), [answers.get(key, {}) for key in rows])
    return {
        figure: {
            source: own["median"]
            for source, own in scores[figure]["groups"].items()
            if own["rows"] >= scorer.FEWEST_ROWS
        }
        for figure in _FIGURES[kind]
    }


def comparison(shared: Path, names: list[str]) -> str:
    """Returns the error without trees, and each choice's change to it with its standard error."""
    errors = {name: _source_errors(shared, name) for name in names}
    rows = []
    for kind, figures in _FIGURES.items():
        for figure in figures if f"{kind}-none" in errors else ():
            plain = errors[f"{kind}-none"][figure]
            cells = [
                f"{kind}, {NAMES[figure]}",
                len(plain),
                f"{statistics.fmean(plain.values()):.1%}",
            ]
            for trees in list(FAMILIES)[1:]:
                own = errors.get(f"{kind}-{trees}", {}).get(figure, {})
                changes = [100 * (own[source] - plain[source]) for source in own]
                cells.append(_mean_text(changes) if changes else "")
            rows.append(cells)
    return table(["figure", "sources", "no trees", *list(FAMILIES)[1:]], rows)


def _mean_text(values: list[float]) -> str:
    standard_error = statistics.stdev(values) / math.sqrt(len(values))
    return f"{statistics.fmean(values):+.1f} ± {standard_error:.1f}"


def table_falls(trees: str) -> str:
    """Says how far a step's GEMMs get quicker with more tokens, and what their tables cost."""
    calibration = replace(load_calibration(), corrections=_start(trees).corrections)
    falls, start_s = [], time.process_time()
    for model, gpu in product(("llama-3.1-8b", "qwen3-30b-a3b"), ("a100", "h100", "b200")):
        config = resolve(load_model(model), Deployment(gpu=gpu))
        with patch("roofcast.estimators.serving.pricing.Pricer", CorrectedPricer):
            tables = StepTables(config, calibration)
        times_s = (tables.by_tokens + tables.by_all_tokens)[:, TIMES].sum(axis=1)
        falls.append(np.max(1 - times_s / np.maximum.accumulate(times_s)))
    spent_s = time.process_time() - start_s
    return f"Trees for {trees}: times fall by up to {max(falls):.1%}; tables take {spent_s:.2f} s."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path)
    parser.add_argument("runs", nargs="*", help=", ".join(RUNS))
    arguments = parser.parse_args()
    if unknown := set(arguments.runs) - set(RUNS):
        parser.error(f"no run is named {min(unknown)}")
    shared = arguments.shared.resolve()
    STORE.mkdir(parents=True, exist_ok=True)
    tables = read_folder(shared / "measured")
    kind_of = cache(lambda gpu: microarchitecture(load_device(gpu)))
    _versions.update(
        (kind_of(row.text("gpu")), row.text("library"), row.text("library_version") or "")
        for row in tables["kernels"]
    )
    for name in arguments.runs or RUNS:
        if not (path := STORE / f"{name}.json").exists():
            path.write_text(json.dumps(run(shared, tables, name)))
    stored = [name for name in RUNS if (STORE / f"{name}.json").exists()]
    print(text := comparison(shared, stored))
    table_falls("all")  # It loads what the next calls should not be timed for.
    print(*map(table_falls, FAMILIES), sep="\n")
    if stored == RUNS:
        fill_page(ROOT / "docs" / "accuracy.md", {"trees in steps": lambda: text})


if __name__ == "__main__":
    main()
