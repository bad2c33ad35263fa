"""An engine's slow CPU kernels slow attention in host memory, but not inside a drive."""

import pytest

import roofcast

CACHE_BYTES = 8 * 4000 * 32 * 2 * 8 * 128 * 2
READING_MS = CACHE_BYTES / (0.8 * 2e9) * 1e3


def attend_in(tier):
    return roofcast.simulate(
        "llama-3.1-8b",
        gpu="h100",
        batching="static",
        input_tokens=4000,
        output_tokens=4,
        requests=8,
        max_batched_tokens=32_000,
        kv_offload_share=1,
        compute_in_tier="attention",
        offload_tier=tier,
        tiers={tier: {"bandwidth_gb_s": 2}},
    )


@pytest.mark.parametrize("tier", ["nvme", "peer", "remote"])
def test_a_tier_with_its_own_processor_attends_as_fast_as_it_reads(tier):
    assert attend_in(tier).tpot_ms["mean"] == pytest.approx(READING_MS, rel=0.02)


def test_the_cpu_is_slower():
    assert attend_in("host").tpot_ms["mean"] > 3 * READING_MS
