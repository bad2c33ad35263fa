"""A whole training run: how long it is, how it saves its state, and how often it fails."""

from ..base.settings import OptionGroup, chosen, freeform, path, ranged, toggle
from ..base.units import large_count, number, percent, seconds


class Campaign(OptionGroup):
    """The options of a run of many steps. Times are in seconds."""

    title = "Whole run"

    tokens: float | None = ranged(None, large_count, "N", 1, 1e18, "Tokens to train on, like 15T.")
    dataset: str | None = freeform(
        None, path, "FILE", "The examples to train on, or their lengths: JSON Lines, JSON or CSV."
    )
    epochs: float = ranged(1, number, "N", 1e-6, 10**6, "Passes over --dataset: 1.")
    packing: bool = toggle(False, "Pack the examples into full sequences, instead of padding them.")
    pad_to_seq_len: bool = toggle(False, "Pad each batch to --seq-len, not its longest example.")
    deadline: float | None = ranged(
        None, seconds, "TIME", 1, 1e10, "The time within which the run must end, like 12h."
    )
    confidence: float = ranged(
        90, percent, "P", 1, 99, "The chance, in percent, that the run meets --deadline: 90."
    )
    budget_usd: float | None = ranged(
        None, large_count, "USD", 1, 1e13, "Train for this sum, and find the best model size."
    )
    checkpointing: str = chosen(
        "async", ("async", "blocking"), "async stalls only for the copy to the host; or blocking."
    )
    checkpoint_every: float | None = ranged(
        None, seconds, "TIME", 1, 10**8, "Time between checkpoints; by default what loses least."
    )
    storage_gb_s: float | None = ranged(
        None, number, "GB_S", 1e-3, 10**6, "Checkpoint bandwidth: 1 for each node, up to 500."
    )
    # Llama 3's 16,384 H100s had 419 unexpected interruptions in 54 days (Grattafiori et al., 2024).
    gpu_mtbf: float = ranged(
        50_000 * 3600, seconds, "TIME", 60, 1e16, "One GPU's mean time between failures: 50000h."
    )
    restart: float = ranged(
        600, seconds, "TIME", 0, 10**6, "Time from a failure until the checkpoint is read: 10min."
    )

    def check(self) -> None:
        self.exclude("tokens", "dataset", "budget_usd")
        self.require(("dataset",), "epochs", "packing", "pad_to_seq_len")
        self.require(("tokens", "dataset"), "deadline")
        self.require(("tokens", "dataset", "budget_usd"), *self.given())
