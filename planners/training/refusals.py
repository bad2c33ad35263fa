"""Why no layout of a training job starts, and the nearest values with which one would."""

from collections.abc import Collection
from itertools import islice
from typing import NoReturn

from ...models.base.errors import InputError
from ...models.base.settings import build
from ...models.training.defaults import model_ranks
from ...models.training.job import Training
from ...models.training.stages import check_divides, check_stages, divisors, nearest_values
from ...sim.training.placement import data_parallel_groups
from .search import Search, as_flags

_NEIGHBOURS = 12  # values that are tried on each side of one that does not divide


def check_starts(search: Search) -> None:
    """Raise an error that says why no layout of a job starts, if none does."""
    if not search.starts():
        _refuse(search)


def _refuse(search: Search) -> NoReturn:
    """Raise an error that names the choice which no layout of a failed search can take."""
    if search.refused:  # layouts that divide the job broke a rule of the framework
        raise InputError(search.refused.most_common(1)[0][0])
    fixed = search.fixed
    gpus = search.gpus
    model = search.model
    sequences = fixed["global_batch"]
    model_gpus = model_ranks(fixed)
    plainest = {"dp": gpus // model_gpus or 1, **fixed}
    job = build(Training, plainest | {"virtual_stages": 1, "stage_layers": ()})
    model.check_parallel(job.parallel)
    if "stage_layers" in fixed and "pp" in fixed:
        check_stages(model, Training(**plainest))

    multiple = job.dp * job.batch
    below = sequences // multiple * multiple
    batches = _nearest_starting(search, "global_batch", [below, below + multiple])
    other_batches = batches and f"--global-batch {batches}"
    batch = f"the batch of {sequences:,}"
    # What each option must divide, from the likeliest culprit.
    dividends = {
        "ep": f"the {model.experts} experts and the GPUs of a stage",
        "virtual_stages": f"the {model.layers} layers, with a multiple of --pp micro-batches",
        "batch": f"a rank's part of {batch}",
        "shard_group": "the data-parallel ranks",
        **dict.fromkeys(("dp", "cp", "pp", "tp"), f"the {gpus:,} GPUs with {batch}"),
    }
    sizes = {*divisors(gpus), *divisors(sequences), *range(1, 9)}
    for key, dividend in dividends.items():
        if key in fixed and (near := _nearest_starting(search, key, sizes)):
            advice = f"{near}; or {other_batches}" if batches else near
            fault = f"{as_flags({key: fixed[key]})} does not divide {dividend}"
            raise InputError(f"{fault}. Use {advice}.")
    if "dp" not in fixed and gpus % model_gpus == 0 and batches:
        fewer = [n for n in divisors(sequences * model_gpus) if n < gpus]
        near = _nearest_starting(search, "gpus", fewer)
        advice = f"--gpus {near}; or {other_batches}" if near else other_batches
        raise InputError(f"No layout of {gpus:,} GPUs divides {batch}. Use {advice}.")
    job = Training(**plainest)
    check_divides(model, job)
    data_parallel_groups(search.planner, job, search.cluster, search.node_groups)
    raise InputError(
        f"No layout of {gpus:,} GPUs has these degrees. --dp, --tp, --pp and --cp must "
        "multiply to --gpus; drop one."
    )


def _nearest_starting(search: Search, key: str, values: Collection[int]) -> str:
    """Return the nearest of these values on each side of the user's with which a layout starts."""

    def starts(value: int) -> bool:
        try:
            return search.changed({key: value}).starts()
        except InputError:
            return False

    given = search.values[key]
    below = sorted((n for n in values if n < given), reverse=True)
    above = sorted(n for n in values if n > given)
    found = (n for side in (below, above) for n in islice(filter(starts, side[:_NEIGHBOURS]), 1))
    return nearest_values(given, found)
