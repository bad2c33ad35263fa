"""A queue of single-GPU training jobs for a few GPUs, as a TOML file of [[jobs]]."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..base import units
from ..base.errors import InputError, check_range, error_context
from ..base.settings import OptionGroup, build, declared_options, parse, ranged
from ..base.validation import check_keys
from ..files import StrPath
from .documents import Document, flatten, open_scenario, pop_tables, require_units
from .fleet_options import AdmissionConfig
from .training import TRAINING_OPTIONS, parse_training_options

# The keys at the top of the file, which hold for every job.
QUEUE_OPTIONS = {
    **{key: TRAINING_OPTIONS[key] for key in ("gpu", "gpus", "calibration")},
    **declared_options(AdmissionConfig),
}
_MAX_JOBS = 10_000


class Job(OptionGroup):
    """One of the [[jobs]], of which there may be identical copies. Times are in seconds."""

    name: str
    values: dict[str, Any]  # the parsed options of `train`
    steps: int = ranged(1, units.count, "N", 1, 10**9, "The training steps of each copy.")
    count: int = ranged(1, units.count, "N", 1, _MAX_JOBS, "How many copies there are.")
    at: float = ranged(0.0, units.seconds, "TIME", 0, 10**9, "When the first is submitted.")
    every: float = ranged(0.0, units.seconds, "TIME", 0, 10**9, "The time between submissions.")


@dataclass(frozen=True)
class JobQueue:
    """The jobs, the number of GPUs that they compete for, and when two may share one."""

    gpus: int
    admission: AdmissionConfig
    jobs: tuple[Job, ...]


def read_queue(path: StrPath, overrides: Mapping[str, object]) -> JobQueue:
    """Read a scenario of [[jobs]], and apply the options that override its top."""
    with open_scenario(path) as document:
        tables = pop_tables(document, "jobs")
        given = parse(overrides, QUEUE_OPTIONS)
        check_keys(given, QUEUE_OPTIONS)
        values = parse(flatten(document, QUEUE_OPTIONS), QUEUE_OPTIONS) | given
        gpus = values.get("gpus", 1)
        check_range("gpus", gpus, 1, _MAX_JOBS)
        common = {key: value for key, value in values.items() if key in ("gpu", "calibration")}
        jobs = []
        for number, table in enumerate(tables, 1):
            name = str(table.pop("name", f"job {number}"))
            with error_context(name):
                jobs.append(_read_job(name, table, common))
        if sum(job.count for job in jobs) > _MAX_JOBS:
            raise InputError(f"has over {_MAX_JOBS:,} jobs. Lower their counts.")
        return JobQueue(gpus, build(AdmissionConfig, values), tuple(jobs))


def _read_job(name: str, table: Document, common: dict[str, Any]) -> Job:
    own = declared_options(Job)
    check_keys(table, ["name", *own, *(TRAINING_OPTIONS.keys() - QUEUE_OPTIONS.keys())])
    require_units(table, TRAINING_OPTIONS)
    if missing := [key for key in ("model", "steps") if key not in table]:
        raise InputError(f"{missing[0]} is missing. Add it.")
    submission = parse({key: table.pop(key, None) for key in own}, own)
    return Job(name, parse_training_options(table) | common | {"gpus": 1}, **submission)
