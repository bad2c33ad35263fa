"""Runs Holistic Trace Analysis (HTA) on real Kineto traces, and stores its totals.

`KINETO_TRACES` names a folder, in or under which are files named `kineto-*.json.gz`. Without it,
the oracle is skipped. tests/oracles/test_hta.py compares roofcast's totals with the stored ones.

Two of HTA's defaults are turned off, since each drops time: it leaves out the last profiler step,
and it rounds every event inwards to whole microseconds.
"""

import logging
import os
from pathlib import Path
from typing import Any

from oracles.answers import write_answers

_GPU_WORK = ("kernel", "gpu_memcpy", "gpu_memset")


def totals(path: Path) -> dict[str, Any]:
    """Return HTA's totals for one trace."""
    from hta.trace_analysis import TraceAnalysis
    from hta.utils.utils import is_comm_kernel, merge_kernel_intervals

    analysis = TraceAnalysis({0: str(path)}, str(path.parent), include_last_profiler_step=True)
    symbols = analysis.t.symbol_table.get_sym_table()
    events = analysis.t.get_trace(0)
    category = events["cat"].map(symbols.__getitem__).str.lower()
    kernels = events[category == "kernel"]
    names = kernels["name"].map(symbols.__getitem__)
    is_nccl = names.map(is_comm_kernel)
    sending = merge_kernel_intervals(kernels[is_nccl].copy())
    # HTA knows only NCCL's kernels as collectives, so an engine's own are listed apart.
    is_own = ~is_nccl & names.str.contains("all_reduce")
    as_given = analysis.get_temporal_breakdown(visualize=False).iloc[0]
    overlap = analysis.get_comm_comp_overlap(visualize=False).fillna(0).iloc[0]
    # It takes any event that names a stream for GPU work, such as the record of a host's wait.
    is_not_work = (events["stream"] != -1) & ~category.isin(_GPU_WORK)
    analysis.t.traces[0] = events[~is_not_work]
    work_only = analysis.get_temporal_breakdown(visualize=False).iloc[0]
    figures = {
        "kernel_us": kernels["dur"].sum(),
        "span_us": work_only["kernel_time(us)"],
        "idle_us": work_only["idle_time(us)"],
        "idle_as_given_us": as_given["idle_time(us)"],
        "nccl_us": (sending["end"] - sending["ts"]).sum(),
        "own_all_reduce_us": kernels["dur"][is_own].sum(),
        "overlap_percent": overlap["comp_comm_overlap_pctg"],
    }
    counts = {"kernels": len(kernels), "events_that_are_not_work": int(is_not_work.sum())}
    return {"file": path.name, **counts, **{k: round(float(v), 3) for k, v in figures.items()}}


def main() -> None:
    """Store the totals of every trace."""
    if not (folder := os.environ.get("KINETO_TRACES")):
        print("hta: skipped, since KINETO_TRACES is not set")
        return
    os.environ["HTA_DISABLE_NS_ROUNDING"] = "1"
    logging.disable(logging.WARNING)
    write_answers("hta", map(totals, sorted(Path(folder).resolve().rglob("kineto-*.json.gz"))))


if __name__ == "__main__":
    main()
