"""A queue of training jobs for a few GPUs, as a TOML file."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..base import units
from ..base.errors import InputError, check_range, error_context
from ..base.settings import build, declared_options
from ..base.validation import check_keys
from ..files import StrPath, check_format, read_toml
from .fleet import read_tables
from .fleet_options import AdmissionConfig
from .options import parse_options, require_units
from .paths import folder_of, rebase_paths
from .serving import SCENARIO_FORMAT, flattened
from .training import TRAINING_OPTIONS, parse_training_options

QUEUE_OPTIONS = ("gpu", "gpus", "calibration", *declared_options(AdmissionConfig))
_OWN = ("name", "steps", "count", "at", "every")
_MOST_JOBS = 10_000


@dataclass(frozen=True)
class Job:
    """`count` alike, on one GPU each. `values` are parsed options of `train`."""

    name: str
    values: dict[str, Any]
    steps: int
    count: int
    at_s: float
    every_s: float


@dataclass(frozen=True)
class JobQueue:
    gpus: int
    admission: AdmissionConfig
    jobs: tuple[Job, ...]


def read_queue(path: StrPath, overrides: Mapping[str, Any]) -> JobQueue:
    document, folder = read_toml(path), folder_of(path)
    with error_context(path):
        check_format(document, SCENARIO_FORMAT)
        tables = read_tables(document, "jobs")
        given = {key: value for key, value in overrides.items() if value is not None}
        check_keys(given, QUEUE_OPTIONS)
        values = parse_options(
            {**rebase_paths(flattened(document, QUEUE_OPTIONS, ()), folder), **given}
        )
        check_range("gpus", gpus := values.get("gpus", 1), 1, _MOST_JOBS)
        common = {key: value for key, value in values.items() if key in ("gpu", "calibration")}
        jobs = []
        for number, table in enumerate(tables, 1):
            with error_context(name := str(table.get("name", f"job {number}"))):
                jobs.append(_job(name, rebase_paths(table, folder), common))
        if sum(job.count for job in jobs) > _MOST_JOBS:
            raise InputError(f"has over {_MOST_JOBS:,} jobs. Lower their counts.")
        return JobQueue(gpus, build(AdmissionConfig, values), tuple(jobs))


def _job(name: str, table: dict[str, Any], common: dict[str, Any]) -> Job:
    check_keys(table, [*_OWN, *(key for key in TRAINING_OPTIONS if key not in QUEUE_OPTIONS)])
    require_units(table)
    if missing := [key for key in ("model", "steps") if key not in table]:
        raise InputError(f"{missing[0]} is missing. Add it.")
    steps, count = (units.count(key, table.get(key, 1)) for key in ("steps", "count"))
    at_s, every_s = (units.seconds(key, table.get(key, 0)) for key in ("at", "every"))
    check_range("steps", steps, 1, 10**9)
    check_range("count", count, 1, _MOST_JOBS)
    check_range("at", at_s, 0, 10**9)
    check_range("every", every_s, 0, 10**9)
    values = parse_training_options({key: value for key, value in table.items() if key not in _OWN})
    return Job(name, values | common | {"gpus": 1}, steps, count, at_s, every_s)
