"""Fits boosted trees to what the roofline misses of kernel times."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...estimators.kernel.learned.features import TREE_FEATURES, kernel_family
from ...estimators.kernel.learned.forest import LEAVES, Forest, Trees
from ...estimators.kernel.pricer import Pricer
from ...models.base.ops import Floats
from ...models.base.progress import Progress, no_progress, with_progress
from ...models.records.calibration import Calibration
from ..rows.kernels import Benchmark
from .kernels_error import deviation_of, kernel_error_model

_FEWEST_ROWS = 150
_FEW_ROWS = 5000  # a family with fewer needs its test rows too, and is fitted again with them
_FEWEST_TREES = 200
_MOST_TREES = 500
_ROWS_PER_TREE = 30  # between those two
_FEWEST_ROWS_PER_TREE = 8  # a small family has fewer trees still, as more only learn its noise
_ROWS_PER_TEST_ROW = 25  # test rows are hidden from the trees, and measure their errors
_FEWEST_TEST_ROWS = 100
_OUTLIER_ERROR = 0.3  # the log error at which a row's weight is halved


def fit_corrections(
    calibration: Calibration, timed: Sequence[Benchmark], progress: Progress = no_progress
) -> Calibration:
    """Adds trees for each family of kernels, and the error of the corrected times."""
    if not timed:
        return calibration
    families = defaultdict(list)
    for each in timed:
        families[kernel_family(each.op)].append(each)
    corrections = {}
    noise = {}
    for name, members in with_progress(list(families.items()), "Fitting corrections", progress):
        targets = np.log(np.concatenate([_over_roofline(calibration, each) for each in members]))
        if len(targets) < _FEWEST_ROWS:
            continue
        features = np.concatenate(
            [
                Pricer(device, calibration, library).tree_features(op, warm)
                for _, device, library, op, warm, _ in members
            ]
        )
        test_rows = max(len(targets) // _ROWS_PER_TEST_ROW, _FEWEST_TEST_ROWS)
        is_test = np.random.default_rng(0).permutation(len(targets)) < test_rows
        trees = _fit_trees(features[~is_test], targets[~is_test])
        missed = targets[is_test] - Forest(trees, TREE_FEATURES)(features[is_test])
        corrections[name] = _fit_trees(features, targets) if len(targets) < _FEW_ROWS else trees
        noise[name] = deviation_of(missed)
    errors = calibration.errors | {"kernels": kernel_error_model(calibration, timed, noise)}
    return replace(calibration, corrections=corrections, errors=errors)


def _over_roofline(calibration: Calibration, timed: Benchmark) -> Floats:
    """Returns each measured time over the roofline's, which is the correction that it needs."""
    _, device, library, op, warm, measured_s = timed
    return measured_s / Pricer(device, calibration, library).roofline_s(op, warm)


def _fit_trees(features: Floats, targets: Floats) -> str:
    """Returns packed trees. A short first fit finds the outliers, which then weigh less."""
    from sklearn.ensemble import HistGradientBoostingRegressor

    weights = np.ones(len(targets))
    most = min(_MOST_TREES, _FEWEST_TREES + len(targets) // _ROWS_PER_TREE)
    most = min(most, len(targets) // _FEWEST_ROWS_PER_TREE)
    for trees in (most // 5, most):
        model = HistGradientBoostingRegressor(
            max_iter=trees,
            learning_rate=0.12,
            max_leaf_nodes=LEAVES,
            min_samples_leaf=5,
            max_features=0.5,
            early_stopping=False,
            random_state=0,
        ).fit(features, targets, sample_weight=weights)
        weights = 1 / (1 + ((model.predict(features) - targets) / _OUTLIER_ERROR) ** 2)
    return export_trees(model).packed()


def export_trees(model: Any) -> Trees:
    """Converts a fitted `HistGradientBoostingRegressor` into plain arrays.

    scikit-learn has no public view of its trees, so a test checks the result against `predict`.
    """
    shape = (len(model._predictors), LEAVES)
    trees = Trees(*(np.zeros(shape, kind) for kind in ("u1", "f4", "u1", "u1", "f4")))
    for tree, (predictor,) in enumerate(model._predictors):
        nodes = predictor.nodes  # each comes before its left subtree, and that before its right
        is_leaf = nodes["is_leaf"] == 1
        trees.values[tree, : is_leaf.sum()] = nodes["value"][is_leaf]
        first_leaves = np.cumsum(is_leaf) - is_leaf
        splits = nodes[~is_leaf]
        left = first_leaves[~is_leaf]
        right = first_leaves[splits["right"]]
        tests = (tree, right - 1)  # each test lies between two neighbouring leaves
        trees.features[tests] = splits["feature_idx"]
        trees.firsts[tests] = left
        trees.counts[tests] = right - left
        # Thresholds are rounded down, so that no 32-bit feature changes its side.
        exact = splits["num_threshold"]
        rounded = exact.astype(np.float32)
        trees.thresholds[tests] = np.where(rounded > exact, np.nextafter(rounded, -np.inf), rounded)
    trees.values[0] += model._baseline_prediction.item()
    return trees
