"""Conditions a calibration on a user's serving runs, and says what that gained.

A replay only counts a run's steps. Everything else prices those steps again, so a run is replayed
only a few times however many fits leave it out.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from ...estimators.serving.confidence import ServingConfidence
from ...estimators.serving.constants import (
    NAMES,
    figure_class,
    serving_groups,
    serving_posterior,
    serving_vector,
)
from ...estimators.serving.step_time import FrontEndWork, TimeBreakdown
from ...models.base.errors import InputError, error_context
from ...models.base.ops import Floats
from ...models.base.progress import Progress, with_progress
from ...models.checkpoints.catalogue import load_model
from ...models.files.csv_tables import Row
from ...models.records.calibration import Calibration
from ..fits.overheads import adjust_serving
from ..rows.observations import Observation, ObservationArrays, observations_in
from ..rows.replay import COLUMNS, Replay
from ..rows.serving import ServingCase, read_case
from ..rows.typed import positive_number
from ..solvers.folds import FOLDS

Ratios = dict[str, list[float]]  # by column, each estimate over its measurement

# A figure that is so many times off is in the wrong unit. A slow CPU can be tens of times off.
_WRONG_UNIT = 200
_NOTICEABLE_MOVE = 0.05  # an estimate that moves more may be made of other steps than were counted
_PACE_TOLERANCE = 0.01
_UNEXPLAINED = 2  # a figure that the fit leaves so many times off is at odds with the others
_COLUMN_OF = {figure: column for column, (figure, _) in COLUMNS.items()}
_PACE_FIGURES = ("tpot", "e2e", "throughput", "ttft")  # the first that was measured is reported
# The deployments that runs say something about, with the levels at which each differs from theirs.
_RELATIVES = {
    "this deployment": (),
    "another model on this GPU": ("model", "ported_model", "site"),
    "this model on another GPU": (
        *("port", "architecture", "device", "machine"),
        *("superseded_engine", "other_engine", "ported_model", "site"),
    ),
}


@dataclass(frozen=True)
class Narrowing:
    """What the runs of one deployment did to a figure's estimate and to its 90% interval."""

    deployment: str
    runs: int
    applies_to: str  # that deployment, or a relative of it
    figure: str
    factor: float  # the estimate after, over the estimate before
    interval_before: tuple[float, float]  # as factors on the estimate
    interval_after: tuple[float, float]


class Adjusted(NamedTuple):
    """A calibration that has seen the rows of one kind of table."""

    calibration: Calibration
    before: Ratios
    after: Ratios  # from fits that left each row out
    intervals: Sequence[Narrowing] = ()
    warnings: Sequence[str] = ()


def adjust_to_runs(
    start: Calibration, base: Calibration, rows: Sequence[Row], progress: Progress
) -> Adjusted:
    """Conditions `base` on these runs. The errors before are those of `start`, its origin."""
    cases, warnings = _read_cases(rows)

    def replayed(calibration: Calibration, as_measured: bool = False) -> list[Observation]:
        observations = []
        for row, case in with_progress(cases, "Replaying the runs", progress):
            with error_context(row.location):
                is_paced = as_measured and case.load == "rate"
                replay = (
                    _at_measured_pace(row, case, calibration)
                    if is_paced
                    else Replay(case, calibration)
                )
                own = [*observations_in(row, replay), *_of_prefill_pool(row, replay)]
                observations += _as_timed(row, replay, [*own, *_of_whole_request(row, replay)])
        return observations

    first = replayed(start)
    informative = {each.location for each in first}
    warnings += [
        f"{row.location}: has no figure that tells how long steps take, so it is left out."
        for row in rows
        if row.location not in informative
    ]
    if not first:
        return Adjusted(base, {}, {}, warnings=warnings)
    before = dict(zip(map(_key, first), _errors(first, start), strict=True))
    left_out = _in_wrong_units(first, before)
    usable = before.keys() - left_out
    observed = [each for each in first if _key(each) in usable]
    adjusted, broken = adjust_serving(base, observed)
    moved = np.abs(_errors(observed, adjusted) - _errors(observed, start)).max()
    if moved > _NOTICEABLE_MOVE or base is not start:
        observed = [each for each in replayed(adjusted, as_measured=True) if _key(each) in usable]
        adjusted, broken = adjust_serving(base, observed)
    for each, ratio in sorted(broken, key=lambda pair: -abs(math.log(pair[1]))):
        left_out[_key(each)] = f"{_times(each, ratio)} what the other runs imply"
    kept = [each for each in observed if _key(each) not in left_out]
    warnings += _left_out_warnings(left_out, kept) + _unexplained_warnings(kept, adjusted)
    return Adjusted(
        adjusted,
        _ratios(kept, np.array([before[_key(each)] for each in kept])),
        _held_out_ratios(kept, base, progress),
        list(narrowings(kept, start, adjusted)),
        warnings,
    )


def check_unit(where: object, column: str, ratios: Sequence[float]) -> None:
    """Refuses a column in which most figures are too far from their estimates to be true."""
    wrong = sorted(filter(_is_wrong_unit, ratios))
    if len(wrong) > len(ratios) / 2:
        raise InputError(
            f"{where}: measured_{column} is about {1 / wrong[len(wrong) // 2]:.2g} times the "
            "estimate. Check that it is in the unit that its name says."
        )


def _is_wrong_unit(ratio: float) -> bool:
    return not 1 / _WRONG_UNIT < ratio < _WRONG_UNIT


def _read_cases(rows: Sequence[Row]) -> tuple[list[tuple[Row, ServingCase]], list[str]]:
    """Takes a run of no stated version to be of the newest, which is the one that plans assume."""
    models = cache(load_model)
    cases = []
    notes = {}
    for row in rows:
        with error_context(row.location):
            stated = read_case(row, models)
        cases.append((row, case := stated.at_newest_version()))
        if case is not stated:
            engine = case.config.engine
            notes[engine.name] = (
                f"Runs of {engine.name} that state no engine_version are taken to be of "
                f"{engine.version}, as every command takes it without --engine-version."
            )
    return cases, list(notes.values())


def _at_measured_pace(row: Row, case: ServingCase, calibration: Calibration) -> Replay:
    """Replays arrivals on an engine that is sped up or slowed until its tokens come as measured.

    At a rate, slower steps make larger batches, which are slower still. The steps of an engine of
    another speed are thus not the run's, and a fit to them can run away.
    """

    @cache
    def replay_at(log_factor: float) -> Replay:
        return Replay(case, calibration, log_factor * (np.array(NAMES) == "overall"))

    def measured_s(figure: str) -> float:
        column = _COLUMN_OF[figure]
        return (positive_number(row, f"measured_{column}") or 0) * COLUMNS[column][1]

    if not (figure := next(filter(measured_s, ("tpot", "e2e")), None)):
        return replay_at(0)

    def miss(log_factor: float) -> float:
        return math.log(replay_at(log_factor).figures()[figure] / measured_s(figure))

    if not _PACE_TOLERANCE < abs(first := miss(0)) < math.log(_WRONG_UNIT):
        return replay_at(0)
    # A latency grows at least as fast as its steps, so the answer lies within the miss.
    if miss(-first) * first > 0:
        return replay_at(-first)
    return replay_at(brentq(miss, 0, -first, xtol=_PACE_TOLERANCE))


def _of_prefill_pool(row: Row, replay: Replay) -> Iterator[Observation]:
    """Yields what a run with separate pools says about the one that prefills."""
    pool = replay.run.design.prefill
    if pool and (found := replay.prefill_breakdown()):
        figure, breakdown = found
        column = _COLUMN_OF[figure]
        if value := positive_number(row, f"measured_{column}"):
            value *= COLUMNS[column][1]
            time_s = 1 / value if figure == "throughput" else value
            yield Observation("", row.location, pool.config, figure, time_s, breakdown)


def _of_whole_request(row: Row, replay: Replay) -> Iterator[Observation]:
    """Yields the whole request's time of a closed loop that gives only its two parts."""
    ttft_ms, tpot_ms, e2e_s, throughput = (
        positive_number(row, f"measured_{_COLUMN_OF[figure]}")
        for figure in ("ttft", "tpot", "e2e", "throughput")
    )
    case = replay.case
    is_wanted = case.load == "concurrency" and not (e2e_s or throughput)
    if is_wanted and ttft_ms and tpot_ms and (breakdown := replay.breakdown("e2e")):
        gaps = case.workload.output_tokens[case.workload.measured].mean() - 1
        time_s = float(ttft_ms + gaps * tpot_ms) / 1e3
        yield Observation("", row.location, case.config, "e2e", time_s, breakdown)


def _as_timed(row: Row, replay: Replay, own: list[Observation]) -> list[Observation]:
    """Allows for what a server that times its own requests cannot see.

    Of the front end, it sees only the work on the prompt. Nor does it see its clients. The
    replay's send again at once, while real ones pause and so fall into waves, which move time from
    after the first token to before it. So the figures are in doubt by the share of a request that
    seems to have moved so. If that is noticeable, only the whole request counts.
    """
    if row.text("timed_by") != "server":
        return own
    doubt = row.number("load_doubt") or 0
    measured = {each.figure: each.measured for each in own}
    if (replay.case.workload.concurrency or 0) > 1 and {"ttft", "e2e"} <= measured.keys():
        replayed = replay.figures()
        moved = measured["ttft"] / measured["e2e"] - replayed["ttft"] / replayed["e2e"]
        queued = row.number("queue_share")  # A wave waits in the queue; any more is slow prefill.
        moved = min(max(moved, 0), 1 if queued is None else queued)
        doubt = math.hypot(doubt, moved)
        if moved > _NOTICEABLE_MOVE:
            own = [each for each in own if each.figure not in ("ttft", "tpot")]

    def seen(whole: TimeBreakdown) -> TimeBreakdown:
        return whole._replace(front_end=FrontEndWork(prompt_tokens=whole.front_end.prompt_tokens))

    return [each._replace(breakdown=seen(each.breakdown), doubt=doubt) for each in own]


def _key(observation: Observation) -> tuple[str, str]:
    return observation.location, observation.figure


def _errors(observations: Sequence[Observation], calibration: Calibration) -> Floats:
    """Returns the log of each estimate over its measurement. A throughput counts as a time."""
    vectors = np.array([serving_vector(calibration, each.config) for each in observations])
    return ObservationArrays(observations).errors(vectors)


def _as_column(observation: Observation, ratio: float) -> float:
    """Turns a ratio of times into one of the figure as its column has it."""
    return 1 / ratio if observation.figure == "throughput" else ratio


def _ratios(observations: Sequence[Observation], errors: Floats) -> Ratios:
    ratios = defaultdict(list)
    for each, error in zip(observations, errors.tolist(), strict=True):
        ratios[_COLUMN_OF[each.figure]].append(_as_column(each, math.exp(error)))
    return ratios


def _times(observation: Observation, ratio: float) -> str:
    column = _COLUMN_OF[observation.figure]
    return f"its {column} is {float(f'{_as_column(observation, ratio):.2g}'):,g} times"


def _in_wrong_units(
    observations: Sequence[Observation], errors: dict[tuple[str, str], float]
) -> dict[tuple[str, str], str]:
    """Returns the few figures that cannot be true, with the reason. Many such are refused."""
    wrong = [each for each in observations if _is_wrong_unit(math.exp(errors[_key(each)]))]
    ratios = _ratios(observations, np.array([errors[_key(each)] for each in observations]))
    for each in wrong:
        check_unit(each.location, _COLUMN_OF[each.figure], ratios[_COLUMN_OF[each.figure]])
    return {
        _key(each): f"{_times(each, math.exp(-errors[_key(each)]))} the estimate" for each in wrong
    }


def _left_out_warnings(
    reasons: dict[tuple[str, str], str], kept: Sequence[Observation]
) -> list[str]:
    """Names each run of which anything was left out, with the first reason for it."""
    by_run = defaultdict(list)
    for (location, _), reason in reasons.items():
        by_run[location].append(reason)
    partly_kept = {each.location for each in kept}
    return [
        f"{location}: {own[0]}, so {'that figure' if location in partly_kept else 'this run'} is "
        "left out. Look for a cold start, a busy machine, cached prompts or a wrong unit."
        for location, own in by_run.items()
    ]


def _unexplained_warnings(kept: Sequence[Observation], adjusted: Calibration) -> list[str]:
    """Names the runs that the fit kept and still misses by far, as where only two disagree."""
    errors = _errors(kept, adjusted).tolist()
    worst = {
        each.location: f"{each.location}: {_times(each, math.exp(-error))} the calibrated "
        "estimate, so it counts for little. Check that run, or add another."
        for each, error in sorted(zip(kept, errors, strict=True), key=lambda pair: abs(pair[1]))
        if abs(error) > math.log(_UNEXPLAINED)
    }
    return list(worst.values())


def _held_out_ratios(kept: Sequence[Observation], base: Calibration, progress: Progress) -> Ratios:
    """Prices each run with a calibration that has seen only the other folds of the runs."""
    runs = list(dict.fromkeys(each.location for each in kept))
    if len(runs) < 2:
        return {}
    folds = [set(runs[start::FOLDS]) for start in range(min(FOLDS, len(runs)))]
    unseen = []
    errors = []
    for fold in with_progress(folds, "Leaving serving rows out", progress):
        calibration, _ = adjust_serving(base, [each for each in kept if each.location not in fold])
        unseen += (own := [each for each in kept if each.location in fold])
        errors.append(_errors(own, calibration))
    return _ratios(unseen, np.concatenate(errors))


def narrowings(
    kept: Sequence[Observation], start: Calibration, adjusted: Calibration
) -> Iterator[Narrowing]:
    """Yields each deployment's pace and TTFT at its middle run, and its relatives' pace."""
    sites = defaultdict(list)
    for each in kept:
        sites[serving_groups(each.config)["site"]].append(each)
    for own in sites.values():
        runs = len({each.location for each in own})
        middle = {
            figure: sorted(alike, key=lambda each: each.measured)[len(alike) // 2]
            for figure in _PACE_FIGURES
            if (alike := [each for each in own if each.figure == figure])
        }
        for applies_to, strange_levels in _RELATIVES.items():
            for rank, each in enumerate(middle.values()):
                if not rank or (each.figure == "ttft" and not strange_levels):
                    (shift_before, before), (shift, after) = (
                        _belief(each, calibration, strange_levels)
                        for calibration in (start, adjusted)
                    )
                    engine = each.config.engine
                    yield Narrowing(
                        f"{each.config}, {engine.name} {engine.version}",
                        runs,
                        applies_to,
                        _COLUMN_OF[each.figure],
                        _as_column(each, math.exp(shift - shift_before)),
                        before,
                        after,
                    )


def _belief(
    like: Observation, calibration: Calibration, strange_levels: Sequence[str]
) -> tuple[float, tuple[float, float]]:
    """Returns the log of a figure's estimate, less a constant, and the factors of its interval.

    The figure is made of the steps of `like`, but belongs to other groups at `strange_levels`.
    """
    config = like.config
    own_groups = serving_groups(config)
    groups = {**own_groups, **{level: "another" for level in strange_levels if own_groups[level]}}
    posterior = serving_posterior(calibration)
    deviation = posterior.shift(groups) - posterior.shift(own_groups)
    vector = serving_vector(calibration, config, deviation)
    of = ServingConfidence(config, calibration).sensitivity(like.figure, like.breakdown, deviation)
    ends = posterior.spread(figure_class(config, like.figure), groups, of.slopes)
    low, high = sorted(_as_column(like, end) for end in ends)
    return float(ObservationArrays([like]).errors(vector[None])[0]), (low, high)
