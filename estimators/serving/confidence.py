"""How sure an estimate is: its basis, its 90% interval, and what no measurement covers."""

from collections import ChainMap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ...models.base.dtypes import DTYPES
from ...models.hardware.devices import Device, catalogue
from ...models.hardware.edits import base_device
from ...models.hardware.topology import collective_route
from ...models.llm.blocks import Experts, LatentAttention
from ...models.llm.recurrent import Recurrent
from ...models.records.calibration import ANY_KERNEL, Calibration
from ...models.serving.engine_config import EngineConfig
from ...models.serving.engines import UNKNOWN_VERSION
from ..kernel.constants import ASSUMED_SPREAD, device_key, overheads_version, port_key
from ..kernel.relatives import base_architecture, is_at_least, reference
from .streaming import is_streaming

# Each names the group that was left out of the fit to measure the errors of such an estimate.
NEW_MODEL, NEW_VERSION, NEW_DEVICE = "model", "version", "device"
# Exponents on an interval's ends, by assumption.
_GUESS_WIDENING = 1.5  # for a device or an engine like none measured
_LENGTH_WIDENING = 1.1  # for a prompt length that is not given
_TTFT_LENGTH_WIDENING = 3.0  # the first token follows that length
_LOWEST_MEASURED_CAP = 0.88  # of the rated power
_TIMES = ("step", "ttft", "tpot", "e2e")
_SHORT_STEP_S = 0.005  # below this the host, which varies most between machines, weighs much


@dataclass(frozen=True)
class Certainty:
    """What a result says of how sure it is."""

    basis: str  # measured, transferred or datasheet
    step_time_interval: tuple[float, float]  # factors on the middle estimate
    overheads_from: str
    unchecked: tuple[str, ...]  # with any, the interval is an assumed range


def least_certain(certainties: Sequence[Certainty]) -> Certainty:
    """Of a whole: its widest part's, with all that any part leaves unchecked."""
    widest = max(certainties, key=lambda each: each.step_time_interval[1])
    unchecked = dict.fromkeys(name for each in certainties for name in each.unchecked)
    return replace(widest, unchecked=tuple(unchecked))


def error_groups(server: EngineConfig, novelty: str) -> list[str]:
    """Ever narrower groups of deployments whose errors are alike, as keys of `spreads`.

    GPUs of one microarchitecture are in the same groups, so that the slow ends of their intervals
    keep the order of their estimates.
    """
    model, engine, device = server.architecture, server.engine, server.device
    if novelty == NEW_DEVICE:
        return [novelty, f"{novelty}/{device.vendor}"]
    weights_bytes = server.stage.weights_bytes
    read_bytes = weights_bytes * model.active_parameters / model.parameters
    pass_s = read_bytes / reference(device).bytes_per_s
    if any(isinstance(block, Experts) for block, _ in model.blocks):
        kind = "experts"
    else:
        kind = "short steps" if pass_s * server.parallel.pp < _SHORT_STEP_S else "long steps"
    path = [novelty, kind]
    if novelty == NEW_VERSION:  # a release's faults tend to lie in one architecture's kernels
        path = [
            novelty,
            f"{engine.name} {engine.generation}".strip(),
            kind,
            base_architecture(device),
        ]
    return ["/".join(path[:depth]) for depth in range(1, len(path) + 1)]


def design_group(server: EngineConfig, novelty: str) -> str | None:
    """Its errors are unlike those of an ordinary deployment, and are kept apart from them."""
    if is_streaming(server):
        return f"{novelty}, offloaded"
    return f"{novelty}, pools apart" if server.mechanisms.phases.prefill_replicas else None


class ServingConfidence:
    def __init__(
        self, server: EngineConfig, calibration: Calibration, length_assumed: bool = False
    ) -> None:
        self._server, engine = server, server.engine
        self._basis = _basis(server, calibration)
        self._version = overheads_version(calibration, engine)
        self._unchecked = _unchecked(server, calibration)
        novelties = {
            NEW_MODEL: True,
            NEW_VERSION: engine.version not in (self._version, UNKNOWN_VERSION)
            or engine.version in calibration.barely_measured.get(engine.name, ()),
            NEW_DEVICE: self._basis != "measured",
        }
        self._spreads = {
            novelty: _spreads(server, calibration, novelty)
            for novelty, is_new in novelties.items()
            if is_new
        }
        if NEW_DEVICE in self._spreads and beats_one_of(
            measured_devices(calibration), server.device
        ):
            self._spreads[NEW_DEVICE] = _no_slower(self._spreads[NEW_DEVICE])
        self._length_assumed = length_assumed
        guessed = self._basis == "datasheet" or engine.name not in calibration.overheads
        self._widening = _GUESS_WIDENING if guessed else 1.0

    def spread(self, figure: str) -> tuple[float, float]:
        """The factors on an estimate between which 90% of measurements lie."""
        tables = self._spreads.values()
        ends = [table[figure] for table in tables if figure in table] or [ASSUMED_SPREAD]
        low, high = min(1.0, *(low for low, _ in ends)), max(1.0, *(high for _, high in ends))
        widening = self._widening
        if self._length_assumed:
            widening *= _TTFT_LENGTH_WIDENING if figure == "ttft" else _LENGTH_WIDENING
        return low**widening, high**widening

    @property
    def certainty(self) -> Certainty:
        overheads_from = f"{self._server.engine.name} {self._version}"
        return Certainty(self._basis, self.spread("step"), overheads_from, self._unchecked)


def beats_one_of(measured: Iterable[str], device: Device) -> bool:
    """Whether a GPU is at least the equal of a measured one, whose slow end then holds for it."""
    known = [catalogue()[name] for name in measured if name in catalogue()]
    return any(is_at_least(base_device(device), other) for other in known)


def _no_slower(spreads: dict[str, tuple[float, float]]) -> dict[str, tuple[float, float]]:
    """The same spreads, without their slow ends."""
    times = {name: (low, 1.0) for name, (low, _) in spreads.items() if name in _TIMES}
    rates = {name: (1.0, high) for name, (_, high) in spreads.items() if name == "throughput"}
    return spreads | times | rates


def _spreads(
    server: EngineConfig, calibration: Calibration, novelty: str
) -> dict[str, tuple[float, float]]:
    """Those of the narrowest group that has them."""
    keys = error_groups(server, novelty)
    found = dict(ChainMap(*(calibration.spreads.get(key, {}) for key in reversed(keys))))
    if novelty == NEW_VERSION and keys[-2] in calibration.spreads:
        # Other architectures' faults are no guide to this one's beyond what any new GPU risks.
        for figure, (low, high) in _spreads(server, calibration, NEW_DEVICE).items():
            if figure in found and figure not in calibration.spreads.get(keys[-1], {}):
                found[figure] = (max(found[figure][0], low), min(found[figure][1], high))
    return found | calibration.spreads.get(design_group(server, novelty) or "", {})


def measured_devices(calibration: Calibration) -> set[str]:
    named = {*calibration.pace, *(name for by in calibration.kernels.values() for name in by)}
    return named - set(calibration.barely_measured.get(ANY_KERNEL, ()))


def _basis(server: EngineConfig, calibration: Calibration) -> str:
    device, measured = server.device, measured_devices(calibration)
    if device_key(device) in measured:
        return "measured"
    kin = {base_architecture(catalogue()[name]) for name in measured if name in catalogue()}
    return "transferred" if base_architecture(device) in kin else "datasheet"


def _unchecked(server: EngineConfig, calibration: Calibration) -> tuple[str, ...]:
    blocks = [block for block, _ in server.architecture.blocks]
    link = collective_route(server.device, server.parallel.tp).link
    port = port_key(server.engine, server.device)
    mechanisms = {
        str(port): port not in (None, *calibration.ports),
        "collectives across nodes": link == "network" and server.parallel.dp == 1,
        "recurrent layers": any(isinstance(block, Recurrent) for block in blocks),
        "sparse attention": any(isinstance(b, LatentAttention) and b.index_heads for b in blocks),
        "expert parallelism over PCIe": link in ("pcie", "host") and server.parallel.ep > 1,
        "a power cap": server.throttle.power_limit < _LOWEST_MEASURED_CAP,
        "a locked clock": server.throttle.clock < 1,
    } | _unchecked_designs(server)
    return tuple(name for name, used in mechanisms.items() if used)


def _unchecked_designs(server: EngineConfig) -> dict[str, bool]:
    used = server.mechanisms
    placement, generation = used.placement, used.generation
    tiers = {placement.offload_tier, *(tier for tier, _, _ in placement.tiers)}
    return {
        f"{used.cache.kv_allocation} allocation": used.cache.kv_allocation != "paged",
        "swapping": used.cache.preemption == "swap",
        "a cut or sparsely read cache": bool(used.retention.given()),
        "a cache below 8 bits": DTYPES[server.precision.kv].bits < 8,
        "tiers other than the host": tiers != {"host"},
        "offloaded experts": placement.experts_offload_share > 0,
        "a streamed cache": placement.kv_offload_share > 0 and not placement.computes("attention"),
        "compression in transit": placement.transit_compression > 1,
        "shared SMs": used.phases.prefill_sm_share > 0,
        "nano-batches": used.parallelism.nano_batches > 1,
        "speculation": generation.draft_tokens > 0,
        "several samples": generation.samples > 1,
        "adapters": server.has_adapters,
        "edited hardware": bool(used.hardware.given()),
    }
