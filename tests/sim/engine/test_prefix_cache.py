import gzip
import json

import pytest

import roofcast

SMALL = {"model": "llama-3.2-1b", "gpu": "h100"}


@pytest.fixture(scope="module")
def mooncake(shared):
    return shared / "traces" / "mooncake-conversation.jsonl.gz"


def test_an_unbounded_cache_hits_what_a_plain_count_of_the_hashes_finds(mooncake):
    seen, hit, total = set(), 0, 0
    for line in gzip.decompress(mooncake.read_bytes()).splitlines():
        request = json.loads(line)
        known = sum(block in seen for block in request["hash_ids"])
        hit += min(512 * known, request["input_length"] - 1) // 64 * 64
        total += request["input_length"]
        seen.update(request["hash_ids"])
    run = roofcast.simulate(
        **SMALL, trace=mooncake, concurrency=1, kv_cache_tokens=2**27, scale_memory=64
    )
    assert run.rejected == 0
    assert run.prefix_hit_rate == hit / total


def test_under_lru_the_hit_rate_never_falls_as_the_cache_grows(mooncake):
    question = {**SMALL, "trace": mooncake, "requests": 2500, "concurrency": 1, "scale_memory": 16}
    sizes = [round(130_000 * 1.7**power) for power in range(11)]
    rates = [roofcast.simulate(**question, kv_cache_tokens=n).prefix_hit_rate for n in sizes]
    assert rates == sorted(rates) and rates[-1] > 3 * rates[0]


def documents(write, order, blocks=4):
    """Each request is one whole document of so many blocks."""
    lines = [
        {"timestamp": 1000 * i, "input_length": 512 * blocks, "output_length": 1}
        | {"hash_ids": [blocks * document + block for block in range(blocks)]}
        for i, document in enumerate(order)
    ]
    return write("documents.jsonl", "\n".join(map(json.dumps, lines)))


def test_a_cycle_just_too_long_defeats_lru_but_not_an_eviction_of_ones_own(write):
    trace = documents(write, [0, 1, 2, 3] * 10, blocks=1)
    question = {**SMALL, "trace": trace, "kv_cache_tokens": 3 * 512 + 64}
    # Only the first page of the oldest document is left when its turn comes again.
    assert roofcast.simulate(**question).prefix_hit_rate == 36 * 64 / (40 * 512)
    newest_first = roofcast.simulate(**question, eviction=lambda block: -block.time_s)
    assert newest_first.prefix_hit_rate >= 0.5


def test_lfu_keeps_a_popular_document_through_a_scan(write):
    order = [0, 0, 0] + [n for start in range(1, 40, 4) for n in (*range(start, start + 4), 0)]
    question = {**SMALL, "trace": documents(write, order, blocks=1), "kv_cache_tokens": 1600}
    each = (512 - 64) / (512 * len(order))  # a prompt's last page is always computed
    assert roofcast.simulate(**question).prefix_hit_rate == pytest.approx(2 * each)
    assert roofcast.simulate(**question, eviction="lfu").prefix_hit_rate == pytest.approx(12 * each)


@pytest.mark.parametrize(("tier", "gb_s"), [("host", 64), ("nvme", 7), ("peer", 450)])
def test_a_prefix_that_left_the_gpu_comes_back_at_its_links_speed(write, tier, gb_s):
    question = {**SMALL, "trace": documents(write, [0, 1, 0], blocks=40), "kv_cache_tokens": 20_544}
    run = roofcast.simulate(**question, offload_tier=tier, kv_offload_gib=10)
    last, size_bytes = run.per_request().iloc[-1], 20_480 * 16 * 2 * 8 * 64 * 2
    assert last.cached_tokens == 20_480 - 64 and run.prefix_hit_tiers[tier] > 0.99
    assert last.fetch_s == pytest.approx(size_bytes / (0.8 * gb_s * 1e9), rel=0.02)


def test_a_pooled_tier_serves_a_prefix_to_another_replica(write):
    question = {**SMALL, "trace": documents(write, [0, 0]), "replicas": 2, "router": "round_robin"}
    rates = [
        roofcast.simulate(**question, offload_tier=tier, kv_offload_gib=10).prefix_hit_rate
        for tier in ("host", "remote")
    ]
    assert rates == [0, (2048 - 64) / 4096]


def test_a_later_turn_finds_the_whole_conversation_before_it():
    traffic = {"input_tokens": 100, "output_tokens": 65, "turns": 4, "rate": 2, "requests": 200}
    table = roofcast.simulate(**SMALL, **traffic).per_request()
    assert (table.input_tokens == 100 + 165 * table.turn).all()
    assert (table.cached_tokens == 165 * table.turn // 64 * 64).all() and table.turn.max() == 3


def test_a_prefix_that_a_batch_shares_is_held_once_and_read_faster():
    traffic = {"input_tokens": 8000, "output_tokens": 200, "concurrency": 32, "requests": 64}
    own, shared = (
        roofcast.simulate(**SMALL, **traffic, shared_prefix_tokens=7990, prefix_groups=groups)
        for groups in (10**6, 1)
    )
    assert shared.peak_kv_share < own.peak_kv_share / 10
    assert shared.itl_ms["p50"] < 0.85 * own.itl_ms["p50"]


def test_a_router_of_ones_own_decides_where_requests_go():
    question = {**SMALL, "workload": "chat", "rate": 20, "requests": 200, "replicas": 2}
    run = roofcast.simulate(**question, router=lambda new, loads: int(new.input_tokens > 1000))
    table = run.per_request()
    assert ((table.engine == "replica 1") == (table.input_tokens > 1000)).all()
    with pytest.raises(roofcast.InputError, match="Return an index from 0 to 1"):
        roofcast.simulate(**question, router=lambda new, loads: 2)


PREFIXED = {"input_tokens": 400, "output_tokens": 5, "shared_prefix_tokens": 100, "requests": 8}


@pytest.mark.parametrize("options", [{}, {"adapters": 2, "prefill_replicas": 1}])
def test_an_eviction_rule_sees_whole_pages_in_every_cache(options):
    seen = set()

    def worth(block):
        seen.add(block.tokens)
        return 0

    tiers = {"remote": {"cache_gib": 1}}
    roofcast.simulate(**SMALL, **PREFIXED, **options, block_tokens=64, tiers=tiers, eviction=worth)
    assert seen == {0, 64}


def test_an_eviction_rule_must_return_a_number():
    with pytest.raises(roofcast.InputError, match="eviction returned None"):
        roofcast.simulate(**SMALL, **PREFIXED, eviction=lambda block: None)
