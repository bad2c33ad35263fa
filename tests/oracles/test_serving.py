"""Today's commands and sizes against what the engines answered. `make oracles` asks them again."""

import pytest

from oracles.answers import read_answers
from oracles.engines.families_cases import LENGTHS
from oracles.engines.serving_cases import is_launchable, replicas, router_of, sized, without_peer
from roofcast.estimators.memory.kv_pool import kv_pool
from roofcast.models.records.calibration import load_calibration


@pytest.fixture(params=["catalogue", "published"])
def stored(request, tmp_path, monkeypatch):
    """Reads the answers for built-in models, or those for the published configs."""
    is_published = request.param == "published"
    if is_published:
        (tmp_path / "published").symlink_to(request.getfixturevalue("shared") / "models")
        monkeypatch.chdir(tmp_path)

    def read(*names):
        rows = [row for name in names for row in read_answers(name)]
        rows = [row for row in rows if ("/" in row["case"].get("model", "")) == is_published]
        assert rows
        return rows

    return read


def test_each_command_starts_and_resolves_to_what_was_sized(stored):
    for row in stored("serving", "serving_plans", "families"):
        assert is_launchable(row["case"]), row["case"]
        for replica, (command, answer) in zip(replicas(row["case"]), row["answers"], strict=False):
            assert replica.command == command, "The command has changed. Run `make oracles`."
            assert sized(replica) == without_peer(answer), (
                f"{command} on {replica.config.device.id}"
            )


def test_a_request_takes_from_the_pool_what_vllm_gives_it(stored):
    """The oracle builds neither a draft nor one stage of a pipeline."""
    rows = [
        row
        for row in stored("families")
        if row["case"]["engine"] == "vllm" and row["case"].keys().isdisjoint({"pp", "draft_tokens"})
    ]
    assert rows
    for row in rows:
        for replica, (command, answer) in zip(replicas(row["case"]), row["answers"], strict=True):
            pool = kv_pool(replica.config, load_calibration(None))
            pairs = zip(LENGTHS, answer["request_bytes"], strict=True)
            short, long = (pool.prefill_bytes(tokens) / real for tokens, real in pairs)
            # A ring of unpooled tokens is counted for each copy of the recurrent state beside it.
            assert 0.95 < short < 1.11 and 0.95 < long < 1.05, command


def test_every_node_of_a_wide_layout_starts_and_together_they_are_what_was_sized(stored):
    for row in stored("layouts"):
        assert is_launchable(row["case"]), row["case"]
        pools = replicas(row["case"])
        # SGLang's pools are both given the larger of their pages.
        pages = {"block": max(sized(replica)["block"] for replica in pools)}
        for replica, (command, answer, workers) in zip(pools, row["answers"], strict=True):
            assert replica.command == command, "The command has changed. Run `make oracles`."
            assumed = sized(replica) | (pages if "sglang" in command else {})
            if replica.config.draft and replica.config.state.fixed_bytes and "vllm" in command:
                # Draft tokens lengthen the convolution's state, which is not sized.
                assert answer["block"] - assumed["block"] in (0, 64), command
                assumed["block"] = answer["block"]
            assert assumed == without_peer(answer), f"{command} on {replica.config.device.id}"
            # The other nodes differ from the head only in which GPUs they are.
            step = answer.get("node_gpus", 1)
            firsts = range(step, replica.config.gpus, step) if len(replica.commands) > 1 else ()
            assert workers == [{"first_gpu": first} for first in firsts], command


def test_the_pools_of_a_pair_agree_on_what_their_connector_compares(stored):
    pairs = [row for row in stored("layouts") if len(row["answers"]) == 2]
    assert pairs
    for row in pairs:
        keys = ("peer_needs", "block", "bits", "fp8_cache", "drafter")
        decode, prefill = ([answer.get(key) for key in keys] for _, answer, _ in row["answers"])
        assert decode == prefill, row["case"]


def test_what_a_plan_leaves_out_is_refused_by_the_engine_too(stored):
    for row in stored("serving_refusals", "layouts_refusals", "families_refusals"):
        ((command, answer, *_),) = row["answers"]
        assert "refused" in answer and not is_launchable(row["case"]), command


def test_the_routers_take_their_commands_and_reach_every_replica(stored):
    routed = [(row, router_of(row["case"])) for row in stored("serving", "serving_plans")]
    answers = [(router, dict(row["answers"])[router]) for row, router in routed if router]
    assert answers
    for router, answer in answers:
        assert answer.get("host") == "0.0.0.0", answer
        if "$REPLICA_URLS" in router:
            assert (answer["policy"], answer["workers"]) == ("cache_aware", 2)
        else:
            ports = [8998, 8999] if "sglang" in router else [None, None]
            assert (answer["bootstrap_ports"], answer["decoders"]) == (ports, 2)


def test_the_benchmark_takes_each_plans_command_and_aims_at_its_port():
    for row in read_answers("serving_plans"):
        command, answer = row["answers"][-1]
        assert answer.get("port") == 8000, answer
        assert f"--num-prompts {answer['requests']} " in command
