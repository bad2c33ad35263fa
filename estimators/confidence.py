"""How sure an estimate is: its basis, its 90% interval, and what no measurement covers."""

from dataclasses import dataclass

from ..models.blocks import LatentAttention
from ..models.calibration import Calibration
from ..models.deployment import Server
from ..models.devices import catalogue
from ..models.engines import UNKNOWN_VERSION
from ..models.topology import route
from .constants import POOLED, is_catalogued, overheads_version

# Each names the group that was left out of the fit to measure the errors of such an estimate.
NEW_MODEL, NEW_VERSION, NEW_DEVICE = "model", "version", "device"
_ASSUMED_SPREAD = (0.5, 2.0)  # where a calibration has too few rows to measure one
_GUESS_WIDENING = 1.5  # an exponent on the spread, for a device or engine like none measured


@dataclass(frozen=True)
class Certainty:
    """What a result says of how sure it is."""

    basis: str
    step_time_interval: tuple[float, float]  # factors on the middle estimate
    overheads_from: str
    unchecked: tuple[str, ...]  # with any, the interval is an assumed range


@dataclass(frozen=True)
class Confidence:
    basis: str  # measured, transferred or datasheet
    overheads_from: str
    unchecked: tuple[str, ...]
    spreads: tuple[dict[str, tuple[float, float]], ...]
    widening: float = 1.0

    def spread(self, metric: str) -> tuple[float, float]:
        """The factors on an estimate between which 90% of measurements lie."""
        ends = [table[metric] for table in self.spreads if metric in table] or [_ASSUMED_SPREAD]
        low, high = min(1.0, *(low for low, _ in ends)), max(1.0, *(high for _, high in ends))
        return low**self.widening, high**self.widening

    @property
    def certainty(self) -> Certainty:
        return Certainty(self.basis, self.spread("step"), self.overheads_from, self.unchecked)


def engine_group(name: str, generation: str) -> str:
    return f"{name} {generation}".strip()


def confidence(server: Server, calibration: Calibration, guessed: bool = False) -> Confidence:
    """`guessed` says that the caller had to assume an engine or a length."""
    device, engine = server.device, server.engine
    measured = {*calibration.pace, *(name for by in calibration.kernels.values() for name in by)}
    kin = {catalogue()[name].architecture for name in measured if name in catalogue()}
    if device.id in measured and is_catalogued(device):
        basis = "measured"
    else:
        basis = "transferred" if device.architecture in kin else "datasheet"
    version = overheads_version(calibration, engine)
    novelties = [NEW_MODEL]
    if version != engine.version and engine.version != UNKNOWN_VERSION:
        novelties.append(NEW_VERSION)
    if basis != "measured":
        novelties.append(NEW_DEVICE)
    group = engine_group(engine.name, engine.generation)
    spreads = tuple(
        calibration.spreads.get(f"{novelty}/{POOLED}", {})
        | calibration.spreads.get(f"{novelty}/{group}", {})
        for novelty in novelties
    )
    is_guess = guessed or basis == "datasheet" or engine.name not in calibration.overheads
    widening = _GUESS_WIDENING if is_guess else 1.0
    return Confidence(basis, f"{engine.name} {version}", _unchecked(server), spreads, widening)


def _unchecked(server: Server) -> tuple[str, ...]:
    blocks = [block for block, _ in server.architecture.blocks]
    link = route(server.device, server.shard.tp).link
    mechanisms = {
        "collectives across nodes": link == "network",
        "sparse attention": any(isinstance(b, LatentAttention) and b.index_heads for b in blocks),
        "expert parallelism over PCIe": link in ("pcie", "host") and server.shard.ep > 1,
    }
    return tuple(name for name, used in mechanisms.items() if used)
