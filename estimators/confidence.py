"""How sure an estimate is: its basis, its 90% interval, and what no measurement covers."""

from collections import ChainMap
from dataclasses import dataclass

from ..models.blocks import Experts, LatentAttention
from ..models.calibration import Calibration
from ..models.deployment import Server
from ..models.devices import catalogue
from ..models.engines import UNKNOWN_VERSION
from ..models.recurrent import Recurrent
from ..models.sizes import fullest
from ..models.topology import route
from .constants import device_key, overheads_version

# Each names the group that was left out of the fit to measure the errors of such an estimate.
NEW_MODEL, NEW_VERSION, NEW_DEVICE = "model", "version", "device"
ASSUMED_SPREAD = (0.5, 2.0)  # where a calibration has too few rows to measure one
_GUESS_WIDENING = (
    1.5  # an exponent, for a device or engine like none measured, or an assumed length
)
_SHORT_STEP_S = 0.005  # below this the host, which varies most between machines, weighs much


@dataclass(frozen=True)
class Certainty:
    """What a result says of how sure it is."""

    basis: str  # measured, transferred or datasheet
    step_time_interval: tuple[float, float]  # factors on the middle estimate
    overheads_from: str
    unchecked: tuple[str, ...]  # with any, the interval is an assumed range


def groups(server: Server, novelty: str) -> list[str]:
    """Ever narrower groups of deployments whose errors are alike, as keys of `spreads`."""
    model, engine, device = server.architecture, server.engine, server.device
    if novelty == NEW_DEVICE:
        return [novelty, f"{novelty}/{device.vendor}"]
    weights_bytes = fullest(model, server.shard, server.precision).weights_bytes
    pass_s = weights_bytes * model.active_parameters / model.parameters / device.bytes_per_s
    if any(isinstance(block, Experts) for block, _ in model.blocks):
        kind = "experts"
    else:
        kind = "short steps" if pass_s * server.shard.pp < _SHORT_STEP_S else "long steps"
    path = [novelty, f"{engine.name} {engine.generation}".strip(), kind, device.architecture]
    return ["/".join(path[:depth]) for depth in range(1, len(path) + 1)]


class Confidence:
    """`guessed` says that the caller had to assume an engine or a length."""

    def __init__(self, server: Server, calibration: Calibration, guessed: bool = False) -> None:
        self._server, engine = server, server.engine
        self._basis = _basis(server, calibration)
        self._version = overheads_version(calibration, engine)
        novelties = {
            NEW_MODEL: True,
            NEW_VERSION: engine.version not in (self._version, UNKNOWN_VERSION),
            NEW_DEVICE: self._basis != "measured",
        }
        self._spreads = [
            _spreads(server, calibration, n) for n, is_new in novelties.items() if is_new
        ]
        guessed = guessed or self._basis == "datasheet" or engine.name not in calibration.overheads
        self._widening = _GUESS_WIDENING if guessed else 1.0

    def spread(self, figure: str) -> tuple[float, float]:
        """The factors on an estimate between which 90% of measurements lie."""
        if figure in ("tpot", "energy"):  # both follow the steps, whose errors have the most rows
            figure = "step"
        ends = [table[figure] for table in self._spreads if figure in table] or [ASSUMED_SPREAD]
        low, high = min(1.0, *(low for low, _ in ends)), max(1.0, *(high for _, high in ends))
        return low**self._widening, high**self._widening

    @property
    def certainty(self) -> Certainty:
        overheads_from = f"{self._server.engine.name} {self._version}"
        return Certainty(self._basis, self.spread("step"), overheads_from, _unchecked(self._server))


def _spreads(
    server: Server, calibration: Calibration, novelty: str
) -> dict[str, tuple[float, float]]:
    """Those of the narrowest group that has them."""
    keys = groups(server, novelty)
    found = dict(ChainMap(*(calibration.spreads.get(key, {}) for key in reversed(keys))))
    if (
        novelty != NEW_DEVICE
        and keys[-1] not in calibration.spreads
        and keys[-2] in calibration.spreads
    ):
        # Other architectures' faults are no guide to this one's beyond what any new GPU risks.
        for figure, (low, high) in _spreads(server, calibration, NEW_DEVICE).items():
            if figure in found:
                found[figure] = (max(found[figure][0], low), min(found[figure][1], high))
    return found


def measured_devices(calibration: Calibration) -> set[str]:
    named = {*calibration.pace, *(name for by in calibration.kernels.values() for name in by)}
    return named - set(calibration.barely_measured)


def _basis(server: Server, calibration: Calibration) -> str:
    device, measured = server.device, measured_devices(calibration)
    if device_key(device) in measured:
        return "measured"
    kin = {catalogue()[name].architecture for name in measured if name in catalogue()}
    return "transferred" if device.architecture in kin else "datasheet"


def _unchecked(server: Server) -> tuple[str, ...]:
    blocks = [block for block, _ in server.architecture.blocks]
    link = route(server.device, server.shard.tp).link
    mechanisms = {
        "collectives across nodes": link == "network",
        "recurrent layers": any(isinstance(block, Recurrent) for block in blocks),
        "sparse attention": any(isinstance(b, LatentAttention) and b.index_heads for b in blocks),
        "expert parallelism over PCIe": link in ("pcie", "host") and server.shard.ep > 1,
    }
    return tuple(name for name, used in mechanisms.items() if used)
