"""Applies the tools' tables to a job's settings. `data/tools/transformers.toml` lists the facts."""

import re
from collections.abc import Sequence
from itertools import chain

from .....models.base.errors import InputError
from .....models.serving.engines import version_key
from ....engines.table import load_table
from ..files import BESIDE, TrainerFile
from ..results import JobRead, is_harmless
from .sources import Sources

_Sections = Sequence[tuple[str, str]]  # each a file of data/tools/ and its section
_ARGUMENTS = (("transformers", "settings"), ("liger", "settings"), ("transformers", "reading"))
_LAUNCHER = (("accelerate", "reading"), ("accelerate", "fsdp"))
_ENGINE = (("deepspeed", "settings"), ("deepspeed", "reading"))
_SIZES = ("micro_batch", "micro_batches", "global_batch")
_PARTS_OF_A_STEP = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
_LIMITS = ("max_length", "max_prompt_length")  # With no value, nothing is cut short.
_LEFT_TO_THE_TOOL = (False, -1, "auto", "no")  # A setting that has no row does nothing at these.


def read_facts(sources: Sources) -> JobRead:
    """Return the facts of a job: the tool's defaults, and over them what its files say."""
    job = JobRead(sources.tool, notes=list(sources.notes))
    own = () if sources.tool in BESIDE else ("transformers", sources.tool)
    release = _release(job, sources)
    for tool in dict.fromkeys(own):
        for row in load_table(tool).rows("absent", release):
            job.options |= row.implies
    for file in sources.launchers:
        _take(job, file, _LAUNCHER)
    engine = JobRead("deepspeed")
    for file in sources.engines:
        _take(engine, file, _ENGINE)
        engine.options = {"zero": 0, **engine.options, "sharder": "deepspeed"}
    # The trainer's batch fills in DeepSpeed's, and must agree with it. Its optimizer gives way.
    if engine.options.keys() >= set(_SIZES):  # The three together tell the ranks.
        batch, steps, total = (engine.options[key] for key in _SIZES)
        if total % (batch * steps) == 0:
            job.options.setdefault("gpus", total // (batch * steps))
    job.options |= {key: engine.options.pop(key) for key in _SIZES if key in engine.options}
    if "global_batch" in job.options and "micro_batches" not in engine.origins:
        job.options.pop("micro_batches", None)
        parts = [
            key for file in sources.engines for key in _PARTS_OF_A_STEP if key in file.settings
        ]
        if not (parts or sources.trainers):  # DeepSpeed then takes the batch in one pass.
            job.options["micro_batches"] = 1
    front_end = [(tool, "reading") for tool in own if tool != "transformers"]
    for file in sources.trainers:
        _take(job, file, [*_ARGUMENTS, ("accelerate", "fsdp"), *front_end])
    if "optimizer" in engine.options:
        engine.options["fused_optimizer"] = True
        job.options.pop("optimizer_name", None)
    job.options |= engine.options
    job.origins = engine.origins | job.origins
    job.leave(*engine.unmodelled)
    return job


def _release(job: JobRead, sources: Sources) -> str:
    """Return the last release that takes all of the job's keys, since its defaults then hold."""
    facts = load_table(sources.tool).facts
    last = facts.get("last_release", {})
    dated = [key for file in sources.trainers for key in file.settings if key in last]
    if not dated:
        if last:
            job.notes.append(facts["newest_note"])
        return ""
    key = min(dated, key=lambda each: version_key(last[each]))
    job.notes.append(
        f"{key} is a key of older releases, so the defaults are those of {facts['title']} "
        f"{last[key]}."
    )
    return str(last[key])


def _take(job: JobRead, file: TrainerFile, sections: _Sections) -> None:
    """Apply the rows of these sections, and name the settings that none of them accepts."""
    tables = [load_table(tool) for tool, _ in sections]
    rows = [row for tool, section in sections for row in load_table(tool).rows(section)]
    accepted = job.apply(rows, file)
    numbers = (row for row in rows if row.option and row.type == "number")
    counted = set(chain.from_iterable((row.name, *row.aliases) for row in numbers))
    for key in _LIMITS:
        if key in file.settings and key not in file.stated():
            job.leave(key)
            job.notes.append(f"{key} sets no limit, so give the longest sequence as --seq-len.")
    for key, value in file.stated().items():
        if key in accepted or (value in _LEFT_TO_THE_TOOL and not _must_count(key, value, counted)):
            continue
        if key in counted and "$" in str(value):
            job.notes.append(f"Only running the script would tell {key}, so it has its default.")
        elif key in counted:
            raise InputError(f"{file.path}: {key} is not a positive number. Mend it.")
        if key in counted or not any(is_harmless(key, table) for table in tables):
            # A key that is no name may be a part of a value, and so a secret.
            job.leave(key if re.fullmatch(r"[\w.-]{1,80}", key) else "an unnamed argument")


def _must_count(key: str, value: object, counted: set[str]) -> bool:
    """A batch or a length cannot be turned off."""
    return key in counted and value != "auto" and bool(re.search("batch_size$|_len$|accum", key))
