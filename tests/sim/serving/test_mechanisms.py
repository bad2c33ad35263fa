"""Each mechanism alone, against a closed form."""

import pytest

import roofcast
from roofcast.sim.core.events import Environment
from roofcast.sim.core.links import Link, Path

GIB = 2**30
LLAMA = {"model": "llama-3.1-8b", "gpu": "h100"}
TOKEN_BYTES = 32 * 2 * 8 * 128 * 2  # layers, keys and values, heads, their width, bytes


def batch(inputs, outputs, requests=1, **options):
    lengths = {"input_tokens": inputs, "output_tokens": outputs, "requests": requests}
    return roofcast.simulate(**LLAMA | lengths | options)


def most_running(run):
    return round(run.over_time(500).running.max())


def test_transfers_share_a_link_evenly():
    env, link, ends_s = Environment(), Link("wire", 100), {}
    for name, size_bytes in (("short", 100), ("long", 300)):
        path = Path(env, (link, Link(name, 1000)), 0, None)
        path.send(name, size_bytes, lambda name=name: ends_s.update({name: env.now_s}))
    env.run()
    assert ends_s == pytest.approx({"short": 2, "long": 4})


@pytest.mark.parametrize(
    ("allocation", "running"), [("reserved", 8), ("virtual", 32), ("paged", 64)]
)
def test_an_allocation_holds_as_many_as_its_grain_allows(allocation, running):
    """A 2 MiB page holds 1,024 tokens of one layer's keys."""
    options = {"context": 4096, "kv_cache_tokens": 32768, "kv_allocation": allocation}
    assert most_running(batch(100, 400, 64, **options)) == running


def test_a_budget_makes_a_long_context_decode_as_a_short_one():
    cut = batch(30_000, 50, kv_budget_tokens=2000).tpot_ms["mean"]
    assert cut == pytest.approx(batch(2000, 50).tpot_ms["mean"], rel=0.01)
    assert cut == pytest.approx(batch(30_000, 50, kv_read_tokens=2000).tpot_ms["mean"], rel=0.01)
    assert batch(30_000, 50).tpot_ms["mean"] > 1.1 * cut


@pytest.mark.parametrize("pyramid", [1, 0.4])
def test_a_pyramid_keeps_the_mean_budget(pyramid):
    sized = roofcast.memory(**LLAMA, context=100_000, kv_budget_tokens=4096, kv_pyramid=pyramid)
    assert sized.kv_bytes == pytest.approx(4096 * TOKEN_BYTES, rel=1e-3)


def test_prefetching_hides_the_shorter_of_transit_and_compute():
    alone_ms = batch(10, 20).tpot_ms["mean"]
    serial_ms, hidden_ms, squeezed_ms = (
        batch(10, 20, weights_offload_share=0.04, **options).tpot_ms["mean"]
        for options in ({}, {"prefetch_depth": 1}, {"transit_compression": 2})
    )
    transit_ms = serial_ms - alone_ms
    assert 1 < transit_ms / (0.04 * 15.0e9 / 64e6) < 3
    assert hidden_ms == pytest.approx(max(transit_ms, alone_ms), rel=0.04)
    assert squeezed_ms - alone_ms == pytest.approx(transit_ms / 2, rel=0.03)


def test_replicas_contend_for_a_pooled_tier():
    def tpot_ms(replicas):
        tier = {"offload_tier": "remote", "tiers": {"remote": {"link_gb_s": 20}}}
        run = batch(10, 10, replicas, replicas=replicas, weights_offload_share=0.9, **tier)
        return run.tpot_ms["mean"]

    assert tpot_ms(4) == pytest.approx(4 * tpot_ms(1), rel=0.02)


def test_a_step_fetches_only_the_experts_that_it_uses():
    def tpot_ms(requests):
        options = {"model": "mixtral-8x7b", "experts_offload_share": 1, "prefetch_depth": 1}
        return batch(1, 20, requests, expert_skew=0.01, **options).tpot_ms["p50"]

    assert tpot_ms(256) / tpot_ms(1) == pytest.approx(8 / 2, rel=0.05)


def test_a_handover_takes_the_caches_bytes_over_the_link():
    run = batch(20_000, 5, prefill_replicas=1, transfer_gb_s=10)
    assert run.request_time_s["handover"] == pytest.approx(20_000 * TOKEN_BYTES / 8e9, rel=0.01)


def test_with_a_prefill_pool_or_shared_sms_no_gap_holds_a_prompt():
    question = {**LLAMA, "workload": "rag", "rate": 2.5, "requests": 200}
    together, apart, beside = (
        roofcast.simulate(**question, **options).itl_ms["p99"]
        for options in ({}, {"prefill_replicas": 1}, {"prefill_sm_share": 0.6})
    )
    assert apart < beside < together / 3


@pytest.mark.parametrize("acceptance", [0, 0.6, 1])
def test_speculation_gives_the_expected_tokens_for_a_step(acceptance):
    run = batch(10, 2001, draft_tokens=4, acceptance=acceptance, draft_layers=0)
    assert run.steps == pytest.approx(2000 / sum(acceptance**n for n in range(5)), abs=2)


def test_samples_share_their_prompt_and_are_cut():
    options = {"samples": 8, "kv_cache_tokens": 32768}
    whole = batch(8192, 1024, **options)
    assert whole.completed == 1 and whole.peak_kv_share >= 8192 / 32768
    early = batch(8192, 1024, cut_after_tokens=10, **options)
    assert early.samples_cut == 7 and early.e2e_s["mean"] < whole.e2e_s["mean"]
    crowded = batch(8192, 1024, 3, cut_when_full=True, **options)
    assert crowded.samples_cut > 0 and crowded.preemptions == 0


def test_an_adapter_is_fetched_once_at_its_size():
    run = batch(10, 10, 5, adapters=1, adapter_rank=64, concurrency=1)
    widths = (4096 + 6144) + (4096 + 4096) + (4096 + 2 * 14336) + (14336 + 4096)
    assert run.links[0].moved_gib == pytest.approx(32 * 64 * widths * 2 / GIB, rel=0.01)


def test_no_more_adapters_run_at_once_than_there_are_slots():
    table = batch(10, 50, 40, adapters=8, adapter_skew=0, adapter_slots=2).per_request()
    first_s = table.queue_s + table.fetch_s + table.prefill_s
    last_s = first_s + table.decode_s
    running = [table.adapter[(first_s <= time_s) & (time_s < last_s)] for time_s in first_s]
    assert max(adapters.nunique() for adapters in running) == 2
    # Requests for an adapter that has a slot pass those that wait for one.
    assert table.groupby("adapter").queue_s.nunique().max() == 1


def test_slots_keep_the_adapters_that_were_used_last():
    traffic = {"adapters": 4, "adapter_skew": 0, "concurrency": 1}
    table = batch(10, 2, 60, adapter_slots=2, **traffic).per_request()
    recent = []
    for adapter, fetch_s in zip(table.adapter, table.fetch_s, strict=True):
        if len(recent) > 1:  # the slots no longer hold anything from the warm-up
            assert (fetch_s == 0) == (adapter in recent[-2:])
        recent = [other for other in recent if other != adapter] + [adapter]


def test_urgent_requests_pass_the_queue():
    table = batch(500, 50, 200, urgent_share=0.1, max_num_seqs=4).per_request()
    urgent, others = (table.query(f"priority == {rank}").queue_s for rank in (0, 1))
    assert urgent.max() <= others.min()


def test_a_padded_batch_ends_with_its_longest_answer():
    padded, static = (
        batch(100, 200, 8, length_spread=0.9, batching=kind).per_request().e2e_s
        for kind in ("padded", "static")
    )
    assert padded.min() >= static.max() * 0.99 > 3 * static.min()


@pytest.mark.parametrize("adapters", ["a-------", "aab-----", "-abcdefg", "abcdefg-"])
def test_padding_changes_no_batch_of_equal_requests_whichever_have_adapters(write, adapters):
    rows = "".join(f"0,500,20,{name.strip('-')}\n" for name in adapters)
    trace = write("mixed.csv", "arrived_at,input_tokens,output_tokens,adapter\n" + rows)
    padded, static = (
        roofcast.simulate(**LLAMA, trace=trace, kv_cache_tokens=5000, batching=kind).per_request()
        for kind in ("padded", "static")
    )
    assert static.queue_s.max() > 0.1  # the KV cache splits them into two batches
    assert padded.e2e_s.tolist() == static.e2e_s.tolist()


def test_a_swapped_request_is_not_computed_again():
    swapped, redone = (
        batch(4000, 2000, 4, kv_cache_tokens=18_000, preemption=kind)
        for kind in ("swap", "recompute")
    )
    assert swapped.swaps == swapped.preemptions > 0 == redone.swaps
    assert swapped.e2e_s["p99"] < redone.e2e_s["p99"]


def test_attention_ranks_each_hold_their_own_latent_cache():
    layout = {"model": "deepseek-v3", "gpu": "b200", "tp": 8, "ep": 8, "batch": 64, "context": 4096}
    copied, split = (roofcast.memory(**layout, attention_dp=ranks).kv_bytes for ranks in (1, 8))
    assert copied == 8 * split == 64 * 4096 * 61 * 576 * 2
