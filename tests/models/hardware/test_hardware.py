import numpy as np
import pytest

import roofcast
from roofcast import InputError
from roofcast.models.base.ops import AttentionOp, Moe
from roofcast.models.hardware.devices import catalogue, load_device
from roofcast.models.hardware.price_lists import PriceList
from roofcast.models.hardware.prices import Price
from roofcast.models.hardware.topology import collective_route
from roofcast.models.serving.engines import load_engine


def test_the_catalogue_has_every_sourced_figure(shared_rows):
    rows = shared_rows("hardware/accelerators.csv")
    newer = shared_rows("hardware/accelerators-2026.csv")
    assert [row["id"] for row in rows + newer] == list(catalogue())
    newer = [row | {"plan_default": "0"} for row in newer]  # `plan` takes these only by name.
    rows = rows + newer
    for row in rows:
        device = catalogue()[row["id"]]
        for key, text in row.items():
            if text and key.endswith(("_mib", "_gb_s", "_tflops", "_tops", "_w", "sms", "_node")):
                assert getattr(device, key) == float(text), (device.id, key)
        assert device.plan_default == (row["plan_default"] == "1")
        if (price := PriceList().of(device)) or row not in newer:
            assert (price and price.usd_per_hour) == (float(row["usd_per_hour"] or 0) or None)
        for name in filter(None, [row["id"], *row["driver_names"].split("|")]):
            assert load_device(name) == device


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("H100", "h100-sxm"),
        ("a100", "a100-sxm-80gb"),
        ("RTX 4090", "rtx-4090"),
        ("4090", "rtx-4090"),
    ],
)
def test_short_names(name, expected):
    assert load_device(name).id == expected


def test_a_users_device_may_start_from_a_shipped_one(write):
    device = load_device(write("fast.toml", 'like = "h100"\nbandwidth_gb_s = 6700\n'))
    assert (device.id, device.bandwidth_gb_s, device.sms) == ("fast", 6700, 132)
    assert PriceList().of(device) is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sms = 10", "memory_mib is missing"),
        ('like = "h100"\nbandwith_gb_s = 1', "nearest are bandwidth_gb_s"),
        ('like = "h100"\ntdp_w = -5', "tdp_w is -5"),
        ('like = "h100"\nsms = "many"', "sms is 'many'"),
        ('like = "m4"\nsystem_share = 25', "Give a share"),
        ('like = "h100"\nformat = 2', "Upgrade roofcast"),
        ("sms = ", "not valid TOML"),
    ],
)
def test_a_bad_device_file_is_explained(write, text, message):
    with pytest.raises(InputError, match=f"mine.toml.*{message}"):
        load_device(write("mine.toml", text))


def test_the_gpu_gets_only_part_of_a_unified_memory(write):
    # Metal recommends 154,618.82 MB on an M2 Ultra of 192 GB.
    assert load_device("m2-ultra").memory_bytes == pytest.approx(154_618.82e6)
    smaller = load_device(write("mac.toml", 'like = "m2-ultra"\nmemory_mib = 65536\n'))
    assert smaller.memory_bytes == 48 * 2**30
    spark = load_device("DGX Spark")
    assert spark.memory_bytes < spark.total_bytes == pytest.approx(122_502 * 2**20)


@pytest.mark.parametrize(
    "options", [{"experts_offload_share": 1}, {"gpu_layers": 3}, {"kv_offload_gib": 8}]
)
def test_nothing_is_offloaded_to_a_unified_memory(options):
    job = {"gpu": "strix-halo", "engine": "llama.cpp", "concurrency": 1, "workload": "chat"}
    with pytest.raises(InputError, match="frees nothing on strix-halo"):
        roofcast.simulate("gpt-oss-20b", **job, **options)


def test_training_finds_no_room_in_the_host_of_a_unified_memory():
    job = {"train": "full", "offload": "optimizer", "seq_len": 512}
    assert roofcast.memory("llama-3.2-1b", gpu="rtx-4090", **job).fits
    with pytest.raises(roofcast.InputError, match="one pool"):
        roofcast.memory("llama-3.2-1b", gpu="gb10", **job)


def test_a_users_prices_override_and_may_rent_whole_nodes(write):
    prices = PriceList(write("p.csv", "GPU;USD per hour;gpus;date\nH100;20,50;8;2026-12-01\n"))
    node = prices.of(load_device("h100"))
    assert (node.usd_per_hour, node.gpus, node.date) == (20.5, 8, "2026-12-01")
    assert [node.total_usd_per_hour((2, replicas)) for replicas in (1, 4, 5)] == [20.5, 20.5, 41]
    assert Price(1, gpus=6).rented_gpus((4, 3)) == 18
    assert node.rented_gpus((2, 3), (1, 2)) == 8
    assert prices.of(load_device("l4")) == PriceList().of(load_device("l4"))


@pytest.mark.parametrize(
    ("gpu", "gpus", "link", "gb_s"),
    [
        ("h100", 8, "nvlink", 450),
        ("h100", 16, "network", 8 * 50),  # each ring leaves by its own network card
        ("gb200", 16, "nvlink", 900),
        ("mi300x", 2, "xgmi", 64),  # one of seven point-to-point links
        ("mi300x", 8, "xgmi", 448),
        ("l40s", 2, "pcie", 32),
        ("l40s", 8, "host", 32 / 4),  # four hops between switches share the host
    ],
)
def test_ring_bandwidth_follows_the_wiring(gpu, gpus, link, gb_s):
    assert collective_route(load_device(gpu), gpus) == (link, pytest.approx(gb_s * 1e9))


def test_engine_defaults_follow_the_version_and_the_gpu():
    h100, a100, b200 = map(load_device, ("h100", "a100", "b200"))
    newest, old = load_engine("vllm"), load_engine("vllm", "0.6.1")
    assert [newest.default_limits(d) for d in (h100, a100, b200)] == [
        (1024, 8192),
        (256, 2048),
        (1024, 16384),
    ]
    assert (newest.block_tokens, old.block_tokens) == (64, 16)
    assert old.prefill_first and not newest.prefill_first


@pytest.mark.parametrize(
    ("prefix", "new", "window"), [(0, 9, np.inf), (5, 9, 8), (20, 3, 8), (7, 1, 8)]
)
def test_attention_pairs_equal_a_plain_count(prefix, new, window):
    op = AttentionOp("", "bf16", "bf16", False, 1, new, prefix, 1, 1, 64, 64, window)
    assert op.pairs == sum(min(position + 1, window) for position in range(prefix, prefix + new))


@pytest.mark.parametrize("tokens", [1, 4, 32, 256])
def test_experts_read_match_sampled_routing(tokens):
    rng, used = np.random.default_rng(0), []
    for _ in range(200):
        scores = np.log(rng.exponential(size=128)) + rng.gumbel(size=(tokens, 128))
        used.append(len(np.unique(np.argsort(-scores)[:, :4])))
    assert Moe("", "bf16", tokens, 1, 1, 128, 4).experts_read == pytest.approx(
        np.mean(used), rel=0.05
    )
