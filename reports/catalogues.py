"""The catalogues of GPUs, models and examples as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..models.base.units import GIB
from .formatting import dollars, lines, listing, number, sections, table

Entries = Sequence[Mapping[str, Any]]  # as `--json` prints them


def examples_text(examples: Entries) -> str:
    """List the examples, or print the scenario if there is just one."""
    if len(examples) == 1:
        return str(examples[0]["scenario"]).rstrip()
    return sections(
        listing((each["name"], each["summary"]) for each in examples),
        "Run one with `roofcast simulate example:NAME`, `roofcast train example:train-NAME` or\n"
        "`roofcast fleet example:fleet-NAME`. `roofcast examples NAME` prints it.",
    )


def gpus_text(gpus: Entries) -> str:
    """List the GPUs, with their datasheet figures and prices, or else a cloud's instances."""
    if gpus and "instance" in gpus[0]:
        return _instances_text(gpus)
    rows = (
        {
            "GPU": gpu["id"],
            "on a GPU": gpu.get("slices"),
            "GiB": number(gpu["memory_mib"] / 1024),
            "GB/s": number(gpu["bandwidth_gb_s"]),
            "FP16 TFLOPS": number(gpu["fp16_tflops"]),
            "FP8 TFLOPS": number(gpu["fp8_tflops"]),
            "link": gpu["link"],
            "W": number(gpu["tdp_w"]),
            "$/hour": number(gpu["usd_per_hour"], ".2f"),
            "priced": gpu["price_date"] or "",
            "plan": "default" if gpu["plan_default"] else "",
        }
        for gpu in gpus
    )
    note = "`plan` considers those marked default. Name others with --gpu, or all with --gpu all."
    more = "--cloud NAME lists a cloud's instances, and --mig the GPUs' MIG slices."
    if gpus and "slices" in gpus[0]:
        note, more = "Name a slice with --gpu. Its price is its share of the whole GPU's.", ""
    return sections(table(rows), lines(note, more))


def _instances_text(instances: Entries) -> str:
    rows = (
        {
            "cloud": each["cloud"],
            "instance": each["instance"],
            "GPUs": f"{each['gpus']} x {each['gpu']}",
            "vCPUs": each["vcpus"],
            "host GiB": each["host_memory_gib"],
            "$/hour": dollars(each["usd_per_hour"]),
            "spot": each["spot_usd_per_hour"] and dollars(each["spot_usd_per_hour"]),
            "region": each["region"],
            "priced": each["date"],
        }
        for each in instances
    )
    return sections(table(rows), "These are list prices, for the whole instance.")


def models_text(models: Entries) -> str:
    """List the built-in models."""
    return table(
        {
            "model": model["name"],
            "parameters": f"{model['parameters'] / 1e9:,.1f}B",
            "active": f"{model['active_parameters'] / 1e9:,.1f}B",
            "stored as": model["weight_dtype"],
            "GiB": number(model["weights_bytes"] / GIB),
            "context": model["context"],
            "Hugging Face id": model["ids"][0],
        }
        for model in models
    )
