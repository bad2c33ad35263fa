"""A measured part of a step beside its estimate, and the checks that the two belong together."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...models.base.errors import InputError
from ...models.base.ops import Floats
from ...profilers.traces.kinds import KernelKind
from .steps import Kernels

Estimate = Callable[[Floats], Floats]
"""Gives a time in seconds for each row of constants."""

WAITS = ("collectives", "host")  # The other parts of a step are kernels that compute.
# How far a part of one step lies from what its site's constants give. These are assumed. Lengths
# differ within a batch, and which experts it reads is a matter of chance.
NOISE = {"gemm": 0.025, "attention": 0.04, "experts": 0.06, "other": 0.05, "all kernels": 0.04}
PART_DOUBT = 0.08  # more, where some layers stand for all
_MOST_UNKNOWN_SHARE = 0.15  # of the time, in kernels whose names tell no kind
_FLOPS_TOLERANCE = 0.2  # Engines pad and fold some products, and trainers skip some gradients.
SIZE_TOLERANCE = 0.03  # Engines pad the vocabulary. Two sizes of one family differ by more.
_SHAPED_SHARE = 0.9  # With shapes for so much of their time, the GEMMs' FLOPs are taken as known.
_MAJOR_SHARE = 0.25
# A major kind's time over its estimate is believed within these ranges. GEMMs are the most
# predictable, so without shapes their time is what tells one model from another.
_BELIEVED = (0.25, 6.0)
_BELIEVED_GEMMS = (0.6, 1.8)


class Comparison(NamedTuple):
    """The time of one part of a step, such as its GEMMs."""

    kind: str
    measured_s: float
    estimate: Estimate
    noise: float  # the deviation of the logarithm of the ratio that `errors` takes
    beside_s: float = 0  # A wait can be 0, so it is compared with this measured time added to it.

    def errors(self, vectors: Floats) -> Floats:
        """Return the log of the estimate over the measurement, for each row of constants."""
        return np.log((self.estimate(vectors) + self.beside_s) / (self.measured_s + self.beside_s))


def kernel_comparisons(
    kernels: Kernels,
    kinds: Mapping[str, Collection[KernelKind]],
    estimates: Mapping[str, Estimate],
    steps: int = 1,
    unknown_is_other: bool = False,
) -> list[Comparison]:
    """Compare the time of each of `kinds`, and then of all other kernels but the collectives.

    `kernels` are those of so many `steps`. If their names do not tell their kinds, only their sum
    is compared.
    """
    own_s = kernels.own_s() * (kernels.kind != KernelKind.COLLECTIVE) / steps
    measured_s = {name: float(own_s[kernels.of(own)].sum()) for name, own in kinds.items()}
    unknown_s = 0 if unknown_is_other else own_s[kernels.kind == KernelKind.OTHER].sum()
    total_s = float(own_s.sum())
    measured_s["other"] = total_s - sum(measured_s.values())
    if min(measured_s.values()) <= 0 or unknown_s > _MOST_UNKNOWN_SHARE * total_s:

        def total(vectors: Floats) -> Floats:
            return np.asarray(sum(estimate(vectors) for estimate in estimates.values()))

        return [Comparison("all kernels", total_s, total, NOISE["all kernels"])]
    doubts = {"other": unknown_s / measured_s["other"] / 2}
    return [
        Comparison(name, time_s, estimates[name], math.hypot(NOISE[name], doubts.get(name, 0)))
        for name, time_s in measured_s.items()
    ]


def with_doubt(comparison: Comparison, doubt: float) -> Comparison:
    """Return a comparison with a further, independent deviation."""
    return comparison._replace(noise=math.hypot(comparison.noise, doubt))


def check_flops(products: Kernels, flops: float, tolerance: float = _FLOPS_TOLERANCE) -> bool:
    """Refuse GEMMs whose shapes add up to other than `flops`. Tell whether they confirm it."""
    time_s = products.end_s - products.start_s
    has_shapes = time_s[~np.isnan(products.flops)].sum() > _SHAPED_SHARE * time_s.sum()
    ratio = float(np.nansum(products.flops)) / flops
    if ratio > 1 + tolerance or (has_shapes and ratio < 1 / (1 + tolerance)):
        raise InputError(f"its GEMMs have {ratio:.3g} times the FLOPs")
    return bool(has_shapes)


def has_exact_flops(products: Kernels, flops: float) -> bool:
    """Tell whether GEMMs' shapes add up to just `flops`, as it takes to trust some layers alone."""
    try:
        return check_flops(products, flops, SIZE_TOLERANCE)
    except InputError:
        return False


def check_experts(kernels: Kernels, has_experts: bool) -> None:
    """Refuse a dense model for kernels of experts."""
    if not has_experts and kernels.of([KernelKind.MOE]).any():
        raise InputError("it runs experts, and the model has none")


def check_times(comparisons: Sequence[Comparison], vector: Floats, is_confirmed: bool) -> None:
    """Refuse times that no machine explains. `is_confirmed` says that shapes showed the model."""
    total_s = sum(each.measured_s for each in comparisons if each.kind not in WAITS)
    for each in comparisons:
        ratio = math.exp(-each.errors(vector[None])[0])
        low, high = _BELIEVED_GEMMS if each.kind == "gemm" and not is_confirmed else _BELIEVED
        is_major = max(each.measured_s, each.measured_s / ratio) > _MAJOR_SHARE * total_s
        if each.kind not in WAITS and is_major and not low < ratio < high:
            proof = "" if is_confirmed else ", and no recorded shape shows it to be this model's"
            raise InputError(f"its time in {each.kind} is {ratio:.2g} times the estimate{proof}")
