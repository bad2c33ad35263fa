"""Why no layout of a training job starts, and the nearest values with which one would."""

import math
from functools import partial
from itertools import islice
from typing import NoReturn

from ...models.base.errors import InputError
from ...models.training.job import Training
from ...models.training.stages import check_divides, check_stages, divisors, nearest_values
from .search import Search, flags

_NEIGHBOURS = 12  # values that are tried on each side of one that does not divide


def refuse(search: Search) -> NoReturn:
    """Raise an error that names the choice which no layout of a failed search can take."""
    if search.refused:
        raise InputError(search.refused.most_common(1)[0][0])
    own = search.own
    gpus = search.values["gpus"]
    model = search.planner.model
    used = math.prod(own.get(key, 1) for key in ("tp", "pp", "cp"))
    usual = {"dp": gpus // used or 1, **own}
    job = Training(**{**usual, "virtual_stages": 1, "stage_layers": ()})
    model.check_parallel(job.parallel)
    check_stages(model, job)
    if "stage_layers" in own and "pp" in own:
        check_stages(model, Training(**usual))
    for key in ("ep", "virtual_stages", "batch", "shard_group", "dp", "cp", "pp", "tp"):
        if key in own and (near := _nearest(search, key)):
            fault = f"{flags({key: own[key]})} does not divide {_divided(search, key)}"
            batches = _other_batches(search, job)
            raise InputError(f"{fault}. Use {'; or '.join(filter(None, (near, batches)))}.")
    if "dp" not in own and gpus % used == 0 and (batches := _other_batches(search, job)):
        fewer = (n for n in range(gpus - 1, 0, -1) if own["global_batch"] * used % n == 0)
        usable = next(filter(partial(_takes, search, "gpus"), islice(fewer, _NEIGHBOURS)), None)
        advice = f"--gpus {usable}; or {batches}" if usable else batches
        raise InputError(
            f"No layout of {gpus:,} GPUs divides the batch of {own['global_batch']:,}. "
            f"Use {advice}."
        )
    check_divides(model, Training(**usual))
    search.placed(Training(**usual))
    raise InputError(
        f"No layout of {gpus:,} GPUs has these degrees. --dp, --tp, --pp and --cp must "
        "multiply to --gpus; drop one."
    )


def _takes(search: Search, key: str, value: int) -> bool:
    try:
        return search.changed({key: value}).starts
    except InputError:
        return False


def _nearest(search: Search, key: str) -> str:
    given = search.own[key]
    sizes = {*divisors(search.values["gpus"]), *divisors(search.own["global_batch"]), *range(1, 9)}
    below = sorted((n for n in sizes if n < given), reverse=True)
    above = sorted(n for n in sizes if n > given)
    takes = partial(_takes, search, key)
    firsts = [next(filter(takes, side[:_NEIGHBOURS]), None) for side in (below, above)]
    return nearest_values(given, filter(None, firsts))


def _other_batches(search: Search, job: Training) -> str:
    each = job.dp * job.batch
    sequences = search.own["global_batch"]
    sizes = (sequences // each * each, (sequences // each + 1) * each)
    near = nearest_values(sequences, filter(partial(_takes, search, "global_batch"), sizes))
    return f"--global-batch {near}" if near else ""


def _divided(search: Search, key: str) -> str:
    model = search.planner.model
    sequences = f"the batch of {search.own['global_batch']:,}"
    what = {
        "ep": f"the {model.experts} experts and the GPUs of a stage",
        "batch": f"a rank's part of {sequences}",
        "virtual_stages": f"the {model.layers} layers, with a multiple of --pp micro-batches",
        "shard_group": "the data-parallel ranks",
    }
    return what.get(key, f"the {search.values['gpus']:,} GPUs with {sequences}")
