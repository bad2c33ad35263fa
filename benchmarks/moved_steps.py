"""Moves whole decode steps between GPUs that served the same load, as `--to-gpu` does.

    python benchmarks/moved_steps.py ../shared

No real traces of those runs exist. So each step is written as a CUDA graph of named kernels with no
shapes, which lasts the measured time per token and is divided as `estimate` divides it. The
kernels' constants have seen NVIDIA's GPUs, but no serving run. docs/replay.md quotes the table.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas

import roofcast

_SAME = [
    "model",
    "tp",
    "ep",
    "engine",
    "weight_dtype",
    "load",
    "concurrency",
    "input_tokens",
    "output_tokens",
]
_ONCE = ("embedding", "output", "gather_logits", "sampling")
_NAMED_TYPES = {"fp8": "e4m3", "nvfp4": "e2m1", "mxfp4": "bf16"}


def measured_pairs(shared: Path) -> pandas.DataFrame:
    """Returns a load that is mostly decode for each model, engine and ordered pair of GPUs."""
    runs = pandas.read_csv(shared / "measured" / "serving.csv").query(
        "source == 'inferencex' and measured_tpot_ms > 0 and pp == 1 and concurrency <= 64 "
        "and output_tokens >= 0.9 * input_tokens"
    )
    pairs = runs.merge(runs, on=_SAME, suffixes=("", "_target")).query("gpu != gpu_target")
    pairs = pairs.assign(differ=pairs.engine_version != pairs.engine_version_target)
    pairs = pairs.sample(frac=1, random_state=0).sort_values("differ", kind="stable")
    return pairs.groupby(["model", "engine", "gpu", "gpu_target"]).head(1)


def _kernels(run: Any, config: Path) -> Iterator[tuple[str, float]]:
    """Yields the name and the microseconds of each kernel of a run's step."""
    sizes = json.loads(config.read_text())
    estimate = roofcast.estimate(
        config,
        gpu=run.gpu,
        tp=int(run.tp),
        batch=int(run.concurrency),
        weight_dtype=run.weight_dtype,
        input_tokens=int(run.input_tokens + run.output_tokens / 2),
        output_tokens=2,
    )
    operators = [op for op in estimate.operators if op.phase == "decode" and op.name != "host"]
    us_per_ms = 1e3 * run.measured_tpot_ms / sum(op.time_ms for op in operators)
    dtype = _NAMED_TYPES[run.weight_dtype]
    namespace = "tensorrt_llm" if run.engine == "trtllm" else "vllm"
    for op in operators:
        name, per_layer = f"{namespace}::rms_norm_kernel_bf16", 1
        if op.gemm_tile:
            name = f"cutlass_gemm_{'bf16' if op.name in ('output', 'router') else dtype}"
        elif "expert" in op.name:
            name, per_layer = f"fused_moe_kernel_{dtype.replace('bf16', 'mxfp4')}", 2
        elif op.bound_by == "link":
            name, per_layer = "cross_device_reduce_1stage", 2
        elif "attention" in op.name:
            name = "mla_decode_bf16" if "kv_lora_rank" in sizes else "paged_attention_bf16"
        calls = 1 if op.name in _ONCE else per_layer * sizes["num_hidden_layers"]
        yield from [(name, op.time_ms * us_per_ms / calls)] * calls


def write_trace(run: Any, config: Path, path: Path) -> None:
    """Writes a run's decode step as one rank's trace."""
    host = {"ph": "X", "pid": 9, "tid": 9, "args": {"correlation": 1}}
    step = "execute_context_0(0)_generation_{0}({0})".format(int(run.concurrency))
    events = [
        host | {"cat": "user_annotation", "name": step, "ts": 0, "dur": 10},
        host | {"cat": "cuda_runtime", "name": "cudaGraphLaunch", "ts": 1, "dur": 5},
    ]
    start_us = 20.0
    for name, time_us in _kernels(run, config):
        kernel = {"cat": "kernel", "pid": 0, "name": name, "ts": start_us, "dur": time_us}
        events.append(host | kernel)
        start_us += time_us
    job = {"rank": 0, "world_size": int(run.tp)}
    path.write_text(json.dumps({"distributedInfo": job, "traceEvents": events}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", type=Path)
    shared = parser.parse_args().shared
    scores = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        for run in measured_pairs(shared).itertuples():
            config = next(shared.glob(f"models/{str(run.model).replace('/', '--')}*"))
            write_trace(run, config / "config.json" if config.is_dir() else config, path)
            found = roofcast.inspect(path, gpu=run.gpu, to_gpu=run.gpu_target).replay
            true_us = 1e3 * run.measured_tpot_ms_target
            scores.append(
                {
                    "with_amd": any(gpu.startswith("mi") for gpu in (run.gpu, run.gpu_target)),
                    "error": 100 * abs(found.span_us / true_us - 1),
                    "inside": 100 * (found.span_us_low < true_us < found.span_us_high),
                    "width": 100 * (found.span_us_high - found.span_us_low) / found.span_us,
                }
            )
    groups = pandas.DataFrame(scores).groupby("with_amd")
    table = groups.agg({"error": "median", "inside": "mean", "width": "median"})
    print(table.round(1).assign(pairs=groups.size()).to_string())


if __name__ == "__main__":
    main()
