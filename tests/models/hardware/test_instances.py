"""Clouds' instances: the shipped list, and the bill for a deployment on them."""

import itertools

import pytest

import roofcast
from roofcast.models.hardware.bills import ReplicaNeeds, cheapest_rental
from roofcast.models.hardware.devices import load_device
from roofcast.models.hardware.instances import shipped_instances
from roofcast.models.hardware.price_lists import PriceList

GIB = 2**30
SHORT = {"input_tokens": 64, "output_tokens": 8, "requests": 4}


def rental(cloud, gpu, *pools, spot=False):
    device = load_device(gpu)
    found = cheapest_rental(PriceList(clouds=[cloud], spot=spot).choices(device), device, pools)
    return found and (found.units, found.price.instance)


def test_the_shipped_rows_are_those_with_a_date_and_a_licence(shared_rows):
    def cell(text):
        return float(text) if text.replace(".", "").isdecimal() else text or None

    wanted = [
        {key.replace("as_of", "date"): cell(text) for key, text in row.items()}
        for row in shared_rows("hardware/instances.csv")
        if row["cloud"] != "nebius" and (row["cloud"], row["as_of"]) != ("runpod", "2026-07-20")
    ]
    shipped = [each._asdict() for each in shipped_instances()]
    assert len(shipped) == len(wanted) and all(row in shipped for row in wanted)


def test_the_newer_gpus_have_their_sources_prices(shared_rows):
    for row in shared_rows("hardware/accelerators-2026.csv"):
        price = PriceList().of(load_device(row["id"]))
        assert (price and price.usd_per_hour) == (float(row["usd_per_hour"] or 0) or None)


@pytest.mark.parametrize(
    ("cloud", "gpu", "pools", "expected"),
    [
        ("aws", "h100", [(ReplicaNeeds(1, 2), 3)], (3, "p5.4xlarge")),
        ("aws", "h100", [(ReplicaNeeds(1, 2), 8)], (1, "p5.48xlarge")),  # the same price
        ("aws", "h100", [(ReplicaNeeds(2, 4), 1)], (1, "p5.48xlarge")),  # no TP over two machines
        ("aws", "h100", [(ReplicaNeeds(16, 18), 1)], (2, "p5.48xlarge")),
        ("aws", "h100", [(ReplicaNeeds(1, 2), 1)] * 2, (1, "p5.48xlarge")),  # pools need a link
        ("aws", "l40s", [(ReplicaNeeds(1, 2), 1)], (1, "g6e.xlarge")),
        ("aws", "l40s", [(ReplicaNeeds(1, 3), 1)], (1, "g6e.2xlarge")),  # three cores
        ("aws", "l40s", [(ReplicaNeeds(1, 2, 100 * GIB), 1)], (1, "g6e.4xlarge")),
        ("aws", "l40s", [(ReplicaNeeds(1, 2, 2000 * GIB), 1)], None),
        ("lambda", "h100", [(ReplicaNeeds(4, 6), 3)], (3, "4x-h100-sxm")),
        ("azure", "a100-pcie-80gb", [(ReplicaNeeds(8, 10), 1)], None),
        ("runpod", "h100", [(ReplicaNeeds(1, 2), 5)] * 2, None),
    ],
)
def test_the_instance_holds_the_deployment(cloud, gpu, pools, expected):
    assert rental(cloud, gpu, *pools) == expected


def test_the_bill_is_the_least_of_filling_each_type_replica_by_replica():
    device = load_device("l4")
    prices = PriceList(clouds=["aws", "gcp"]).choices(device)
    for gpus, host_gib, replicas in itertools.product((1, 2, 3, 8), (0, 40, 150), (1, 3, 11)):
        needs = ReplicaNeeds(gpus, gpus + 2, host_gib * GIB)
        each = needs.gpus, needs.vcpus, needs.host_bytes
        costs = []
        for price in prices:
            whole = price.gpus, price.vcpus, price.host_memory_gib * GIB
            if all(need <= has for need, has in zip(each, whole, strict=True)):
                machines, free = 0, (0, 0, 0)
                for _ in range(replicas):
                    if any(need > has for need, has in zip(each, free, strict=True)):
                        machines, free = machines + 1, whole
                    free = [has - need for need, has in zip(each, free, strict=True)]
                costs.append(machines * price.usd_per_hour)
        found = cheapest_rental(prices, device, [(needs, replicas)])
        assert found.usd_per_hour == pytest.approx(min(costs), rel=1e-4)


def test_spot_prices_are_taken_only_on_request_and_where_listed():
    def bill(gpu, **asked):
        run = roofcast.simulate("llama-3.1-8b", gpu=gpu, cloud="datacrunch", **SHORT, **asked)
        return run.usd_per_hour, run.spot, " ".join(run.warnings)

    assert bill("b200") == (6.11, False, "")
    assert bill("b200", spot=True)[:2] == (3.055, True)
    usd_per_hour, is_spot, warnings = bill("h100", spot=True)
    assert (usd_per_hour, is_spot) == (3.25, False) and "no spot price for h100-sxm" in warnings


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--gpu h100 --cloud awz", "Use one of: aws, azure,"),
        ("--gpu mi300x --cloud AWS", "l40s, h100-sxm"),
        ("--gpu h100 --cloud aws --spot", "--cloud datacrunch or gcp"),
        ("--gpu h100 --spot", "--cloud datacrunch or gcp"),
        ("--gpu h100 --tp 2 --cloud runpod", "needs 2 GPUs"),
    ],
)
def test_a_refusal_names_the_choices(run, words, message):
    done = run("simulate llama-3.1-8b --workload chat --requests 4", words)
    assert done.status == 2 and message in done.err


def test_a_clouds_instances_are_listed(run):
    listed = run("gpus --cloud gcp --json").json
    assert {each["instance"]: each["spot_usd_per_hour"] for each in listed}[
        "g2-standard-4"
    ] == 0.3106
    assert "p5.48xlarge" in run("gpus --cloud aws").out
