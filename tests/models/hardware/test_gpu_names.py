"""GPUs and their counts, as clouds list them."""

import pytest

from roofcast import InputError
from roofcast.models.hardware.devices import catalogue, load_device, reported_device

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
    "rtx-4060-ti-16gb": ["RTX 4060 Ti 16GB", "4060 Ti"],
    "h200-nvl": ["H200 NVL 141GB", "H200 PCIe"],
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
        *("RTX 3060 8GB", "RTX 4060 Ti 8GB", "RTX 5060 Ti 8 GB", "RTX 3060 Ti", "M4 16GB"),
        *("V100 PCIe 16GB", "Tesla V100-SXM3-32GB", "A100 PCIe", "8x H100", "M2 Max 32GB"),
        *("RTX 4070 Ti Super", "H100 PCIe SXM", "80GB", "L4 0GB"),
    ],
)  # fmt: skip
def test_a_name_never_resolves_to_another_gpu(name):
    with pytest.raises(InputError, match="nearest names"):
        load_device(name)


def test_the_memory_tells_two_cards_of_one_name_apart():
    name = "NVIDIA GeForce RTX 3060"
    assert reported_device(name, 12044).id == reported_device(name, None).id == "rtx-3060"
    assert reported_device(name, 7966) is None
    assert reported_device("Apple M4 Max", 49152).id == "m4-max"


def test_a_refusal_lists_the_chips_own_variants():
    with pytest.raises(InputError, match=r"several GPUs.* a100-pcie-40gb .*, a100-pcie-80gb"):
        load_device("A100 PCIe")


@pytest.mark.parametrize("name", ["Intel A40", "AMD A10", "Apple A10", "H100 Blackwell"])
def test_another_makers_chip_of_the_same_name_is_refused(name):
    with pytest.raises(InputError, match="not in the catalogue"):
        load_device(name)


def test_a_name_may_add_its_own_maker_and_architecture():
    for name, device in (
        ("NVIDIA Hopper H100", "h100-sxm"),
        ("RTX 6000 Ada Lovelace", "rtx-6000-ada"),
    ):
        assert load_device(name).id == device
