"""Reads what a running server leaves: vLLM's start-up log, and a log of single requests."""

import re

import numpy as np

from ...models.base.errors import InputError, check_positive, error_context
from ...models.base.ops import Floats
from ...models.files import StrPath, read_text
from ...models.traffic.request_logs import open_request_log
from ...models.traffic.traces import read_trace
from ..tool_names import TOOL_NAMES
from .imported import Imported, checked


def read_startup(path: StrPath) -> Imported:
    """Read the sizes of the weights and the KV cache. Of a figure that repeats, the last counts."""
    text = read_text(path).replace("\N{NO-BREAK SPACE}", " ")  # as in a log copied from a web page
    figures = sorted(
        (found.start(), line["figure"], float(found[1].replace(",", "")) * line["factor"])
        for line in TOOL_NAMES["vllm_startup_lines"]
        for found in re.finditer(line["pattern"], text)
    )
    return checked("vllm-startup", [{name: value for _, name, value in figures}], [])


def read_latencies_s(path: StrPath, trace_columns: str | None = None) -> dict[str, Floats]:
    """Read each request's `ttft`, `tpot` and `e2e` in seconds, with NaN where it has none."""
    columns = ("measured_ttft_ms", "measured_e2e_s", "output_tokens")
    table = open_request_log(path, read_text(path), trace_columns).table
    table.require(*columns)
    rows = []
    for row in table:
        with error_context(row.location):
            first_ms, whole_s, tokens = map(row.number, columns)
            check_positive("measured_ttft_ms", first_ms)
            if first_ms and whole_s and whole_s * 1e3 < 0.99 * first_ms:
                raise InputError("it ends before its first token. Check the times' units.")
        rows.append((first_ms, whole_s, tokens))
    ttft_ms, e2e_s, output_tokens = np.array(rows, float).reshape(-1, 3).T
    if np.isnan(ttft_ms + e2e_s).all():
        raise InputError(f"{path}: no request has both of its times. Fill them in.")
    ttft_s = ttft_ms / 1e3
    decode_steps = np.where(output_tokens > 1, output_tokens - 1, np.nan)
    return {"ttft": ttft_s, "tpot": np.maximum(e2e_s - ttft_s, 0) / decode_steps, "e2e": e2e_s}


def read_request_log(path: StrPath) -> Imported:
    """Read a log of requests as one serving run, at its mean rate and lengths."""
    trace = read_trace(path)
    means_s = {
        name: float(np.nanmean(each_s))
        for name, each_s in read_latencies_s(path).items()
        if not np.isnan(each_s).all()
    }
    span_s = float(trace.arrival_s[-1])
    requests = len(trace.arrival_s)
    row = {
        "model": None,
        "gpu": None,
        "load": "rate" if span_s else "offline",
        "request_rate_per_s": (requests - 1) / span_s if span_s else None,
        "requests": requests,
        "input_tokens": float(trace.input_tokens.mean()),
        "output_tokens": float(trace.output_tokens.mean()),
        "measured_ttft_ms": means_s["ttft"] * 1e3,
        "measured_tpot_ms": means_s["tpot"] * 1e3 if "tpot" in means_s else None,
        "measured_e2e_s": means_s["e2e"],
    }
    return checked("serving", [row], [])
