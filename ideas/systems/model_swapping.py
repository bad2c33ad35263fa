"""Each request wants another fine-tune: loaded whole, or as a difference from the base model."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

import roofcast

from ...models.hardware.tiers import BANDWIDTH_EFFICIENCY
from .. import OnGpu

Tokens = Annotated[int, Field(ge=1, le=2**16)]

_FINE_TUNES = 10_000  # so many that none is still on the GPU when it is next wanted
_BATCHES = 4


@dataclass(frozen=True, kw_only=True)
class Setup(OnGpu):
    """Without `delta_dtype`, one whole model is loaded for each request, and `batch` is unused."""

    model: str
    input_tokens: Tokens
    output_tokens: Tokens
    load_gb_s: Annotated[float, Field(ge=0.01, le=1000)]  # as reached, from storage to the GPU
    delta_dtype: str | None = None
    batch: Annotated[int, Field(ge=1, le=256)] = 1
    engine: str = "transformers"


def run(setup: Setup) -> dict[str, Any]:
    design: dict[str, Any] = {"max_num_seqs": 1, "requests": _BATCHES}
    load_s = roofcast.memory(setup.model, **setup.gpu_options).weights_bytes / (
        setup.load_gb_s * 1e9
    )
    if setup.delta_dtype:
        load_s, peak_gb_s = 0, setup.load_gb_s / BANDWIDTH_EFFICIENCY
        design = {
            "max_num_seqs": setup.batch,
            "requests": _BATCHES * setup.batch,
            "adapters": _FINE_TUNES,
            "adapter_skew": 0,
            "delta_dtype": setup.delta_dtype,
            "offload_tier": "nvme",
            "tiers": {"nvme": {"link_gb_s": peak_gb_s, "bandwidth_gb_s": peak_gb_s}},
        }
    served = roofcast.simulate(
        setup.model,
        engine=setup.engine,
        input_tokens=setup.input_tokens,
        output_tokens=setup.output_tokens,
        batching="static",
        **design,
        **setup.gpu_options,
    )
    serving_s = setup.output_tokens / served.output_tokens_per_s
    return {
        "requests_per_s": 1 / (load_s + serving_s),
        "tpot_ms": served.tpot_ms["mean"],
        "bound_by": "loading" if load_s > serving_s else served.bound_by,
    }
