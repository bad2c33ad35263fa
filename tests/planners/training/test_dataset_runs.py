"""`train --dataset`, against the same question asked in tokens."""

import numpy as np
import pytest

import roofcast

JOB = {"gpu": "h100", "gpus": 1, "method": "lora", "global_batch": 32, "framework": "transformers"}
LENGTHS = np.ceil(np.random.default_rng(0).lognormal(6.3, 0.8, 3200)).astype(int)


def trained(tmp_path, lengths, **options):
    np.savetxt(path := tmp_path / "lengths.txt", lengths, "%d")
    return roofcast.train("llama-3.2-1b", dataset=path, **JOB, **options)


def test_examples_of_one_length_are_that_many_tokens(tmp_path):
    plan = trained(tmp_path, [1024] * 3200, epochs=2)
    same = roofcast.train("llama-3.2-1b", seq_len=1024, tokens=2 * 3200 * 1024, **JOB)
    own, other = plan.options[0], same.options[0]
    assert (plan.seq_len, own.padding_share, own.peak_bytes) == (1024, 0, other.peak_bytes)
    assert (own.run.tokens, own.usd) == pytest.approx((other.run.tokens, other.usd))


def test_padding_costs_time_and_the_longest_batch_sets_the_peak(tmp_path):
    layout = {"seq_len": 4096, "micro_batch": 4, "recompute": "full", "zero": 0}
    packed, padded, whole = (
        trained(tmp_path, LENGTHS, **layout, **way).options[0]
        for way in ({"packing": True}, {}, {"pad_to_seq_len": True})
    )
    assert packed.peak_bytes <= padded.peak_bytes == whole.peak_bytes
    assert 1.3 * packed.usd < padded.usd < whole.usd / 2
    assert packed.padding_share < 0.01
    assert whole.padding_share == pytest.approx(1 - np.minimum(LENGTHS, 4096).mean() / 4096)


def test_unequal_lengths_are_sized_with_the_masks_of_padding(tmp_path):
    layout = {"seq_len": 4096, "micro_batch": 2, "recompute": "none", "zero": 0}
    job = {"gpu": "h100", "method": "lora", "global_batch": 32, "framework": "transformers"}
    plain, padded = (
        roofcast.memory("llama-3.2-1b", **job, **layout, padded=p) for p in (False, True)
    )
    option = trained(tmp_path, LENGTHS, **layout).options[0]
    assert plain.peak_bytes < padded.peak_bytes == option.peak_bytes


def test_a_saved_scenario_finds_its_data_set_from_another_folder(tmp_path, monkeypatch):
    (tmp_path / "plans").mkdir()
    first = trained(tmp_path, LENGTHS, epochs=3, save=tmp_path / "plans" / "job.toml")
    monkeypatch.chdir(tmp_path / "plans")
    assert roofcast.train("job.toml").options[0].usd == pytest.approx(first.options[0].usd)
