"""The closed forms of padding and packing, against a trainer's loop written out."""

import numpy as np
import pytest

from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.datasets.batches import Batches, packed_sequences
from roofcast.models.datasets.examples import Examples
from roofcast.models.training.defaults import training_job
from roofcast.models.training.passes import sequence_flops

LENGTHS = np.ceil(np.random.default_rng(0).lognormal(6.5, 0.9, 2**16))
MODEL = load_model("llama-3.2-1b")


def batches(lengths=LENGTHS, is_estimated=False, **options):
    examples = Examples(lengths, lengths / 2, lengths / 4, is_estimated, False)
    return Batches(MODEL, {"dataset": "d.jsonl", **options}, examples)


@pytest.mark.parametrize(
    ("batch", "dp", "passes", "zero"), [(1, 1, 4, 0), (8, 1, 1, 0), (2, 8, 4, 3), (2, 8, 8, 1)]
)
def test_the_timed_length_takes_the_flops_of_the_slowest_ranks(batch, dp, passes, zero):
    options = {"context": 8192, "batch": batch, "dp": dp, "zero": zero}
    job = training_job({**options, "global_batch": batch * dp * passes})
    padded = np.minimum(LENGTHS, 8192).reshape(-1, passes, dp, batch).max(axis=3)
    grid = np.geomspace(1, 8192, 40).round()
    by_length = [sum(sequence_flops(MODEL, training_job({"context": int(n)}))) for n in grid]
    flops = np.interp(padded, grid, by_length)
    steps = flops.max(axis=2).sum(axis=1) if zero == 3 else flops.sum(axis=1).max(axis=1)

    own = batches(context=8192)
    timed = sum(sequence_flops(MODEL, own.timed(job))) * passes
    assert timed == pytest.approx(steps.mean(), rel=0.04)
    waste = 1 - np.minimum(LENGTHS, 8192).mean() / padded.mean()
    assert own.padding_share(job) == pytest.approx(waste, abs=0.01)


def test_packing_fills_sequences_as_far_as_the_lengths_allow():
    assert packed_sequences(np.array([6.0] * 10 + [4.0] * 10), 10) == 10
    assert packed_sequences(np.full(10**5, 6.0), 10) == pytest.approx(10**5)
    own = batches(context=4096, packing=True, epochs=3)
    least = np.minimum(LENGTHS, 4096).sum() / 4096
    assert least <= own.summary().sequences <= 1.01 * least
    assert own.tokens == 3 * 4096 * least


def test_memory_is_sized_for_the_longest_batch():
    lengths = np.array([100.0, 1000.0])
    assert batches(lengths).context == batches(lengths, context=4096).context == 1024
    assert batches(lengths, context=512).summary().truncated_share == 0.5
    assert batches(lengths, context=4096, pad_to_seq_len=True).context == 4096
    assert batches(lengths, is_estimated=True).context == 2048


def test_a_framework_with_one_shape_pads_every_batch_to_it():
    job = training_job({"framework": "megatron", "context": 1024})
    own = batches(np.array([24.0, 1000.0]))
    assert (own.timed_context(job), own.padding_share(job)) == (1024, 0.5)


def test_a_pair_is_padded_to_its_longer_sequence():
    own = batches(np.full(10, 64.0), objective="dpo", epochs=2)
    assert (own.tokens, own.steps(4)) == (2 * 10 * 96, 6)
    assert own.padding_share(training_job({"objective": "dpo"})) == pytest.approx(0.25)


def test_a_few_long_examples_are_pointed_out_unless_the_user_chose_a_length():
    lengths = np.array([300.0] * 999 + [30_000])
    (warning,) = batches(lengths).warnings()
    assert "30,016 tokens" in warning and "--seq-len 320" in warning
    assert not list(batches(lengths, context=32768).warnings())
    assert not list(batches(lengths[:-1]).warnings())
