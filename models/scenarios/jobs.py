"""A queue of training jobs for a few GPUs, as a TOML file."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..base import units
from ..base.errors import InputError, blame, check_range
from ..base.files import StrPath, check_format, read_toml
from ..base.settings import build, settings
from ..base.validation import check_keys
from .control import Admission
from .fleet import read_tables
from .options import parse_options, require_units
from .paths import anchored, folder_of
from .serving import FORMAT, flattened
from .training import KEYS, parse_question

QUEUE_KEYS = ("gpu", "gpus", "calibration", *settings(Admission))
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
class Queue:
    gpus: int
    admission: Admission
    jobs: tuple[Job, ...]


def read_queue(path: StrPath, overrides: Mapping[str, Any]) -> Queue:
    document, folder = read_toml(path), folder_of(path)
    with blame(path):
        check_format(document, FORMAT)
        tables = read_tables(document, "jobs")
        given = {key: value for key, value in overrides.items() if value is not None}
        check_keys(given, QUEUE_KEYS)
        values = parse_options({**anchored(flattened(document, QUEUE_KEYS, ()), folder), **given})
        check_range("gpus", gpus := values.get("gpus", 1), 1, _MOST_JOBS)
        common = {key: value for key, value in values.items() if key in ("gpu", "calibration")}
        jobs = []
        for number, table in enumerate(tables, 1):
            with blame(name := str(table.get("name", f"job {number}"))):
                jobs.append(_job(name, anchored(table, folder), common))
        if sum(job.count for job in jobs) > _MOST_JOBS:
            raise InputError(f"has over {_MOST_JOBS:,} jobs. Lower their counts.")
        return Queue(gpus, build(Admission, values), tuple(jobs))


def _job(name: str, table: dict[str, Any], common: dict[str, Any]) -> Job:
    check_keys(table, [*_OWN, *(key for key in KEYS if key not in QUEUE_KEYS)])
    require_units(table)
    if missing := [key for key in ("model", "steps") if key not in table]:
        raise InputError(f"{missing[0]} is missing. Add it.")
    steps, count = (units.count(key, table.get(key, 1)) for key in ("steps", "count"))
    at_s, every_s = (units.seconds(key, table.get(key, 0)) for key in ("at", "every"))
    check_range("steps", steps, 1, 10**9)
    check_range("count", count, 1, _MOST_JOBS)
    check_range("at", at_s, 0, 10**9)
    check_range("every", every_s, 0, 10**9)
    values = parse_question({key: value for key, value in table.items() if key not in _OWN})
    return Job(name, values | common | {"gpus": 1}, steps, count, at_s, every_s)
