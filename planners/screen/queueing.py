"""A queueing model of many pools at once: their tail latencies at a range of loads.

Each array has a row for each pool, and a column for each load. Means follow from Little's law: an
engine that decodes B requests of D steps each starts B / D prompts a step. Tails add three things.

- A prompt waits for those before it, and for a free place in the batch. Each wait is that of an
  M/G/c queue, with Sakasegawa's chance of waiting and an exponential tail.
- A request's decodes are stalled by the prompts that arrive in its life. Their sum is compound
  Poisson, and its quantile comes from the Cornish-Fisher expansion.
- The batch itself varies. A router evens it out, so the more replicas, the less.
"""

from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from ...models.base.ops import FloatOrArray, Floats
from .demand import Demand
from .pacing import Limits
from .steps import StepArrays

# The loads, as shares of the most that an engine holds. They are dense near empty and near full.
_LOADS = 1 / (1 + np.exp(-np.linspace(-9, 4.5, 28)))
_MOST_FEEDBACK = 0.9  # A larger batch is slower and so grows further, but by no more than this.
_LIFE_AVERAGING = (
    0.8  # A request's TPOT averages the batch over its life, which narrows its spread.
)


class LoadCurves(NamedTuple):
    """What one replica of each pool does, at each load."""

    rate_per_s: Floats
    batch: Floats  # The requests that decode in the whole replica.
    mean_tpot_s: Floats
    ttft_s: Floats  # This and the next are at the targets' percentile.
    tpot_s: Floats


class _Means(NamedTuple):
    """One engine at each load. A *round* is the time from one step of its decodes to the next."""

    batch: Floats
    prompts: Floats  # So many stall a round.
    decode_s: Floats  # This is a round with no prompt.
    round_s: Floats
    rate_per_s: Floats
    servers: Floats  # The router shares the load among so many engines.


class _Queue(NamedTuple):
    """The chance that an arrival waits, and the mean wait of one that does."""

    chance: Floats
    mean_s: Floats

    @classmethod
    def of(
        cls,
        busy: Floats,
        servers: Floats,
        service_s: Floats,
        gap_variation: float,
        variation: float,
    ) -> "_Queue":
        residual_s = service_s * (gap_variation + variation) / 2
        return cls(_all_busy(busy, servers), residual_s / (servers * (1 - busy)))

    def wait_s(self, late_share: float) -> Floats:
        """Returns the wait that this share of the arrivals exceeds."""
        return np.asarray(self.mean_s * np.log(np.maximum(self.chance / late_share, 1)))


@dataclass(frozen=True)
class QueueingModel:
    """Pools of one role. `given_replicas` is a column with their sizes, if those are fixed."""

    steps: StepArrays
    limits: Limits
    demand: Demand
    given_replicas: FloatOrArray = 1

    def unloaded_s(self) -> dict[str, Floats]:
        """Returns the latencies of the tail requests on an idle replica, which nothing can beat."""
        requests = self.demand.tail_requests
        context = float(requests.input_tokens[1] + requests.output_tokens[1] / 2)
        step_s = self.steps.step_s(self.limits.replica, 1, context)
        tpot_s = step_s / self._tokens_per_step * (requests.output_tokens[1] > 1)
        ttft_s = self._lone_prefill_s(float(requests.input_tokens[0]))
        return {"ttft": ttft_s[:, 0], "tpot": tpot_s[:, 0]}

    def curves(self) -> LoadCurves:
        """Returns the latencies from an almost idle replica to an almost full one."""
        if self.demand.request.in_pool(self.steps.config).decode_tokens:
            return self._decoding_curves()
        return self._prefilling_curves()

    def capacity_per_s(self, curves: LoadCurves, slack: float) -> Floats:
        """Returns each replica's highest rate at which its latencies are within `slack` of the
        targets. Where no load is, it returns the lightest, and leaves the verdict to a simulation.
        """
        latencies_s = {"ttft": curves.ttft_s, "tpot": curves.tpot_s}
        limits_s = self.demand.targets.limits_s()
        if self.demand.clients:  # They wait for as long as they may; see `needed_replicas`.
            limits_s.pop("ttft", None)
        ratios = np.full_like(curves.rate_per_s, 1e-9)
        for name, limit_s in limits_s.items():
            ratios = np.maximum(ratios, latencies_s[name] / (slack * limit_s))
        excess = np.log(ratios)
        rates = curves.rate_per_s
        # The targets are met up to a point between a load that passes and the next.
        before, after = excess[:, :-1], excess[:, 1:]
        share = np.where(after > 0, before / np.minimum(before - after, -1e-9), 1)
        reached = (rates[:, :-1] + share * np.diff(rates)) * (before <= 0)
        return np.asarray(np.maximum(reached.max(axis=1), rates[:, 0]))

    def needed_replicas(self, curves: LoadCurves, capacity_per_s: Floats) -> Floats:
        """Returns the replicas that the load needs, not rounded.

        By Little's law, clients whose requests just meet both targets send at a known rate.
        """
        demand = self.demand
        if not demand.clients:
            return (demand.rate_per_s or 0) / capacity_per_s
        tpot_s = np.full_like(capacity_per_s, demand.targets.tpot or np.inf)
        if self.steps.config.role != "prefill":
            tpot_s = np.minimum(tpot_s, np.maximum(curves.tpot_s, curves.mean_tpot_s).max(axis=1))
        request_s = (demand.targets.ttft or np.inf) + demand.request.decode_tokens * tpot_s
        return np.asarray(demand.clients / request_s / capacity_per_s)

    @property
    def _tokens_per_step(self) -> float:
        return self.steps.config.mechanisms.generation.tokens_per_step

    @property
    def _decode_steps(self) -> float:
        return max(self.demand.request.decode_tokens / self._tokens_per_step, 1)

    @property
    def _shares_steps(self) -> bool:
        """Whether decodes run in the steps that have prompts, and do not wait for them."""
        return not self.steps.config.engine.prefill_first

    @property
    def _ranks(self) -> Floats:
        return np.asarray(self.steps.ranks[self.limits.replica])

    @property
    def _engines(self) -> Floats:
        return np.asarray(self.steps.engines[self.limits.replica])

    def _servers(self, engine_rate_per_s: Floats, batch: FloatOrArray) -> Floats:
        """Returns the engines among which the router shares the load."""
        demand = self.demand
        servers = self.given_replicas * self._engines * np.ones_like(engine_rate_per_s)
        if demand.rate_per_s:
            return np.maximum(demand.rate_per_s / engine_rate_per_s, self._engines)
        if demand.clients:
            return np.maximum(demand.clients / np.maximum(batch, 1), self._engines)
        return servers

    def _room(self, decodes: FloatOrArray = 0) -> Floats:
        """Returns the most prompt tokens of one rank's step, beside these decodes."""
        config = self.steps.config
        room = np.maximum(self.limits.tokens - decodes / self._ranks * config.decode_query_len, 1)
        whole = 0 if config.engine.chunked else self.demand.long_prompts.max()
        return np.asarray(np.maximum(room, whole))

    def _step_s(
        self, decodes: FloatOrArray, tokens: FloatOrArray = 0, busy_ranks: FloatOrArray = 1
    ) -> Floats:
        """Returns a step of mean requests, with so many prompt tokens on each busy rank."""
        request = self.demand.request
        chunk = np.minimum(tokens, request.prefill_tokens)
        return self.steps.step_s(
            self.limits.replica,
            decodes,
            request.decode_context,
            prompt_tokens=tokens,
            chunk_tokens=chunk,
            prefix=np.maximum(request.prefill_context - chunk / 2, 0),
            prompts=tokens / request.prefill_tokens,
            busy_ranks=busy_ranks,
            graph_tokens=self.limits.graph_tokens,
        )

    def _lone_prefill_s(self, tokens: FloatOrArray) -> Floats:
        """Returns the time to the first token of such prompts on an idle replica."""
        rows = self.limits.replica
        chunks = np.ceil(tokens / self._room()) if self.steps.config.engine.chunked else 1
        chunk = tokens / chunks
        step_s = self.steps.step_s(
            rows,
            prompt_tokens=chunk,
            chunk_tokens=chunk,
            prefix=(tokens - chunk) / 2,
            prompts=1 / chunks,
            # The front end's time has the tokenising: see `StepCosts.outside_steps`.
            is_tokenised=not self.steps.config.mechanisms.cache.prefix_caching,
        )
        return np.asarray(chunks * step_s + self.steps.front_end_s(rows, tokens))

    def _prefilling_curves(self) -> LoadCurves:
        demand = self.demand
        prompt = demand.request.prefill_tokens
        room = np.minimum(self._room(), self.limits.sequences * prompt)
        service_s = self._step_s(0, room, self._ranks) * prompt / room
        rate_per_s = _LOADS * self._ranks / service_s
        servers = self._servers(rate_per_s, 0) * self._ranks
        queue = _Queue.of(_LOADS, servers, service_s, demand.gap_variation, demand.prompt_variation)
        # Ranks step together, so a prompt also waits for the step that is running on another.
        lone_s = self._step_s(0, np.minimum(room, prompt))
        running_s = lone_s * np.minimum(rate_per_s * lone_s, 1) * (self._ranks > 1)
        ttft_s = self._ttft_s([queue], 0, room) + running_s
        nothing = np.zeros_like(ttft_s)
        return LoadCurves(rate_per_s * self._engines, nothing, nothing, ttft_s, nothing)

    def _decoding_curves(self) -> LoadCurves:
        demand = self.demand
        means = self._means()
        places = means.servers * self.limits.batch
        filled = means.batch / self.limits.batch
        variations = demand.gap_variation, demand.output_variation
        for_place = _Queue.of(filled, places, self._decode_steps * means.round_s, *variations)
        if self.steps.config.role == "decode":
            ttft_s = self._ttft_s([for_place], 0, self._room())
            tail_s = means.round_s + self._crowding_s(means)
        else:
            ttft_s, tail_s = self._tails_with_prompts_s(means, for_place)
        return LoadCurves(
            means.rate_per_s * self._engines,
            means.batch * self._engines,
            means.round_s / self._tokens_per_step,
            ttft_s,
            tail_s / self._tokens_per_step,
        )

    def _means(self) -> _Means:
        config = self.steps.config
        ranks = self._ranks
        prompt = self.demand.request.in_pool(config).prefill_tokens
        most = self.limits.batch
        if self._shares_steps and config.engine.chunked:  # All take from one token budget.
            tokens_per_decode = config.decode_query_len + prompt / self._decode_steps
            most = np.minimum(most, ranks * self.limits.tokens / tokens_per_decode)
        batch = _LOADS * most
        stalling = prompts = batch / self._decode_steps
        decodes = np.maximum(batch, 1)
        round_s = decode_s = self._step_s(decodes)
        if prompt:  # Prompts arrive at random and run as soon as they can, so most steps have none.
            beside = decodes * self._shares_steps
            room = self._room(beside)
            chunk = np.minimum(prompt, room)
            chunks = prompts * prompt / chunk
            all_tokens = np.minimum(chunk * chunks / -np.expm1(-chunks), ranks * room)
            tokens = np.maximum(chunk, all_tokens / ranks)
            step_s = self._step_s(beside, tokens, all_tokens / tokens)
            prompt_steps = prompts * prompt / all_tokens
            # Every batch in a pipeline queues behind one that has a prompt, unless it has one too.
            unstalled = np.maximum(1 - prompt_steps, 0) ** (self._engines / 2)
            convoy = 1 + (self._engines - 1) * unstalled
            stall_s = np.maximum(step_s - decode_s * self._shares_steps, 0)
            round_s = decode_s + stall_s * prompt_steps * convoy
            # A router sends a prompt to a busy replica only when none is idle.
            held = np.minimum(batch + prompt_steps * step_s / round_s, 1)
            share = _all_busy(held, self._servers(prompts / round_s, batch)) / held
            round_s = decode_s + share * (round_s - decode_s)
            stalling = prompts * convoy * share
        rate_per_s = prompts / round_s
        servers = self._servers(rate_per_s, batch)
        return _Means(batch, stalling, decode_s, round_s, rate_per_s, servers)

    def _crowding_s(self, means: _Means) -> Floats:
        """Returns what the largest batch that a request at the percentile lives in adds to a round.

        The clients of a closed loop are always as many.
        """
        demand = self.demand
        if demand.clients:
            return np.zeros_like(means.round_s)
        feedback = np.gradient(np.log(means.round_s), np.log(_LOADS), axis=1)
        variance = means.batch / means.servers * (1 + demand.gap_variation) / 2
        deviation = np.sqrt(variance / (1 - feedback.clip(0, _MOST_FEEDBACK)))
        excess = _LIFE_AVERAGING * max(_score(demand.late_share), 0) * deviation
        high = np.minimum(np.maximum(means.batch, 1) + excess, self.limits.batch)
        return np.asarray(np.maximum(self._step_s(high) / means.decode_s - 1, 0) * means.round_s)

    def _tails_with_prompts_s(self, means: _Means, for_place: _Queue) -> tuple[Floats, Floats]:
        """Returns the tails of the TTFT and of a round, where prompts run on the same replicas."""
        demand = self.demand
        ranks = self._ranks
        beside = np.maximum(means.batch, 1) * self._shares_steps
        room = self._room(beside)
        full_s = self._step_s(beside, room, ranks)
        service_s = full_s * demand.request.prefill_tokens / room
        # A router sees a replica's prompts only where its batch is small.
        servers = ranks * (1 + (means.servers - 1) / (1 + means.batch))
        busy = np.minimum(means.rate_per_s * service_s / ranks, _LOADS[-1])
        variations = demand.gap_variation, demand.prompt_variation
        for_prefill = _Queue.of(busy, servers, service_s, *variations)
        slowed_s = np.maximum(full_s - self._step_s(0, room, ranks), 0)
        # An arrival also misses the step that is running, and any that is already scheduled.
        missed_steps = (0.5 + self.steps.config.engine.lookahead_steps) * np.minimum(means.batch, 1)
        ttft_s = self._ttft_s([for_place, for_prefill], slowed_s, room)
        ttft_s += missed_steps * means.decode_s

        tail_s = means.decode_s
        if not demand.is_lockstep:  # The two causes of a slow round are taken to be independent.
            stalls_s = self._stalls_s(means)
            excess_s = np.hypot(np.maximum(stalls_s, 0), self._crowding_s(means))
            tail_s = np.maximum(means.round_s + excess_s + np.minimum(stalls_s, 0), tail_s)
        return ttft_s, np.minimum(tail_s, full_s) if self._shares_steps else tail_s

    def _ttft_s(self, queues: list[_Queue], slowed_s: FloatOrArray, room: Floats) -> Floats:
        """Returns the tail over the classes of prompts, each of whose chunks is `slowed_s`."""
        demand = self.demand
        lengths = demand.long_prompts * (self.steps.config.role != "decode")
        lone_s = self._lone_prefill_s(np.maximum(lengths, 1)) * (lengths > 0)
        classes_s = [
            lone_s[:, [place]]
            + np.ceil(tokens / room) * slowed_s
            + sum(queue.wait_s(demand.late_share / share) for queue in queues)
            for place, (tokens, share) in enumerate(zip(lengths, demand.class_shares, strict=True))
        ]
        return np.asarray(np.max(classes_s, axis=0))

    def _stalls_s(self, means: _Means) -> Floats:
        """Returns by how much a round's stalls exceed their mean, for a request at the percentile.

        More prompts arrive while one stalls the batch, unless a router sends them elsewhere.
        """
        demand = self.demand
        stall_s = means.round_s - means.decode_s
        prompt_s = stall_s / means.prompts
        gain = 1 if demand.clients else 1 / (1 - stall_s / means.round_s / np.sqrt(means.servers))
        variation = demand.gap_variation + demand.prompt_variation
        classes_s = []
        for tokens, share in zip(demand.short_outputs, demand.class_shares, strict=True):
            steps = max(tokens / self._tokens_per_step, 1)
            late_share = demand.late_share / share
            score = _score(late_share)
            met = means.prompts * steps
            excess = score * np.sqrt(met * variation) * gain
            excess += (score**2 - 1) / 6 * demand.prompt_skew * gain**2
            is_rare = -np.expm1(-met) < late_share  # Too few requests meet any prompt at all.
            classes_s.append(np.where(is_rare, -stall_s, excess * prompt_s / steps))
        return np.asarray(np.max(classes_s, axis=0))


def _all_busy(busy: Floats, servers: Floats) -> Floats:
    """Returns Sakasegawa's chance that an arrival finds no server idle. It is never quite 0."""
    return np.asarray(np.maximum(busy ** (np.sqrt(2 * (servers + 1)) - 1), 1e-12))


def _score(late_share: float) -> float:
    """Returns the standard normal value that is exceeded with this chance."""
    return -NormalDist().inv_cdf(min(late_share, 0.99))
