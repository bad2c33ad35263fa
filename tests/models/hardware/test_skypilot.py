"""SkyPilot's catalogues, as each cloud writes them."""

import pytest

from roofcast import InputError
from roofcast.models.hardware.devices import load_device
from roofcast.models.hardware.price_lists import PriceList

HEADER = (
    "InstanceType,AcceleratorName,AcceleratorCount,vCPUs,MemoryGiB,Price,SpotPrice,Region,GpuInfo\n"
)


def read(write, *rows, **asked):
    return PriceList(write("acme/vms.csv", HEADER + "\n".join(rows)), **asked)


def test_a_real_catalogue_has_the_instances_that_the_shared_table_took_from_it(shared, shared_rows):
    found = PriceList(shared / "samples" / "skypilot-vms.csv", clouds=["nebius"])
    keys = ("gpus", "vcpus", "host_memory_gib", "usd_per_hour", "spot_usd_per_hour")
    read = {
        (e.cloud, e.instance, e.region, e.gpu): [getattr(e, key) for key in keys]
        for e in found.instances
    }
    rows = [row for row in shared_rows("hardware/instances.csv") if row["cloud"] == "nebius"]
    assert rows and not found.notes
    for row in rows:
        name = tuple(row[key] for key in ("cloud", "instance", "region", "gpu"))
        assert read[name] == [float(row[key]) for key in keys]


@pytest.mark.parametrize(
    ("instance", "name", "info", "gpu", "is_guessed"),
    [
        ("1A100.22V", "A100-80GB", "", "a100-sxm-80gb", False),
        ("1x_A100-80GB_SECURE", "A100-80GB", "{'Name': 'A100 PCIe'}", "a100-pcie-80gb", False),
        ("1x_A100-80GB-SXM_SECURE", "A100-80GB-SXM", "", "a100-sxm-80gb", False),
        ("Standard_NC40ads_H100_v5", "H100", "", "h100-nvl", False),
        ("gpu_1x_h100_pcie", "H100", "", "h100-pcie", False),
        ("gpu_1x_h100_sxm5", "H100", "", "h100-sxm", False),
        ("gpu_1x_a100_sxm4", "A100", "", "a100-sxm-40gb", False),
        ("x", "H100-NVL", "", "h100-nvl", False),
        ("x", "H100-NVLINK", "", "h100-sxm", False),
        ("x", "RTX-PRO-6000", "", "rtx-pro-6000-server", False),
        ("x", "RTX6000-Ada", "", "rtx-6000-ada", False),
        ("x", "RTX4090", "", "rtx-4090", False),
        ("x", "A10", "", "a10", False),
        ("x", "V100", "", "v100-sxm-16gb", False),
        ("x", "H100", "", "h100-pcie", True),
        ("x", "A100", "", "a100-pcie-40gb", True),
        ("x", "A100-80GB", "", "a100-pcie-80gb", True),
        ("x", "H200", "", "h200-nvl", True),
    ],
)
def test_an_accelerator_is_settled_or_reported(write, instance, name, info, gpu, is_guessed):
    found = read(write, f'{instance},{name},1.0,8,64,2,,here,"{info}"')
    assert found.gpus == [gpu] and found.instances[0].cloud == "acme"
    assert any(f"as {gpu}" in note for note in found.notes) == is_guessed


def test_a_known_cloud_settles_its_newer_types(write):
    found = read(
        write, "p5en.48xlarge,H200,8,192,2048,63,,a,", "p5e.48xlarge,H200,8,192,2048,50,,a,"
    )
    assert found.gpus == ["h200-sxm"] and not found.notes


def test_what_cannot_be_planned_is_counted(write):
    found = read(
        write,
        "cpu,,,4,16,0.1,,a,",
        "quadro,RTX6000,1,14,46,0.5,,a,",
        *(f"old,K80,1,6,56,0.9,,{region}," for region in "ab"),
        "part,L4,0.125,2,8,0.2,,a,",
        "whole,L4,1,4,16,0.8,,a,",
    )
    assert [each.instance for each in found.instances] == ["whole"]
    assert "2 instance types" in found.notes[0] and "K80, RTX6000" in found.notes[0]
    assert "1 instance type with a fraction" in found.notes[1]


def test_each_kind_of_price_has_its_own_cheapest_region(write):
    rows = ("a,L4,1,4,16,0.8,0.5,east,", "a,L4,1,4,16,0.9,0.3,west,", "a,L4,1,4,16,,0.4,north,")
    rows += ("b,L4,1,8,32,1.0,1.0,east,", "c,L4,1,16,64,1.5,0,east,", "d,L4,2,16,64,,0.7,east,")

    def prices(spot):
        choices = read(write, *rows, spot=spot).choices(load_device("l4"))
        return [(e.instance, e.usd_per_hour, e.region, e.spot) for e in choices]

    on_demand = [("b", 1.0, "east", False), ("c", 1.5, "east", False)]
    assert prices(False) == [("a", 0.8, "east", False), *on_demand]
    assert prices(True) == [("a", 0.3, "west", True), *on_demand, ("d", 0.7, "east", True)]


def test_googles_gpus_are_added_to_their_machines(write):
    rows = ("a2-highgpu-2g,,,24,170,1.5,0.7,us,", ",A100,2,,,5.8,3.0,us,A100", ",A100,2,,,1,1,eu,")
    (found,) = read(write, *rows, ",tpu-v4-8,1,,,12,3,us,").instances
    assert found[1:7] == ("a100-sxm-40gb", 2, "a2-highgpu-2g", 24, 170, "us")
    assert (found.usd_per_hour, found.spot_usd_per_hour) == (7.3, 3.7)


def test_a_catalogue_replaces_the_shipped_cloud_of_its_name(write):
    path = write("aws/vms.csv", HEADER + "p5.4xlarge,H100,1,16,256,5,2,us-west-2,")
    choices = PriceList(path, clouds=["aws", "runpod"]).choices(load_device("h100"))
    assert [(each.cloud, each.usd_per_hour) for each in choices] == [("aws", 5), ("runpod", 3.29)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("a,L4,,4,16,1,,x,", "line 2: L4 has no AcceleratorCount"),
        ("a,L4,1,4,16,-1,,x,", "line 2: Price is -1"),
        ("a,L4,1,4,16,free,,x,", "line 2: Price is 'free'"),
        ("a,K80,1,4,16,1,,x,", "prices no instance.*K80"),
    ],
)
def test_a_bad_row_is_named(write, row, message):
    with pytest.raises(InputError, match=message):
        read(write, row)
