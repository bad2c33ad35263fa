"""What must hold for any mix of mechanisms."""

import json
import random
from collections import Counter, defaultdict

import numpy as np
import pytest

import roofcast
from roofcast.models.scenarios.serving import scenario_from_options
from roofcast.sim.engine.kv_cache import KVCacheManager
from roofcast.sim.engine.scheduler import Scheduler
from roofcast.sim.metrics.summary import run_scenario

MODELS = ["full", "mixed", "experts", "recurrent"]
# Each mechanism's ways of being on. A mix takes at most one from each list.
MECHANISMS = [
    [{"kv_allocation": "reserved", "context": 600, "kv_cache_tokens": 9000}, {"kv_allocation": "virtual", "block_tokens": 200}, {"block_tokens": 1}],
    [{"shared_prefix_tokens": 100, "prefix_groups": 6}, {"turns": 3, "conversations": 4}, {"shared_prefix_tokens": 70, "turns": 2}],
    [{"eviction": "lfu"}, {"eviction": lambda block: -block.depth}],
    [{"kv_offload_gib": 0.01}, {"tiers": {"remote": {"cache_gib": 0.02, "link_gb_s": 1}, "host": {"cache_gib": 0.005}}}],
    [{"preemption": "swap"}],
    [{"kv_budget_tokens": 150, "kv_pyramid": 0.3}, {"kv_budget_share": 0.4, "kv_pyramid": 0.5}, {"kv_window": 130}],
    [{"kv_read_share": 0.2}, {"kv_read_tokens": 90}, {"kv_dtype": "int4"}],
    [{"weights_offload_share": 0.3}, {"weights_offload_share": 0.08, "prefetch_depth": 2}, {"kv_offload_share": 0.5, "offload_unit": "head", "prefetch_depth": 2}, {"gpu_layers": 5, "compute_in_tier": "weights"}, {"experts_offload_share": 0.5, "kv_offload_share": 0.3, "compute_in_tier": "attention"}],
    [{"offload_tier": "remote"}, {"offload_tier": "nvme", "transit_compression": 3}],
    [{"prefill_replicas": 1}, {"prefill_replicas": 2, "prefill_gpu": "a100", "prefill_max_batched_tokens": 64, "transfer_gb_s": 0.5}, {"prefill_sm_share": 0.4}],
    [{"nano_batches": 3}, {"cuda_graphs": False}],
    [{"draft_tokens": 3, "acceptance": 0.7}, {"draft_tokens": 1, "acceptance": 0.9, "draft_layers": 0}],
    [{"adapters": 5}, {"adapters": 5, "adapter_slots": 2}, {"adapters": 3, "delta_dtype": "int2", "kv_cache_tokens": 6000}],
    [{"samples": 3}, {"samples": 4, "cut_after_tokens": 20}, {"samples": 3, "cut_when_full": True}],
    [{"urgent_share": 0.3}],
    [{"batching": "static"}, {"batching": "padded"}],
    [{"replicas": 3, "router": "prefix_aware"}, {"replicas": 2, "router": "round_robin"}, {"replicas": 2}],
    [{"tp": 2}, {"pp": 2}, {"tp": 4, "ep": 4, "attention_dp": 2}],
    [{"engine": "sglang"}, {"engine": "trtllm"}, {"engine_version": "0.6.1"}],
]  # fmt: skip
LOADS = [{"rate": 20}, {"rate": 400, "burstiness": 0.2}, {"concurrency": 9}, {}]


def random_mix(seed):
    rng = random.Random(seed)
    options = {"gpu": "h100", "input_tokens": 140, "output_tokens": 60, "length_cv": 0.7}
    options |= {"requests": 40, "warm_up": 0, "seed": seed, **rng.choice(LOADS)}
    options |= {"kv_cache_tokens": rng.choice([1500, 3000, 9000])}
    options |= rng.choice([{"max_num_seqs": 6, "max_batched_tokens": 64}, {"max_num_seqs": 48}])
    share = rng.choice([0.15, 0.3, 0.6])
    for ways in MECHANISMS:
        options |= rng.choice(ways) if rng.random() < share else {}
    if "batching" in options:
        options.pop("prefill_sm_share", None)
    model = "experts" if "ep" in options else rng.choice(MODELS)
    # These take much room beside the tokens.
    options["kv_cache_tokens"] *= 5 ** ((model == "recurrent") + ("delta_dtype" in options))
    options["kv_cache_tokens"] *= 2 if "samples" in options else 1
    if model == "recurrent":  # vLLM starts only with room for the state of every sequence
        options["max_num_seqs"] = min(options["max_num_seqs"], 24)
    return model, options


@pytest.fixture
def audit(monkeypatch, python_loop):
    """Counts every KV cache's bytes afresh after each leap, and checks each tier's capacity."""
    held, ends = defaultdict(dict), []
    allocate, free, update = KVCacheManager.allocate, KVCacheManager.free, Scheduler.update
    decoding = defaultdict(dict)

    def allocated(self, sequence, promised_bytes):
        room_bytes = self.free_bytes - promised_bytes
        fetches = allocate(self, sequence, promised_bytes)
        if fetches is not None and self._is_shared:
            assert sum(self.evictable.blocks.values()) <= room_bytes
        if fetches is not None:
            assert sequence.request_id not in held[self]
            held[self][sequence.request_id] = sequence
        return fetches

    def freed(self, sequence, *rest, **named):
        del held[self][sequence.request_id]
        free(self, sequence, *rest, **named)

    def updated(self, steps):
        finished, own, batch = update(self, steps), self.kv_cache, self.decoding
        ends.extend(sequence.request_id for sequence in finished)
        decoding[own][self] = {r: s.clock_offset + batch.clock for r, s in batch.sequences.items()}
        lengths = {r: n for each in decoding[own].values() for r, n in each.items()}
        used = sum(own.held_bytes(s, lengths.get(r, s.length)) for r, s in held[own].items())
        # What several sequences use is held once.
        if prefixes := own.prefixes:
            blocks = Counter(b for s in held[own].values() for b in s.prefix_blocks)
            assert blocks == prefixes.ref_counts
            tokens = sum((n - 1) * prefixes.block_tokens[b] for b, n in blocks.items())
            used -= tokens * int(own.config.state.full_bytes_per_token)
            for tier in prefixes.tiers:
                assert sum(tier.store.blocks.values()) <= tier.capacity_bytes
        if own.adapters:
            adapters = Counter(s.adapter for s in held[own].values())
            assert adapters == own.adapters.ref_counts
            used -= (adapters.total() - len(adapters)) * own.adapters.kv_bytes
        assert used == own.pool.size_bytes - own.free_bytes
        # Only the blocks that prompts have not yet reached can be promised twice.
        unwritten = [
            own.unwritten_bytes(s, s.num_computed_tokens)
            for s in held[own].values()
            if s.num_computed_tokens < s.num_prefill_tokens
        ]
        assert used - sum(unwritten) <= own.pool.size_bytes
        assert own.free_slots >= 0 and self.connector.swap_room_bytes >= 0
        return finished

    monkeypatch.setattr(KVCacheManager, "allocate", allocated)
    monkeypatch.setattr(KVCacheManager, "free", freed)
    monkeypatch.setattr(Scheduler, "update", updated)
    return held, ends


def assert_links_keep_to_their_bandwidth(transfers):
    """Over every stretch of time, what moved wholly inside it is no more than the link carries."""
    by_link = defaultdict(list)
    for transfer in transfers:
        for link in transfer.links:
            by_link[link].append((transfer.end_ps, transfer.start_ps, transfer.size_bytes))
    for link, own in by_link.items():
        ends_ps, starts_ps, sizes = np.array(sorted(own)).T
        for first_ps in starts_ps[:: max(len(own) // 200, 1)]:
            moved = (sizes * (starts_ps >= first_ps)).cumsum()
            room = np.maximum(ends_ps - first_ps, 0) * 1e-12 * link.bytes_per_s
            assert (moved <= room * (1 + 1e-6) + 1).all(), link.name


@pytest.mark.parametrize("seed", range(150))
def test_any_mix_ends_every_request_once_within_its_limits_and_leaps_exactly(seed, models, audit):
    model, options = random_mix(seed)
    scenario, (held, ends) = scenario_from_options({"model": models[model], **options}), audit
    leaping = run_scenario(scenario)
    run = leaping._details.run
    assert sorted(ends) == np.flatnonzero(~run.rejected).tolist()
    assert not any(held.values())
    assert all(own.free_bytes == own.pool.size_bytes for own in held)
    assert_links_keep_to_their_bandwidth(run.transfers)

    stepping = run_scenario(scenario, leap=False)
    assert stepping.leaps == stepping.steps == leaping.steps
    other = stepping._details.run
    for times in ("queued_s", "first_token_s", "finished_s"):
        assert np.array_equal(getattr(run, times), getattr(other, times), equal_nan=True)

    table = leaping.per_request().query("not rejected")
    phases = table[[f"{name}_s" for name in leaping.request_time_s]]
    assert (phases > -1e-9).all().all()
    assert np.allclose(phases.sum(axis=1), table.e2e_s)
    json.dumps(leaping.to_dict(), allow_nan=False)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("mixed", {}),
        ("full", {"kv_budget_tokens": 400, "kv_pyramid": 0.2}),
        ("experts", {"tp": 4, "ep": 4, "attention_dp": 4}),
        ("full", {"draft_tokens": 3, "acceptance": 0.7}),
        ("experts", {"experts_offload_share": 0.02, "prefetch_depth": 1}),
        ("full", {"prefill_replicas": 1, "shared_prefix_tokens": 64, "nano_batches": 2}),
    ],
)
def test_windows_experts_and_speculation_still_leap(models, model, options):
    traffic = {"input_tokens": 80, "output_tokens": 900, "length_spread": 0.5, "requests": 50}
    run = roofcast.simulate(models[model], gpu="h100", rate=5, **traffic, **options)
    assert run.steps > 10 * run.leaps
