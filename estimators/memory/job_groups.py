"""Where a training job lies in the hierarchies of error, for its memory and its time alike."""

from ...models.llm.architecture import Architecture
from ...models.records.calibration import POOLED
from ...models.records.error_model import OWN_SOURCE, Groups
from ...models.training.job import GENERIC, Training


def framework_groups(framework: str = GENERIC, source: str = OWN_SOURCE) -> Groups:
    """Return the groups of a job of which only the framework is known.

    A job that names no framework is taken to run a script of its source's own.
    """
    is_named = framework != GENERIC
    return {
        "all": POOLED,
        "framework": framework if is_named else None,
        "script": None if is_named else source,
        "source": source,
        "model": "",
        "site": "",
    }


def job_groups(model: Architecture, job: Training, source: str = OWN_SOURCE) -> Groups:
    """Return a job's group at each level that does not depend on the GPU.

    The jobs of one site differ only in their batch and their sequence length.
    """
    shape = f"{model.layers} layers, {model.parameters:.2g} parameters"
    trained = f"{source}; {job.framework}; {shape}; {job.train}"
    layout = f"{job.dp} {job.tp} {job.pp} {job.cp} {job.ep} {job.zero}"
    site = f"{trained}; {job.dtype}; {layout}; {job.recompute}; {job.offload}"
    return {**framework_groups(job.framework, source), "model": trained, "site": site}
