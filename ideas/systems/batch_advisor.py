"""The Batching Configuration Advisor (study `bca`): a limit on sequences, beside the knee.

`simulate` runs the paper's requests under one limit. `estimate` adds the knee and the GPU's
activity, for a static batch of that size whose requests all have the mean lengths.
"""

from typing import Any

import roofcast

from .. import Count, Figures, ServingSetup


class Setup(ServingSetup):
    """The engine and its requests."""

    engine_version: str
    context: Count
    length_cv: float
    requests: Count
    max_num_seqs: Count


def run(setup: Setup) -> Figures:
    """Return the keys of the simulation, with those of the estimate under `static`."""
    options: dict[str, Any] = {"engine_version": setup.engine_version, "context": setup.context}
    options |= setup.request_options
    served = roofcast.simulate(
        **options,
        length_cv=setup.length_cv,
        requests=setup.requests,
        max_num_seqs=setup.max_num_seqs,
    )
    static = roofcast.estimate(**options, batch=setup.max_num_seqs)
    return served.to_dict() | {"static": static.to_dict()}
