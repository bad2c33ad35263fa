"""The trees that polish each family of kernels, and the intervals around them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...estimators.kernel import constants
from ...estimators.kernel.forest import LEAVES, Forest, Trees
from ...estimators.kernel.timer import (
    TREE_FEATURES,
    KernelTimer,
    kernel_family,
    roofline_s,
    tree_features,
)
from ...estimators.kernel.work import operator_work
from ...models.base.ops import Floats
from ...models.base.progress import Progress, no_progress, with_progress
from ...models.records.calibration import Calibration
from ..solvers.folds import conformal_interval
from .kernels import Timed

_FEWEST_ROWS = 300
_FEW_ROWS = 5000  # a family with fewer misses the rows kept back, and is fitted again with them
_FEWEST_TREES, _MOST_TREES = 200, 500
_KEPT_BACK = 25  # one row in so many is not shown to the trees, and measures their errors
_OUTLIER_ERROR = 0.3


def fit_corrections(
    calibration: Calibration, timed: Sequence[Timed], progress: Progress = no_progress
) -> Calibration:
    families: dict[str, list[Timed]] = defaultdict(list)
    for each in timed:
        families[kernel_family(each.benchmark.op)].append(each)
    corrections, spreads = {}, dict(calibration.spreads)
    for name in with_progress(list(families), "Fitting corrections", progress):
        examples = [_examples(calibration, each) for each in families[name]]
        rows, targets = map(np.concatenate, zip(*examples, strict=True))
        if len(rows) < _FEWEST_ROWS:
            continue
        kept_back = np.random.default_rng(0).permutation(len(rows)) < max(
            len(rows) // _KEPT_BACK, 100
        )
        corrections[name] = _fit(rows[~kept_back], targets[~kept_back])
        missed = targets[kept_back] - Forest(corrections[name], TREE_FEATURES)(rows[kept_back])
        if len(rows) < _FEW_ROWS:
            corrections[name] = _fit(rows, targets)
        spreads[f"kernel/{name}"] = {
            "shape": _ends(np.exp(missed)),
            "device": _ends(_ratios_on_new_devices(calibration, families[name])),
        }
    return replace(calibration, corrections=corrections, spreads=spreads)


def with_power_spread(calibration: Calibration, timed: Sequence[Timed]) -> Calibration:
    """Power constants come from serving runs alone, so every kernel's power is new to them."""
    timer, ratios = KernelTimer(calibration), []
    for (rows, device, _, op, _), measured_s in timed:
        measured_w = np.array([row.number("measured_power_w") or 0.0 for row in rows])
        ratios += (measured_w / timer.power_w(op, device, measured_s))[measured_w > 0].tolist()
    if len(ratios) < _FEWEST_ROWS:
        return calibration
    spread = {"kernel/power": {"shape": _ends(np.array(ratios))}}
    return replace(calibration, spreads=calibration.spreads | spread)


def _examples(calibration: Calibration, timed: Timed) -> tuple[Floats, Floats]:
    """Features, and the log of the correction that each row needs."""
    _, device, library, op, warm = timed.benchmark
    demand = operator_work(op, device)
    times_s = roofline_s(calibration, op, demand, device, library, warm)
    return tree_features(calibration, op, device, library, warm), np.log(timed.measured_s / times_s)


def _ratios_on_new_devices(calibration: Calibration, timed: Sequence[Timed]) -> Floats:
    """With each device's constants left out, and no trees, since those have seen it."""
    ratios = []
    for (_, device, library, op, warm), measured_s in timed:
        own = constants.device_key(device)
        others = {
            key: {name: each for name, each in by_device.items() if name != own}
            for key, by_device in calibration.kernels.items()
        }
        borrowed = Calibration(kernels={key: found for key, found in others.items() if found})
        ratios.append(
            measured_s / roofline_s(borrowed, op, operator_work(op, device), device, library, warm)
        )
    return np.concatenate(ratios)


def _ends(ratios: Floats) -> tuple[float, float]:
    low, high = conformal_interval([("", ratio) for ratio in ratios.tolist()])
    return float(low), float(high)


def _fit(rows: Floats, targets: Floats) -> str:
    """A short first fit finds the rows to weigh down."""
    from sklearn.ensemble import HistGradientBoostingRegressor

    weights, most = np.ones(len(rows)), min(_MOST_TREES, _FEWEST_TREES + len(rows) // 30)
    for trees in (most // 5, most):
        model = HistGradientBoostingRegressor(
            max_iter=trees,
            learning_rate=0.12,
            max_leaf_nodes=LEAVES,
            min_samples_leaf=5,
            max_features=0.5,
            early_stopping=False,
            random_state=0,
        ).fit(rows, targets, sample_weight=weights)
        weights = 1 / (1 + ((model.predict(rows) - targets) / _OUTLIER_ERROR) ** 2)
    return export_trees(model).packed()


def export_trees(model: Any) -> Trees:
    """scikit-learn has no public view of these trees; a test checks this one against `predict`."""
    shape = (len(model._predictors), LEAVES)
    trees = Trees(*(np.zeros(shape, kind) for kind in ("u1", "f4", "u1", "u1", "f4")))
    for tree, (predictor,) in enumerate(model._predictors):
        _walk(predictor.nodes.tolist(), predictor.nodes.dtype.names, 0, 0, tree, trees)
    trees.values[0] += model._baseline_prediction.item()
    return trees


def _walk(
    nodes: list[Any], names: Sequence[str], index: int, first: int, tree: int, trees: Trees
) -> int:
    """Returns the number of leaves under this node, whose leftmost is `first`."""
    node = dict(zip(names, nodes[index], strict=True))
    if node["is_leaf"]:
        trees.values[tree, first] = node["value"]
        return 1
    left = _walk(nodes, names, node["left"], first, tree, trees)
    test = (tree, first + left - 1)  # each test lies between two neighbouring leaves
    threshold = np.float32(node["num_threshold"])
    if threshold > np.float64(node["num_threshold"]):
        threshold = np.nextafter(threshold, np.float32(-np.inf))
    trees.features[test], trees.thresholds[test] = node["feature_idx"], threshold
    trees.firsts[test], trees.counts[test] = first, left
    return left + _walk(nodes, names, node["right"], first + left, tree, trees)
