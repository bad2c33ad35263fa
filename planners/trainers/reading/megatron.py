"""Reads a Megatron command line. The flags are in `data/tools/megatron.toml`."""

import shlex
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from ....models.base.errors import InputError
from ....models.checkpoints.catalogue import load_model
from ....models.training.defaults import model_ranks
from ...engines.reading.expansion import UNKNOWN
from ...engines.syntax import flag_words, read_flags
from ...engines.table import load_table
from ..launch import read_settings
from .commands import Launch
from .files import Files, TrainerFile, literal
from .layered import Settings, check_numbers, data_ranks
from .megatron_model import shaped_model
from .results import JobRead

_REPLICAS = "--num-distributed-optimizer-instances"
_DEGREES = {"tp": "--tensor-model", "pp": "--pipeline-model", "cp": "--context"}


def read(files: Files, launch: Launch | None, given: Settings) -> JobRead:
    """Return the job of a command, with the model that its flags describe."""
    if launch is None:
        raise InputError(
            "Megatron's settings are read from its command line. Give the script that starts "
            "pretrain_gpt.py."
        )
    table = load_table("megatron")
    words = _known_words(launch.words)
    flags = {name: literal(value) for name, value in read_flags(words).items() if name}
    check_numbers(table, flags, launch.path, given)

    # The flags that roofcast prints come first, and then the others that people write.
    printed = {name: value for name, value in flags.items() if name != _REPLICAS}
    degrees = {degree: flags.get(f"{name}-parallel-size") for degree, name in _DEGREES.items()}
    ranks = model_ranks({degree: own for degree, own in degrees.items() if type(own) is int})
    options, left = read_settings("megatron", ranks, shlex.join(flag_words(printed)))
    del options["dp"]
    options["offload"] = options["offload"].replace(":host", "")
    if "--global-batch-size" not in flags:
        options.pop("global_batch", None)
        options["micro_batches"] = 1
    job = JobRead("megatron", options | {"method": "full"})
    job.take(table, TrainerFile("megatron", launch.path, "", left), "written")
    if len(words) < len(launch.words):
        job.notes.append(
            "Only running the script would tell some of its flags, which are left out."
        )
    if launch.gpus:
        job.options["gpus"] = launch.gpus
    if "--num-layers" in flags and "model" not in given:
        job.options["model"] = shaped_model(flags, launch.path)
    if "model" in given:
        flags["--num-layers"] = load_model(given["model"]).layers
    _set_stages(job, flags)
    _set_recompute(job, flags)
    _set_state(job, flags, given)
    return job


def _known_words(words: Sequence[str]) -> list[str]:
    """Drop the variables that have no known value, and stand for flags and not for one's value."""
    table = load_table("megatron")
    rows = (*table.rows("settings"), *table.rows("written"))
    switches = {row.name for row in rows if row.value is True and not (row.option or row.computed)}
    return [
        word
        for before, word in pairwise(["", *words])
        if not UNKNOWN.fullmatch(word) or (before.startswith("--") and before not in switches)
    ]


def _count(flags: Settings, name: str) -> int:
    value = flags.get(name, 0)
    if type(value) not in (int, bool) or value < 0:
        raise InputError(f"{name} is not a whole number, or only running would tell. Write one.")
    return int(value)


def _set_stages(job: JobRead, flags: Settings) -> None:
    """Cut the layers into chunks as Megatron does where it is given no layout."""
    options = job.options
    pp, layers = options["pp"], _count(flags, "--num-layers")
    if pp == 1 or "stage_layers" in options:
        return
    ends = [
        _count(flags, f"--account-for-{end}-in-pipeline-split") for end in ("embedding", "loss")
    ]
    chunks = _count(flags, "--num-virtual-stages-per-pipeline-rank") or 1
    if each := _count(flags, "--num-layers-per-virtual-pipeline-stage"):
        chunks = max((layers + sum(ends)) // (pp * each), 1)
    options["virtual_stages"] = chunks
    first, last = (_count(flags, f"--decoder-{e}-pipeline-num-layers") for e in ("first", "last"))
    if layers and (first or last or any(ends)):
        others = (layers + sum(ends) - first - last) // max(pp - bool(first) - bool(last), 1)
        stages = [first or others, *[others] * (pp - 2), last or others]
        counts = [stage // chunks for stage in stages] * chunks
        options["stage_layers"] = [counts[0] - ends[0], *counts[1:-1], counts[-1] - ends[1]]


def _set_recompute(job: JobRead, flags: Settings) -> None:
    """The `block` method recomputes only so many of each chunk's layers."""
    options, name = job.options, "--recompute-num-layers"
    if flags.get("--recompute-granularity") != "full":
        options["recompute"] = options["recompute"].replace("sqrt", "selective")
    elif flags.get("--recompute-method") == "block":
        chunks = options["pp"] * options.get("virtual_stages", 1)
        is_all = _count(flags, name) * chunks >= _count(flags, "--num-layers") > 0
        options["recompute"] = "full" if is_all else "none"
        job.unmodelled = [each for each in job.unmodelled if each != name]
        if not is_all:
            job.leave(name)
            job.notes.append(
                "Recomputing only some of the layers is not modelled. The job is sized with none "
                "recomputed, so it needs less memory and more time than this."
            )


def _set_state(job: JobRead, flags: dict[str, Any], given: Settings) -> None:
    options = job.options
    if "--deepspeed" in flags:
        options["framework"] = "megatron-deepspeed"
    if (replicas := _count(flags, _REPLICAS)) > 1 and options["zero"]:
        if not (dp := data_ranks(job, given)):
            raise InputError(f"{_REPLICAS} needs the number of GPUs. Add --gpus.")
        options["shard_group"] = max(dp * options["cp"] // replicas, 1)
    # Megatron splits each expert over all of --tp unless it is told otherwise.
    name, tp = "--expert-tensor-parallel-size", options["tp"]
    if options["ep"] > 1 and flags.get(name, tp) != max(tp // options["ep"], 1):
        job.leave(name)
    if options["zero"] == 1 and "--overlap-grad-reduce" not in flags:
        job.notes.append("The step is timed as if --overlap-grad-reduce were on.")
