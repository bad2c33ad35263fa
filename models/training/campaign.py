"""A whole training run: how long it is, how it saves its state, and how often it fails."""

from dataclasses import dataclass

from ..base.settings import OptionGroup, chosen, ranged
from ..base.units import large_count, number, seconds


@dataclass(frozen=True)
class Campaign(OptionGroup):
    tokens: float | None = ranged(None, large_count, "N", 1, 1e18, "To train on, like 15T.")
    budget_usd: float | None = ranged(
        None,
        large_count,
        "USD",
        1,
        1e13,
        "Or as many as this buys; also finds the best model size.",
    )
    checkpointing: str = chosen(
        "async", ("async", "blocking"), "async stops only to copy to the host; or blocking."
    )
    checkpoint_every: float | None = ranged(
        None, seconds, "TIME", 1, 10**8, "By default the interval that loses least."
    )
    storage_gb_s: float | None = ranged(
        None, number, "GB_S", 1e-3, 10**6, "For checkpoints: 1 for each node, up to 500."
    )
    # Llama 3's 16,384 H100s had 419 unexpected interruptions in 54 days (Grattafiori et al., 2024).
    gpu_mtbf: float = ranged(
        50_000 * 3600, seconds, "TIME", 60, 1e16, "One GPU's mean time between failures: 50000h."
    )
    restart: float = ranged(
        600, seconds, "TIME", 0, 10**6, "After one, before the checkpoint is read: 10min."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.exclude("tokens", "budget_usd")
        self.require(("tokens", "budget_usd"), *self.given())
