import itertools

import pytest

import roofcast

FILE = """
workload = "chat"
ttft = "2s"

[[services]]
name = "large"
model = "llama-3.1-70b"
rate = 3
tp = 4

[[services]]
name = "small"
model = "llama-3.1-8b"
rate = 12
tp = 1
spare = 1
"""


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("allocation") / "services.toml").write_text(FILE)
    return path


def test_the_choice_is_the_best_of_all_and_its_fleet_meets_the_targets(file, tmp_path):
    pool = {"h100-sxm": 5, "a100-sxm-80gb": 8}
    found = roofcast.allocate(file, available=pool, save=tmp_path / "fleet.toml")
    fixed = {"workload": "chat", "ttft": "2s", "top": 1, "savings": False}
    asked = [
        {"model": "llama-3.1-70b", "rate": 3, "tp": 4},
        {"model": "llama-3.1-8b", "rate": 12, "tp": 1, "spare": 1, "seed": 1},
    ]
    needs = [
        {gpu: roofcast.plan(gpu=gpu, **own, **fixed).options[0].gpus for gpu in pool}
        for own in asked
    ]
    assert [service.gpus_by_type for service in found.services] == needs
    totals = [
        needs[0][a] + needs[1][b]
        for a, b in itertools.product(pool, pool)
        if all(needs[0][a] * (a == g) + needs[1][b] * (b == g) <= pool[g] for g in pool)
    ]
    assert sum(each.used_gpus for each in found.pool) == min(totals)
    assert len({service.gpu for service in found.services}) == 2
    fleet = roofcast.fleet(tmp_path / "fleet.toml")
    assert fleet.meets_targets and fleet.gpus == min(totals)
    assert fleet.services[0].ttft_ms == pytest.approx(found.services[0].ttft_ms, rel=0.02)
    assert all(service.node_commands[0] in str(found) for service in found.services)
    assert "usd" not in str(found.to_dict()) and list(found.to_frame().name) == ["large", "small"]


def test_the_gpus_that_are_short_are_just_enough(file, run, tmp_path):
    done = run("allocate", file, "--available h100=3 --json --save", tmp_path / "fleet.toml")
    (short,) = done.json["shortfalls"]
    assert (done.status, short["name"], short["gpu"]) == (1, "large", "h100-sxm")
    assert not (tmp_path / "fleet.toml").exists()
    enough = 3 + short["missing_gpus"]
    less = run("allocate", file, f"--available h100={enough - 1}")
    assert less.status == 1 and "short of 1 x h100-sxm" in less.out
    found = roofcast.allocate(file, available={"h100": enough})
    places = [(*e.nodes, gpu) for s in found.services for e in s.placement for gpu in e.node_gpus]
    assert sorted(places) == [divmod(number, 8) for number in range(enough)]


def test_an_owned_gpu_needs_no_price_and_a_target_out_of_reach_is_named(run, write):
    table = '[[services]]\nname = "{}"\nttft = "{}"\n'
    top = 'model = "llama-3.2-1b"\nworkload = "chat"\nrate = 1\ntp = 1\n'
    path = write("s.toml", top + table.format("easy", "5s") + table.format("hard", "1ms"))
    done = run("allocate", path, "--available mi210=2")
    text = " ".join(done.out.split())
    assert done.status == 1 and "hard meets its targets on no number" in text
    assert "1 of 2 x mi210" in text and "TTFT of 1 ms is out of reach" in text


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("rate = 3", "", "large: has no load"),
        ('ttft = "2s"', "", "large: has no target"),
        ("tp = 4", "replicas = 2", "replicas is not an option"),
        ("tp = 4", 'gpu = "l4"', "--available l4=N"),
        ("tp = 4", "tp = 7", "--tp 7"),
        ('"small"', '"large"', "two services"),
        ("llama-3.1-8b", "lama", "small: "),
    ],
)
def test_a_fault_names_its_service_before_any_search(run, write, old, new, message):
    done = run("allocate", write("s.toml", FILE.replace(old, new)), "--available h100=8")
    assert done.status == 2 and message in done.err


def test_plan_points_to_allocate(file, run):
    assert "roofcast allocate" in run("plan", file, "--available h100=8").err


def test_separate_pools_that_were_sized_for_one_node_stay_in_one(write):
    service = 'name = "a"\nmodel = "llama-3.1-70b"\nworkload = "chat"\nrate = 20\n'
    path = write("s.toml", f'ttft = "2s"\ntpot = "60ms"\n[[services]]\n{service}')
    (placed,) = roofcast.allocate(path, available={"b200": 9}).services
    assert placed.prefill_replicas and placed.gpus < 9
    assert {node for replica in placed.placement for node in replica.nodes} == {0}
