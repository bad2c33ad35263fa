"""How sure a serving estimate is: which measured errors apply, and what no measurement covers."""

from ...models.base.dtypes import DTYPES
from ...models.hardware.topology import collective_route
from ...models.llm.blocks import LatentAttention
from ...models.llm.recurrent import Recurrent
from ...models.records.calibration import Calibration
from ...models.serving.engine_config import EngineConfig
from ...models.serving.engines import UNKNOWN_VERSION
from ..intervals import Certainty, Spread, make_certainty, measured_spreads, widest
from ..kernel import constants
from ..kernel.relatives import base_architecture, beats_one_of, reference
from .streaming import is_streaming

# The ways in which an estimate can be new. Each names what was left out of the fit to measure the
# errors of such an estimate.
NEW_MODEL = "model"
NEW_VERSION = "version"
NEW_DEVICE = "device"
# These exponents on an interval's ends are assumed.
_GUESS_WIDENING = 1.5  # The device or the engine is like none that was measured.
_LENGTH_WIDENING = 1.1  # The length of the prompts is not given.
_TTFT_LENGTH_WIDENING = 3.0  # The time to the first token follows that length.
_LOWEST_MEASURED_CAP = 0.88  # No measured run had a lower share of its rated power.
_SHORT_STEP_S = 0.005  # Below this the host, which varies most between machines, weighs much.


def error_groups(config: EngineConfig, novelty: str) -> list[str]:
    """Return ever narrower groups of deployments whose errors are alike, as keys of `spreads`.

    GPUs of one microarchitecture are in the same groups, so that the slow ends of their intervals
    keep the order of their estimates.
    """
    if novelty == NEW_DEVICE:
        path = [novelty, config.device.vendor]
    elif novelty == NEW_MODEL:
        path = [novelty, _model_kind(config)]
    else:  # A release's faults tend to lie in one architecture's kernels.
        generation = f"{config.engine.name} {config.engine.generation}".strip()
        path = [novelty, generation, _model_kind(config), base_architecture(config.device)]
    return ["/".join(path[: depth + 1]) for depth in range(len(path))]


def _model_kind(config: EngineConfig) -> str:
    """Class a model by whether it has experts, and if not by the time to read its weights."""
    model = config.architecture
    if model.experts:
        return "experts"
    read_bytes = config.stage.weights_bytes * model.active_parameters / model.parameters
    pass_s = read_bytes / reference(config.device).bytes_per_s * config.parallel.pp
    return "short steps" if pass_s < _SHORT_STEP_S else "long steps"


def design_group(config: EngineConfig, novelty: str) -> str | None:
    """Return the separate group of a design whose errors are unlike an ordinary deployment's."""
    if is_streaming(config):
        return f"{novelty}, offloaded"
    return f"{novelty}, pools apart" if config.mechanisms.phases.prefill_replicas else None


class ServingConfidence:
    """The spreads of one deployment's figures: the widest of all the ways in which it is new.

    `length_assumed` says that the length of the prompts is a guess.
    """

    def __init__(
        self, config: EngineConfig, calibration: Calibration, length_assumed: bool = False
    ) -> None:
        self._server = config
        self._calibration = calibration
        self._length_assumed = length_assumed
        engine = config.engine
        self._version = constants.overheads_version(calibration, engine)
        measured = constants.measured_devices(calibration)
        self._spreads = [self._spreads_if_new(NEW_MODEL)]

        is_borrowed = engine.version not in (self._version, UNKNOWN_VERSION)
        if is_borrowed or engine.version in calibration.barely_measured.get(engine.name, ()):
            self._spreads.append(self._spreads_if_new(NEW_VERSION))

        self._basis = "measured"
        if constants.device_key(config.device) not in measured:
            has_kin = constants.is_architecture_measured(calibration, config.device)
            self._basis = "transferred" if has_kin else "datasheet"
            spreads = self._spreads_if_new(NEW_DEVICE)
            is_no_slower = beats_one_of(measured, config.device)
            self._spreads.append(_without_slow_ends(spreads) if is_no_slower else spreads)

        is_guess = self._basis == "datasheet" or engine.name not in calibration.overheads
        self._widening = _GUESS_WIDENING if is_guess else 1.0

    def spread(self, figure: str) -> Spread:
        """Return the spread of step, ttft, tpot, e2e, throughput, power or energy."""
        widening = self._widening
        if self._length_assumed:
            widening *= _TTFT_LENGTH_WIDENING if figure == "ttft" else _LENGTH_WIDENING
        return widest(*(spreads.get(figure) for spreads in self._spreads)).widened(widening)

    @property
    def certainty(self) -> Certainty:
        """What a result reports of this."""
        overheads_from = f"{self._server.engine.name} {self._version}"
        uses = _unmeasured_mechanisms(self._server, self._calibration)
        return make_certainty(self._basis, self.spread("step"), overheads_from, uses)

    def _spreads_if_new(self, novelty: str) -> dict[str, Spread]:
        """Return the spreads of the deployments like this one that were new in this way."""
        calibration = self._calibration
        groups = error_groups(self._server, novelty)
        spreads = measured_spreads(calibration, *groups)
        if novelty == NEW_VERSION and measured_spreads(calibration, groups[-2]):
            # Where this architecture has no rows, the faults of others are no guide to its own
            # beyond what any new GPU risks.
            own = measured_spreads(calibration, groups[-1])
            for figure, limit in self._spreads_if_new(NEW_DEVICE).items():
                if figure in spreads and figure not in own:
                    low, high = spreads[figure]
                    spreads[figure] = Spread(max(low, limit.low), min(high, limit.high))
        return spreads | measured_spreads(calibration, design_group(self._server, novelty) or "")


def _without_slow_ends(spreads: dict[str, Spread]) -> dict[str, Spread]:
    """Cut off the high end of each time, and the low end of the throughput."""
    slow_ends = dict.fromkeys(("step", "ttft", "tpot", "e2e"), "high") | {"throughput": "low"}
    return {
        figure: spread._replace(**{slow_ends[figure]: 1.0}) if figure in slow_ends else spread
        for figure, spread in spreads.items()
    }


def _unmeasured_mechanisms(config: EngineConfig, calibration: Calibration) -> dict[str, object]:
    """Name each mechanism that no measurement covers, with whether this deployment uses it."""
    used = config.mechanisms
    placement = used.placement
    blocks = [block for block, _ in config.architecture.blocks]
    link = collective_route(config.device, config.parallel.tp).link
    port = constants.port_key(config.engine, config.device)
    tiers = {placement.offload_tier, *(tier for tier, _, _ in placement.tiers)}
    return {
        str(port): port not in (None, *calibration.ports),
        "collectives across nodes": link == "network" and config.parallel.attention_dp == 1,
        "recurrent layers": any(isinstance(block, Recurrent) for block in blocks),
        "sparse attention": any(isinstance(b, LatentAttention) and b.index_heads for b in blocks),
        "expert parallelism over PCIe": link in ("pcie", "host") and config.parallel.ep > 1,
        "a power cap": config.throttle.power_share < _LOWEST_MEASURED_CAP,
        "a locked clock": config.throttle.clock_share < 1,
        f"{used.cache.kv_allocation} allocation": used.cache.kv_allocation != "paged",
        "swapping": used.cache.preemption == "swap",
        "a cut or sparsely read cache": used.retention.given(),
        "a cache below 8 bits": DTYPES[config.precision.kv].bits < 8,
        "tiers other than the host": tiers != {"host"},
        "offloaded experts": placement.experts_offload_share,
        "a streamed cache": placement.kv_offload_share and not placement.computes("attention"),
        "compression in transit": placement.transit_compression > 1,
        "shared SMs": used.phases.prefill_sm_share,
        "nano-batches": used.parallelism.nano_batches > 1,
        "speculation": used.generation.draft_tokens,
        "several samples": used.generation.samples > 1,
        "adapters": config.has_adapters,
        "edited hardware": used.hardware.given(),
    }
