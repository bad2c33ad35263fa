"""DeltaZip (study `deltazip`): each request wants another fine-tune of the same base model.

The baseline loads a whole model for each request. DeltaZip loads only a compressed difference from
the base, which `simulate` treats as an adapter on a drive, so that requests can share a batch.
"""

from typing import Annotated, Any

from pydantic import Field

import roofcast

from ...models.hardware.tiers import BANDWIDTH_EFFICIENCY
from .. import Figures, ServingSetup

_FINE_TUNES = 10_000  # so many that none is still on the GPU when it is next wanted
_BATCHES = 4  # that are simulated


class Setup(ServingSetup):
    """Without `delta_dtype`, a whole model is loaded for each request, and `batch` is unused."""

    load_gb_s: Annotated[float, Field(ge=0.01, le=1000)]  # as reached, from storage to the GPU
    delta_dtype: str | None = None
    batch: Annotated[int, Field(ge=1, le=256)] = 1


def run(setup: Setup) -> Figures:
    """Return the requests that one GPU serves in a second, loading included."""
    batch = 1
    deltas: dict[str, Any] = {}
    load_s = roofcast.memory(**setup.options).weights_bytes / (setup.load_gb_s * 1e9)
    if setup.delta_dtype:
        batch = setup.batch
        load_s = 0  # the simulation loads the deltas itself
        peak_gb_s = setup.load_gb_s / BANDWIDTH_EFFICIENCY
        deltas = {
            "adapters": _FINE_TUNES,
            "adapter_skew": 0,
            "delta_dtype": setup.delta_dtype,
            "offload_tier": "nvme",
            "tiers": {"nvme": {"link_gb_s": peak_gb_s, "bandwidth_gb_s": peak_gb_s}},
        }
    served = roofcast.simulate(
        engine="transformers",
        batching="static",
        max_num_seqs=batch,
        requests=_BATCHES * batch,
        **deltas,
        **setup.request_options,
    )
    serving_s = setup.output_tokens / served.output_tokens_per_s
    return {
        "requests_per_s": 1 / (load_s + serving_s),
        "bound_by": "loading" if load_s > serving_s else served.bound_by,
    }
