"""A queue of single-GPU training jobs for a few GPUs, as a TOML file of [[jobs]]."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..base import units
from ..base.errors import InputError, check_range, error_context
from ..base.settings import build, declared_options, parse
from ..base.validation import check_keys
from ..files import StrPath
from .documents import Document, flatten, open_scenario, pop_tables, require_units
from .fleet_options import AdmissionConfig
from .paths import folder_of, rebase_paths
from .training import TRAINING_OPTIONS, parse_training_options

# The keys at the top of the file, which hold for every job.
QUEUE_OPTIONS = {
    **{key: TRAINING_OPTIONS[key] for key in ("gpu", "gpus", "calibration")},
    **declared_options(AdmissionConfig),
}
_JOB_KEYS = ("name", "steps", "count", "at", "every")  # beside the options of `train`
_MAX_JOBS = 10_000


@dataclass(frozen=True)
class Job:
    """`count` identical jobs. The first is submitted `at_s`, and the others `every_s` apart."""

    name: str
    values: dict[str, Any]  # the parsed options of `train`
    steps: int
    count: int
    at_s: float
    every_s: float


@dataclass(frozen=True)
class JobQueue:
    """The jobs, the number of GPUs that they compete for, and when two may share one."""

    gpus: int
    admission: AdmissionConfig
    jobs: tuple[Job, ...]


def read_queue(path: StrPath, overrides: Mapping[str, object]) -> JobQueue:
    """Read a scenario of [[jobs]], and apply the options that override its top."""
    folder = folder_of(path)
    with open_scenario(path) as document:
        tables = pop_tables(document, "jobs")
        given = parse(overrides, QUEUE_OPTIONS)
        check_keys(given, QUEUE_OPTIONS)
        written = rebase_paths(flatten(document, QUEUE_OPTIONS), folder)
        values = parse(written, QUEUE_OPTIONS) | given
        gpus = values.get("gpus", 1)
        check_range("gpus", gpus, 1, _MAX_JOBS)
        common = {key: value for key, value in values.items() if key in ("gpu", "calibration")}
        jobs = []
        for number, table in enumerate(tables, 1):
            name = str(table.get("name", f"job {number}"))
            with error_context(name):
                jobs.append(_read_job(name, rebase_paths(table, folder), common))
        if sum(job.count for job in jobs) > _MAX_JOBS:
            raise InputError(f"has over {_MAX_JOBS:,} jobs. Lower their counts.")
        return JobQueue(gpus, build(AdmissionConfig, values), tuple(jobs))


def _read_job(name: str, table: Document, common: dict[str, Any]) -> Job:
    check_keys(table, [*_JOB_KEYS, *(key for key in TRAINING_OPTIONS if key not in QUEUE_OPTIONS)])
    require_units(table, TRAINING_OPTIONS)
    if missing := [key for key in ("model", "steps") if key not in table]:
        raise InputError(f"{missing[0]} is missing. Add it.")
    steps = units.count("steps", table["steps"])
    count = units.count("count", table.get("count", 1))
    at_s = units.seconds("at", table.get("at", 0))
    every_s = units.seconds("every", table.get("every", 0))
    check_range("steps", steps, 1, 10**9)
    check_range("count", count, 1, _MAX_JOBS)
    check_range("at", at_s, 0, 10**9)
    check_range("every", every_s, 0, 10**9)
    options = {key: value for key, value in table.items() if key not in _JOB_KEYS}
    values = parse_training_options(options) | common | {"gpus": 1}
    return Job(name, values, steps, count, at_s, every_s)
