"""The bytes of each kind of value in a job's passes, and so where PyTorch makes a cast copy."""

from typing import NamedTuple

from ....models.base.dtypes import DTYPES
from ....models.training.rank_parameters import RankParameters


class Widths(NamedTuple):
    """The bytes of one value of each kind."""

    gemm: float  # a GEMM's operands and output
    residual: float  # the stream between layers, and the weights outside GEMMs
    adapter: float  # an adapter's weights as the forward pass finds them
    adapter_gemm: float  # the operands and outputs of its GEMMs

    @property
    def weight_cast(self) -> float:
        """The copy that autocast makes of an fp32 weight, or 0 if it makes none."""
        return self.gemm * (self.residual > self.gemm)


def widths_of(rank: RankParameters) -> Widths:
    """Return a job's widths.

    Under autocast, fp32 weights leave the residual stream in fp32, and only GEMMs cast. FSDP and
    DeepSpeed cast the weights themselves, adapters included.
    """
    job = rank.job
    compute = job.compute_bytes
    if job.zero == 3 or job.traits.shards_master:
        return Widths(compute, compute, compute, compute)
    residual = 4 if DTYPES[rank.precision.base].bits == 32 else compute
    adapter = compute if job.zero else rank.trained_bytes
    if job.autocast:
        return Widths(compute, residual, adapter, compute)
    return Widths(residual, residual, adapter, adapter)
