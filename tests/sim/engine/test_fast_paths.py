"""The shortcuts for one step or one chunk give what the general cases give."""

from collections import Counter
from copy import copy

import pytest

import roofcast
from roofcast.sim.engine.kv_cache import KVCacheManager
from roofcast.sim.engine.replica import Replica
from roofcast.sim.engine.scheduler import Scheduler

DESIGNS = [
    {"model": "llama-3.1-8b"},
    {"model": "llama-3.1-8b", "kv_cache_tokens": 3000, "draft_tokens": 2, "acceptance": 0.7},
    {"model": "qwen3-30b-a3b", "tp": 2, "ep": 2, "attention_dp": 2},
]


@pytest.fixture(params=DESIGNS)
def simulate(request, python_loop):
    traffic = {"input_tokens": 600, "output_tokens": 50, "length_cv": 0.6, "rate": 15}
    limits = {"gpu": "h100", "requests": 60, "max_batched_tokens": 256}
    return lambda: roofcast.simulate(**request.param, **traffic, **limits)


@pytest.fixture
def after(monkeypatch):
    """Calls `check` after each call of a method. Some check must say that its case arose."""
    arisen = Counter()

    def watch(kind, name, check):
        method = getattr(kind, name)

        def watched(self, *arguments):
            result = method(self, *arguments)
            arisen[bool(check(self, result, *arguments))] += 1
            return result

        monkeypatch.setattr(kind, name, watched)

    yield watch
    assert arisen[True] > 10


def test_a_lone_prompt_goes_on_as_it_would_among_others(simulate, after):
    def check(scheduler, steps):
        chunks = scheduler.chunks
        if scheduler.waiting or len(scheduler.prefilling) != 1 or not chunks or scheduler.blocked:
            return False
        scheduler.chunks = []
        assert scheduler._schedule_prefilling([scheduler._token_budget()] * scheduler._ranks)
        assert (scheduler.chunks, steps) == (chunks, 1)
        return True

    after(Scheduler, "schedule", check)
    simulate()


def test_one_chunk_is_summed_up_as_several_are(simulate, monkeypatch):
    class Several(list):
        """Passes for more than one when first asked, which is when the path is chosen."""

        is_asked = False

        def __len__(self):
            was_asked, self.is_asked = self.is_asked, True
            return super().__len__() if was_asked else 2

    prompts, lone = Replica._prompt_totals, []

    def both_ways(replica):
        fast, chunks = prompts(replica), replica.scheduler.chunks
        replica.scheduler.chunks = Several(chunks)
        assert prompts(replica) == fast
        replica.scheduler.chunks = chunks
        lone.append(len(chunks) == 1)
        return fast

    monkeypatch.setattr(Replica, "_prompt_totals", both_ways)
    simulate()
    assert sum(lone) > 10


def test_one_step_ends_when_a_leap_of_one_would(simulate, monkeypatch):
    """The leap's timer replaces the step's, as it does when a leap is cut short."""
    fast, start_leap = simulate(), Replica._start_leap

    def as_a_leap(replica, *timer):
        start_leap(replica, *timer)
        if replica._steps == 1 and replica._timer:
            replica._end_after(1)

    monkeypatch.setattr(Replica, "_start_leap", as_a_leap)
    assert simulate().to_dict() == fast.to_dict()


def test_the_cache_grows_step_by_step_as_it_does_in_a_leap(simulate, after):
    def check(scheduler, *_):
        batch, steps, singly = copy(scheduler.decoding), 2 + scheduler.step % 40, 0
        for _ in range(steps):
            singly += batch.next_growth_bytes()
            batch.clock += 1
        assert singly == scheduler.decoding.growth_bytes(steps)
        return singly

    after(Scheduler, "schedule", check)
    simulate()


def test_a_plain_sequence_holds_just_its_kv(simulate, after):
    def check(kv_cache, size_bytes, sequence, length):
        assert size_bytes == kv_cache.kv_bytes(sequence, length)
        return kv_cache._is_plain

    after(KVCacheManager, "held_bytes", check)
    simulate()
