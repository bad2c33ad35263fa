"""What a calibration stores about its own error. `docs/method.md` explains the model.

The logarithm of each fitted constant is a sum of terms, one for each level of a hierarchy, such as
an engine, its version, and last the site: one deployment on one machine. An answer belongs to one
group at each level.
"""

import base64
import math
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from ..base.errors import InputError
from ..base.ops import Floats

Groups = Mapping[str, str | None]  # by level, the name of an answer's group, if it has one
OWN_SOURCE = "own"  # All of a user's runs and questions count as one source.
HOST_SPEED = "host_speed"  # This key of `Groups` is no level. It holds a host's stated speed.

_STEPS_PER_UNIT = 512  # the root of the covariance is stored in whole steps
_STORED_TYPE = np.dtype("<i2")
_MOST_TERMS = 8000
_LARGEST = 1e6  # of a miss or a slope, in units of noise. A GiB moves a tiny peak that far.


@dataclass(frozen=True)
class Evidence:
    """What a user's runs at one site say about the constants, as linear equations.

    In each equation, the slopes times the shifts of the constants' logarithms equal the miss. Both
    sides are divided by the run's noise.
    """

    groups: dict[str, str | None]
    slopes: dict[str, list[float]]  # by constant, with an entry for each equation
    misses: list[float]
    runs: int
    # A site whose runs all lie far from the prior is an outlier. This much more variance on each of
    # its own terms lets those take the miss, which its GPU and its engine are then spared.
    outlier_variance: float = 0


@dataclass(frozen=True, eq=False)
class ErrorModel:
    """The error of one kind of answer. Every deviation in it is that of a natural logarithm."""

    # By level and constant, the standard deviation of a term that the fit did not learn. That is
    # every term of a site, and of a version or a GPU that nobody measured.
    spreads: dict[str, dict[str, float]] = field(default_factory=dict)
    terms: list[str] = field(default_factory=list)  # those that it learned, named by `term_name`
    root: str = ""  # the Cholesky factor of their covariance, from `packed_root`
    # By figure, how far a usual run lies from what its site's constants give.
    noise: dict[str, float] = field(default_factory=dict)
    # By figure, the factors on the terms' deviation below an estimate and above it. They make 90%
    # of the measurements of held-out sources lie inside their intervals.
    scales: dict[str, tuple[float, float]] = field(default_factory=dict)
    # By figure, the same factor on the deviation that a site's own runs leave.
    own_scales: dict[str, float] = field(default_factory=dict)
    evidence: list[Evidence] = field(default_factory=list)

    def unpacked_root(self) -> Floats:
        """Returns `root` as a lower triangular matrix, with a row for each of `terms`."""
        size = len(self.terms)
        with suppress(ValueError, zlib.error):
            most_bytes = min(size, _MOST_TERMS) ** 2 * _STORED_TYPE.itemsize
            raw = zlib.decompressobj().decompress(base64.b64decode(self.root), most_bytes + 1)
            steps = np.frombuffer(raw, _STORED_TYPE).reshape(size, size)
            return np.asarray(steps * np.float32(1 / _STEPS_PER_UNIT))
        raise InputError("The calibration's covariance is damaged. Make the file again.")

    def check(self) -> None:
        """Refuses values that no fit can have made."""
        self.unpacked_root()
        sizes = [*self.noise.values(), *self.own_scales.values()]
        sizes += [end for ends in self.scales.values() for end in ends]
        sizes += [size for level in self.spreads.values() for size in level.values()]
        if not all(0 < size < 100 for size in sizes):
            raise InputError("errors has a spread that is out of range. Make the file again.")
        for site in self.evidence:
            columns = [site.misses, *site.slopes.values()]
            is_whole = site.slopes and "site" in site.groups and len(set(map(len, columns))) == 1
            is_sound = is_whole and (np.abs(columns) < _LARGEST).all()
            try:
                has_host = 0 < float(site.groups.get(HOST_SPEED) or 1) < math.inf
            except ValueError:
                has_host = False
            if not (is_sound and has_host and 0 <= site.outlier_variance < _LARGEST):
                raise InputError("errors has damaged evidence. Run `roofcast calibrate` again.")


def host_group(speed: float | None) -> Groups:
    """Returns the entry of `Groups` for a host's speed, or no entry if that is not stated."""
    return {} if speed is None else {HOST_SPEED: repr(float(speed))}


def term_name(level: str, group: str, constant: str) -> str:
    """Names one group's term for one constant."""
    return f"{level} {group}: {constant}"


def packed_root(covariance: Floats) -> str:
    """Returns a covariance's Cholesky factor, rounded, deflated and in base 64.

    A rounded factor still gives a valid covariance, which a rounded covariance need not be.
    """
    limit = np.iinfo(_STORED_TYPE).max
    steps = np.rint(np.linalg.cholesky(covariance) * _STEPS_PER_UNIT).clip(-limit, limit)
    return base64.b64encode(zlib.compress(steps.astype(_STORED_TYPE).tobytes(), 9)).decode()
