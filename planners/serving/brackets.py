"""What a search knows of one candidate, and the size that it finds."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ...models.hardware.bills import Rental
from ...models.serving.engines import SchedulerConfig
from ...sim.serving.design import Design
from ..space.candidates import Candidate
from ..space.search_space import Layout, rentals
from ..trials.trial import Trial

NO_FLOOR = -(2**31)


class Size(NamedTuple):
    """What a search found for one option at one confidence."""

    layout: Layout
    prefill_layout: Layout | None
    replicas: int  # Spares are included.
    prefill_replicas: int
    gpus: int
    usd_per_hour: float | None
    rate_per_s: float | None  # It is None unless the search was for the highest rate.
    limits: SchedulerConfig

    @property
    def gpu(self) -> str:
        """The id of the main pool's GPU."""
        return self.layout.offer.device.id

    @property
    def pools(self) -> list[tuple[Layout, int]]:
        """Each pool's layout and its replicas."""
        prefill = [(self.prefill_layout, self.prefill_replicas)] if self.prefill_layout else []
        return [(self.layout, self.replicas), *prefill]

    @property
    def rental(self) -> Rental | None:
        """What is rented of the main pool's GPU."""
        return rentals(*self.pools)[0]

    @property
    def cost(self) -> float:
        """What a search for a given load minimises: dollars an hour or, with no price, GPUs."""
        return self.usd_per_hour or self.gpus


@dataclass(eq=False)
class CandidateBracket:
    """What the search knows of the lowest level at which one candidate meets the targets."""

    candidate: Candidate
    levels: range  # It starts at the screen's bound, and its step is the first stride.
    level: int  # This is the lowest level that is not known to fail.
    prefill_replicas: int = 0  # This is the size of a disaggregated candidate's prefill pool.
    passing: int | None = None  # This is the lowest level that has passed a short trial.
    proof: Trial | None = None  # This trial confirmed `level`, and so closed the bracket.
    missed: dict[int, list[str]] = field(default_factory=dict)  # The targets missed, by level.
    floor: int = NO_FLOOR  # Confirmation has failed below this level.
    fault: str | None = None  # This says why no level can pass. It is None until that is checked.
    stride: int = 1  # The level moves up by this much if confirmation fails again.
    long_trials: dict[tuple[int, int], Trial] = field(default_factory=dict)
    """The latest long trial that passed, under its level and the size of its prefill pool."""

    @property
    def next_level(self) -> int:
        """The level to try next. It strides upwards until one passes, and then bisects."""
        if self.passing is not None:
            return (self.level + self.passing) // 2
        stride = max(self.levels.step, (self.level - self.levels.start) // 3)
        return min(self.level + stride, self.levels.stop) - 1

    @property
    def is_exhausted(self) -> bool:
        """Whether it has failed at every level that is allowed."""
        return self.level >= self.levels.stop or bool(self.fault)

    @property
    def prefill_pools(self) -> list[tuple[Layout, int]]:
        """The prefill pool's layout and its replicas, if there is such a pool."""
        prefill = self.candidate.prefill
        return [(prefill.layout, self.prefill_replicas)] if prefill else []

    def refute(self, gap: int) -> None:
        """Moves up by at least `gap` from a level that failed confirmation.

        Each further failure lengthens the stride, in case short trials were far too optimistic. It
        grows slowly, since a trial that fails ends early and one that passes does not.
        """
        self.floor = self.level + gap
        self.level = min(self.level + gap * self.stride, max(self.levels.stop - 1, self.floor))
        self.passing = self.level
        self.stride += max(self.stride // 2, 1)

    def design(self, replicas: int) -> Design:
        """Returns the candidate with this many replicas beside its prefill pool."""
        return self.candidate.design.sized(replicas, self.prefill_replicas)
