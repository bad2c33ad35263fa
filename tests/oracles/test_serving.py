"""Today's commands and sizes against what the engines answered. `make oracles` asks them again."""

import pytest

from oracles.answers import read_answers
from oracles.engines.serving_cases import is_launchable, replicas, router_of, sized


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
    for row in stored("serving", "serving_plans"):
        assert is_launchable(row["case"]), row["case"]
        for replica, (command, answer) in zip(replicas(row["case"]), row["answers"], strict=False):
            assert replica.command == command, "The command has changed. Run `make oracles`."
            assert sized(replica) == answer, f"{command} on {replica.config.device.id}"


def test_what_a_plan_leaves_out_is_refused_by_the_engine_too(stored):
    for row in stored("serving_refusals"):
        ((command, answer),) = row["answers"]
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
