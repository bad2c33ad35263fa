"""The catalogues of GPUs, models and examples as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..models.base.errors import flag
from ..models.base.units import GIB, plural
from .formatting import dollars, lines, listing, number, paragraph, sections, table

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
    """List the built-in models, or how they run on a GPU."""
    if "fits" in models[0]:
        return _runs_text(models)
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


def _runs_text(models: Entries) -> str:
    """List the models that fit, then those that run with experts on the host, and then the rest."""
    from ..planners.engines.refusals import engine_title
    from ..planners.memory.runnable import PROMPT_TOKENS, TOO_LARGE, USEFUL_CONTEXT

    fitting = [_run_row(model, model) for model in models if model["fits"]]
    offloaded = [_run_row(model, run) for model in models if (run := model["offloaded"])]
    left_out: dict[str, list[str]] = {}
    for model in models:
        if not (model["fits"] or model["offloaded"]):
            left_out.setdefault(model["reason"], []).append(model["name"])
    first = models[0]
    return sections(
        f"On {first['gpus']} x {first['gpu']} with {engine_title(first['engine'])}, "
        f"{plural(len(fitting), 'model')} of {len(models)} fit{'s' * (len(fitting) == 1)}.",
        table(fitting),
        "These run with some layers' experts on the host:" * bool(offloaded),
        table(offloaded),
        *(
            paragraph(
                f"Left out: {', '.join(names)}.",
                "They are too large." if reason == TOO_LARGE else f"{reason.rstrip('.')}.",
            )
            for reason, names in left_out.items()
        ),
        paragraph(
            f"Each has the most accurate type that leaves room for {USEFUL_CONTEXT:,} tokens. A "
            "smaller type is faster and leaves a longer context, but changes the model's answers. "
            f"The speed is the middle estimate for one user, after {PROMPT_TOKENS:,} tokens. For "
            "the command, give `roofcast plan` the model, the GPU, --engine and --weight-dtype; "
            "for int4, name a checkpoint that is stored so."
        ),
    )


def _run_row(model: Mapping[str, Any], run: Mapping[str, Any]) -> dict[str, object]:
    options = run["options"]
    degrees = (f"{flag(key)} {n}" for key in ("tp", "pp", "ep") if (n := options.get(key, 1)) > 1)
    return {
        "model": model["name"],
        "type": run["weight_dtype"],
        "GiB": number(run["weights_bytes"] / GIB, ",.1f"),
        "--n-cpu-moe": options.get("n_cpu_moe"),
        "host GiB": number(run["host_bytes"] / GIB) if run["host_bytes"] else None,
        "context": run["context"],
        "tokens/s": number(run["tokens_per_s"]),
        "layout": " ".join(degrees),
    }
