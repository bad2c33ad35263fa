"""The results of replaying a trace. `docs/replay.md` explains their fields."""

from dataclasses import dataclass, field

from ...fitting.commands.inspection import TraceInspection
from ...models.files import StrPath, write_text
from ...profilers.traces.timeline import FusionChain
from ...sim.replay.graph import Kinds, TraceGraph
from ...sim.replay.moving import Replay
from ...sim.replay.run import Schedule
from ...sim.replay.timeline import timeline_json

LIMITS = ("compute", "memory", "communication", "copies", "host")
COMPUTE, MEMORY, COMMUNICATION, COPIES, HOST = range(len(LIMITS))
NO_STEP = "before the first step"  # the name of the `Step` that holds any such time


@dataclass(frozen=True)
class Breakdown:
    """A stretch of the critical path, in parts that add up to `time_us`."""

    time_us: float
    compute_us: float
    memory_us: float
    communication_us: float
    copies_us: float
    host_us: float
    bound_by: str  # the largest part

    @property
    def parts_us(self) -> dict[str, float]:
        """The parts, under the names in `LIMITS`."""
        return {limit: getattr(self, f"{limit}_us") for limit in LIMITS}


@dataclass(frozen=True)
class Phase(Breakdown):
    """The part of the critical path that one phase, such as the backward pass, accounts for."""

    name: str


@dataclass(frozen=True)
class Step(Breakdown):
    """The part of the critical path that one step accounts for."""

    name: str
    phases: list[Phase]


@dataclass(frozen=True)
class Stall:
    """The synchronisations, or the copies of pageable memory, that one operator makes."""

    kind: str  # "synchronisation" or "pageable copy"
    call: str | None  # the runtime's function; None for a wait that only the timing shows
    operator: str | None
    source: str | None  # the Python function that called it, if stacks were recorded
    calls: int
    blocked_us: float  # the host's time in those calls
    cost_us: float | None  # what the run would gain without them; None if that was not replayed


@dataclass(frozen=True)
class RankWait:
    """How one rank keeps pace with the others."""

    rank: int
    waiting_us: float  # in collectives, for the last rank to join them
    delaying_us: float  # how long the others wait for this one, on average


@dataclass(frozen=True)
class Change:
    """An edit that shortens the replayed run."""

    name: str
    how: str  # what to do in PyTorch or the engine
    options: str  # those of `inspect` that replay it
    gain_us: float
    speedup: float


@dataclass(frozen=True)
class Diagnosis(Breakdown):
    """What bounds the replayed run. Its own parts are those of the whole critical path."""

    one_off_us: float  # what warming up would take off
    warm: Breakdown | None  # the path after that, if it is much shorter; gains are then of this
    steps: list[Step]
    phases: list[Phase]  # summed over the steps
    stalls: list[Stall]
    slowest_rank: int | None
    ranks: list[RankWait]
    chains: list[FusionChain]  # in the order in which `--fuse` numbers them
    changes: list[Change]


@dataclass(frozen=True)
class DiagnosedTrace(TraceInspection):
    """The traces of PyTorch's profiler: what they measured, their replay, and its diagnosis."""

    what_ifs: str  # the options that changed the replay
    baseline_us: float  # the replay's span without them
    speedup: float  # that span over the replay's
    replay: Replay
    diagnosis: Diagnosis
    _graph: TraceGraph = field(repr=False, compare=False)  # after the what-ifs
    _schedule: Schedule = field(repr=False, compare=False)
    _limit: Kinds = field(repr=False, compare=False)  # each node's index into `LIMITS`
    _is_brief: bool = field(repr=False, compare=False)  # whether its text shortens the lists

    def save_timeline(self, path: StrPath) -> None:
        """Write the replay's threads, streams and critical path, in a file that Perfetto opens."""
        where = f" on {self.replay.gpu}" if self.replay.gpu else ""
        title = f"Replayed by roofcast{where} {self.what_ifs}".strip()
        write_text(path, timeline_json(self._schedule, title))
