"""Plans for the traffic and the latencies of real deployments, and compares the GPUs with theirs.

    python benchmarks/real_deployments.py ../shared [ID ...]

The runs are InferenceX's with separate pools that have a throughput and an id divisible by 7. A
plan gets the run's GPU type, engine and precision, its rate of requests, and its p99 latencies as
targets. With --clients it gets the run's clients in place of their rate, and with --medians its
mean latencies as targets for the median request.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import roofcast

Row = dict[str, str]


def question(run: Row, has_clients: bool, has_medians: bool) -> dict[str, Any]:
    output_tokens = float(run["output_tokens"])
    rate_per_s = float(run["measured_output_tokens_per_s"]) / output_tokens
    tail = "" if has_medians else "_p99"
    return {
        **{name: run[name] for name in ("gpu", "engine", "kv_dtype", "length_spread") if run[name]},
        **({"concurrency": run["concurrency"]} if has_clients else {"rate": rate_per_s}),
        "input_tokens": round(float(run["input_tokens"])),
        "output_tokens": round(output_tokens),
        "ttft": run[f"measured_ttft{tail}_ms"] + "ms",
        "tpot": run[f"measured_tpot{tail}_ms"] + "ms",
        "percentile": 50 if has_medians else 99,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path)
    parser.add_argument("ids", nargs="*")
    parser.add_argument("--clients", action="store_true")
    parser.add_argument("--medians", action="store_true")
    arguments = parser.parse_args()
    shared = arguments.shared.resolve()
    sys.path.insert(0, str(shared))
    decisions = __import__("decisions")
    ratios = []
    for run in decisions.read(shared / "measured" / "designs.csv"):
        is_chosen = run["id"] in arguments.ids if arguments.ids else int(run["id"]) % 7 == 0
        if not (is_chosen and run["source"] == "inferencex-disagg"):
            continue
        if not run["measured_output_tokens_per_s"]:
            continue
        start_s = time.process_time()
        with tempfile.TemporaryDirectory() as folder:
            prices = Path(folder, "prices.csv")  # One of these GPUs has no shipped price.
            prices.write_text(f"gpu,usd_per_hour\n{run['gpu']},1\n")
            model = decisions.checkpoint(run, [shared / "models"], Path(folder))
            asked = question(run, arguments.clients, arguments.medians)
            plan = roofcast.plan(model, **asked, prices=prices, cautious=False, top=1)
        found = plan.message
        ratios.append(plan.options[0].gpus / int(run["gpus"]) if plan.options else float("inf"))
        if plan.options:
            pools = plan.options[0].pools
            layouts = (
                f"{p.replicas} x tp{p.tp} pp{p.pp} ep{p.ep} dp{p.attention_dp}" for p in pools
            )
            found = f"{plan.options[0].gpus:3} ({ratios[-1]:.2f}) as {' + '.join(layouts)}"
        took_s = time.process_time() - start_s
        real = f"{run['id']:>3} {run['engine']:6} {run['gpus']:>2} x {run['gpu']:8}"
        print(f"{real} {took_s:4.1f} CPU-s: {found}", flush=True)
    print(f"In the median, plans need {statistics.median(ratios):.2f} times the real GPUs.")


if __name__ == "__main__":
    main()
