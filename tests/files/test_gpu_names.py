"""GPUs and their counts, as clouds list them."""

import pytest

from roofcast import InputError
from roofcast.models.devices import catalogue, load_device
from roofcast.models.prices import PriceList

LISTED = {
    "h100-pcie": ["H100 80GB PCIe", "H100 PCIe 80GB", "H100 (80 GB PCIe)", "H100 80GB HBM2e"],
    "h100-sxm": ["H100 SXM5", "H100 SXM5 80GB", "nvidia-h100-80gb", "HGX H100", "H100_SXM5_80G"],
    "h100-nvl": ["H100 NVL 94GB", "H100 94GB", "H100 PCIe 94GB"],
    "h200-sxm": ["H200 141GB", "NVIDIA H200 SXM5 141GB HBM3e", "H200 Tensor Core GPU"],
    "a100-sxm-40gb": ["A100 40GB SXM4", "A100 (40 GB SXM)", "A100 40G"],
    "a100-sxm-80gb": ["A100 SXM4", "A100 80GB SXM"],
    "a100-pcie-40gb": ["A100 40GB PCIe", "A100 PCI-E 40 GB"],
    "v100-sxm-16gb": ["V100 16GB"],
    "l40s": ["L40S 48GB", "NVIDIA L40S PCIe"],
    "l40": ["L40 48GB"],
    "a10": ["A10 (24 GB PCIe)"],
    "a10g": ["A10G 24GB"],
    "t4": ["nvidia-tesla-t4", "T4 16GB"],
    "b200": ["B200 SXM6 180GB", "B200 192GB"],
    "gh200": ["GH200 (96 GB)"],
    "rtx-4090": ["RTX 4090 24GB"],
    "rtx-6000-ada": ["RTX 6000 Ada 48GB"],
    "rtx-pro-6000-server": ["RTX PRO 6000 Blackwell Server Edition 96GB"],
    "mi300x": ["MI300X 192GB", "AMD Instinct MI300X OAM"],
}


def test_a_listed_name_resolves():
    expected = {name: gpu for gpu, names in LISTED.items() for name in names}
    assert {name: load_device(name).id for name in expected} == expected


def test_every_name_of_the_catalogue_is_its_own_gpus():
    for device in catalogue().values():
        assert all(load_device(name) == device for name in (device.id, *device.names))


@pytest.mark.parametrize(
    "name",
    [
        *("H100 40GB", "H100 NVL 80GB", "H800 PCIe", "H200 80GB", "GH200 144GB", "L40S SXM"),
        *("RTX 4090 48GB", "RTX 3080 12GB", "RTX 4090 Laptop GPU", "RTX 4090 D", "A100 SXM5"),
        *("V100 PCIe 16GB", "Tesla V100-SXM3-32GB", "A100 PCIe", "8x H100", "M2 Max 32GB"),
        *("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "RTX 4070 Ti Super", "H100 PCIe SXM", "80GB", "L4 0GB"),
    ],
)  # fmt: skip
def test_a_name_never_resolves_to_another_gpu(name):
    with pytest.raises(InputError, match="nearest names"):
        load_device(name)


def test_a_refusal_lists_the_chips_own_variants():
    with pytest.raises(InputError, match=r"several GPUs.* a100-pcie-40gb .*, a100-pcie-80gb"):
        load_device("A100 PCIe")


def price_with(write, columns, cells):
    path = write("prices.csv", f"gpu,usd_per_hour,{columns}\nH100 SXM5,24,{cells}\n")
    return PriceList(path).of(load_device("h100"))


@pytest.mark.parametrize("column", ["gpus_per_instance", "GPUs/node", "Accelerators per VM"])
def test_a_nodes_price_rents_the_whole_node(write, column):
    assert price_with(write, column, 8).total_usd_per_hour((1, 8)) == 24


@pytest.mark.parametrize(
    ("columns", "cells"),
    [
        *((name, "8") for name in ("AcceleratorCount", "qty", "cards", "# GPU devices", "n", "#")),
        ("node_size", "8.0"),
        ("instance", "gpu_8x_h100_sxm5"),
        ("machine", "a3-highgpu-8g"),
        ("gpus,gpu_count", ",8"),
        ("gpus,gpus_per_node", "1,8"),
    ],
)
def test_a_column_that_may_count_gpus_is_never_ignored(write, columns, cells):
    with pytest.raises(InputError, match=r"line 2: the column.* gpus"):
        price_with(write, columns, cells)


def test_columns_that_count_other_things_are_ignored(write):
    columns = "vcpu_count,gpu_memory_gb,region,instance,min_hours,gpu_count"
    assert price_with(write, columns, "26,80,us-east-2,p5.4xlarge,24,1").gpus == 1
