"""A price for several GPUs is never taken for one GPU's."""

import csv

import pytest

from roofcast import InputError
from roofcast.models.hardware.devices import load_device
from roofcast.models.hardware.price_lists import PriceList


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
        *((name, "8") for name in ("gpus_per_hour", "gpus_priced", "Anzahl", "bundle")),
        *(("notes", text) for text in ("8 x NVIDIA H100", "8-GPU node", "BM.GPU.H100.8")),
        ("instance", "p5.48xlarge"),
        ("unit", "node"),
        ("gpu_count", "eight"),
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
    assert price_with(write, "id,term_days,notes", "2,8,H100-80GB").gpus == 1


def test_no_real_node_of_eight_passes_for_one_gpu(write, shared):
    with open(shared / "hardware" / "instances.csv") as file:
        nodes = [row for row in csv.DictReader(file) if row["gpus"] == "8" and row["usd_per_hour"]]
    assert nodes
    for node in nodes:
        cells = ",".join(node[key] for key in ("gpu", "usd_per_hour", "instance"))
        with pytest.raises(InputError, match="column gpus"):
            PriceList(write("prices.csv", f"gpu,usd_per_hour,instance\n{cells}"))
