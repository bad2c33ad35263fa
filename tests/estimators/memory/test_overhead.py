"""What a job needs, and its chance of running out of memory."""

import numpy as np
import pytest
from scipy import stats

import roofcast
from roofcast.estimators.memory.overhead import Need

LARGE_LOGITS = {"train": "lora", "framework": "transformers", "recompute": "full", "context": 4096}


def test_the_chance_is_that_of_students_t_on_each_side():
    need = Need(low=90, middle=100, high=130)
    t = stats.t(2)
    for capacity, end in ((80, 90), (95, 90), (110, 130), (200, 130)):
        scale = abs(np.log(end / 100)) / t.ppf(0.95)
        expected = t.sf(np.log(capacity / 100) / scale)
        assert need.oom_chance(capacity) == pytest.approx(expected, abs=1e-4)


def test_a_need_that_is_certain_has_no_chance_in_between():
    assert [Need(5, 5, 5).oom_chance(capacity) for capacity in (4, 5, 6)] == [1, 0, 0]


@pytest.mark.parametrize("job", [LARGE_LOGITS, {"context": 32768, "engine": "transformers"}])
def test_the_chance_rises_with_the_batch_and_agrees_with_the_verdict(job):
    answers = [roofcast.memory("llama-3.2-3b", gpu="h100", batch=n, **job) for n in range(1, 21)]
    chances = [answer.oom_chance for answer in answers]
    assert chances == sorted(chances)
    assert {answer.verdict for answer in answers} == {"fits", "tight", "does not fit"}
    for answer, chance in zip(answers, chances, strict=True):
        verdict = "fits" if chance <= 0.05 else "tight" if chance <= 0.95 else "does not fit"
        assert (answer.verdict, answer.fits) == (verdict, chance <= 0.5)
        assert answer.peak_bytes_low <= answer.peak_bytes <= answer.peak_bytes_high


def test_a_full_host_is_a_sure_failure_and_no_gpu_gives_no_chance():
    job = {"train": "full", "offload": "optimizer+gradients+weights", "recompute": "full"}
    assert roofcast.memory("llama-3.1-8b", gpu="h100", host_memory="16GiB", **job).oom_chance == 1
    assert roofcast.memory("llama-3.1-8b", **job).oom_chance is None


def test_a_job_runs_on_a_gpu_that_is_smaller_than_what_it_would_reserve():
    def sized(gpu):
        return roofcast.memory("llama-3.1-8b", gpu=gpu, batch=7, **LARGE_LOGITS)

    roomy, full = sized("b200"), sized("h100")
    assert full.fits and roomy.peak_bytes > full.peak_bytes == full.capacity_bytes
    assert full.peak_allocated_bytes == roomy.peak_allocated_bytes < full.peak_reserved_bytes
    assert sum(full.at_peak.values()) == pytest.approx(full.peak_bytes)


def test_the_chances_of_measured_runs_match_how_many_ran_out(shared, shared_rows, write):
    """The fit sees peaks only, never whether a run failed."""
    rows = [row for row in shared_rows("measured/memory.csv") if row["source"] != "nanotron"]
    for row in rows:
        row |= {"model": str(shared / "models" / row["model"].replace("/", "--")), "notes": ""}
    lines = [",".join(rows[0]), *(",".join(row.values()) for row in rows)]
    answers = roofcast.predict("memory", write("runs.csv", "\n".join(lines)))
    chances = np.array([answer["oom_chance"] for answer in answers])
    ran_out = np.array([row["measured_oom"] == "1" for row in rows])
    assert ran_out[chances <= 0.05].sum() <= 0.01 * ran_out.sum()
    assert ran_out[chances > 0.95].mean() > 0.95
    assert np.mean((chances - ran_out) ** 2) < 0.2 * ran_out.var()


@pytest.mark.parametrize("framework", ["litgpt", "torchtune"])
def test_a_frameworks_own_attention_and_loss_give_its_measured_peaks(
    framework, shared_rows, shared_model
):
    """With nothing recomputed, every copy of a key or an adapter's output counts."""
    rows = [row for row in shared_rows("measured/memory.csv") if row["framework"] == framework]
    rows = [row for row in rows if row["recompute"] == "none" and row["method"] != "qlora"]
    rows = [row for row in rows if row["measured_peak_allocated_gib"]]
    assert len(rows) >= 3
    keys = "framework method lora_rank lora_targets seq_len micro_batch global_batch loss"
    for row in rows:
        job = {key: row[key] for key in keys.split() if row[key]}
        job["compile"] = row["compile"] == "1"
        counted_gib = roofcast.memory(shared_model(row["model"]), **job).peak_tensor_bytes / 2**30
        assert counted_gib == pytest.approx(float(row["measured_peak_allocated_gib"]), rel=0.03)
