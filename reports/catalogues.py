"""The catalogues as text."""

from typing import Any

from ..models.base.units import GIB
from .formatting import sections, table


def _number(value: float | None, spec: str = ",.0f") -> str:
    return "-" if value is None else format(value, spec)


def examples_text(examples: list[dict[str, Any]]) -> str:
    if len(examples) == 1:
        return str(examples[0]["scenario"]).rstrip()
    return sections(
        table([], [(each["name"], each["summary"]) for each in examples], left=(0, 1)),
        "Run one with `roofcast simulate example:NAME`, `roofcast train example:train-NAME` or\n"
        "`roofcast fleet example:fleet-NAME`. `roofcast examples NAME` prints it.",
    )


def gpus_text(gpus: list[dict[str, Any]]) -> str:
    header = [
        "GPU",
        "GiB",
        "GB/s",
        "FP16 TFLOPS",
        "FP8 TFLOPS",
        "link",
        "W",
        "$/hour",
        "priced",
        "plan",
    ]
    rows = [
        [
            gpu["id"],
            _number(gpu["memory_mib"] / 1024),
            *(_number(gpu[key]) for key in ("bandwidth_gb_s", "fp16_tflops", "fp8_tflops")),
            gpu["link"],
            _number(gpu["tdp_w"]),
            _number(gpu["usd_per_hour"], ".2f"),
            gpu["price_date"] or "",
            "default" * gpu["plan_default"],
        ]
        for gpu in gpus
    ]
    note = "`plan` considers those marked default. Name others with --gpu, or all with --gpu all."
    return sections(table(header, rows, left=(0, 5, 8, 9)), note)


def models_text(models: list[dict[str, Any]]) -> str:
    header = ["model", "parameters", "active", "stored as", "GiB", "context", "Hugging Face id"]
    rows = [
        [
            model["name"],
            *(f"{model[key] / 1e9:,.1f}B" for key in ("parameters", "active_parameters")),
            model["weight_dtype"],
            _number(model["weights_bytes"] / GIB),
            _number(model["context"]),
            model["ids"][0],
        ]
        for model in models
    ]
    return table(header, rows, left=(0, 3, 6))
