"""What a running server leaves: vLLM's start-up log, and a log of single requests."""

import re

import numpy as np

from ...models.base.errors import InputError, check_positive, error_context
from ...models.base.ops import Floats
from ...models.files import StrPath, read_text
from ...models.files.csv_tables import Table
from ...models.traffic.request_logs import own_table
from ...models.traffic.traces import read_trace
from .benchmark_logs import Imported
from .formats import VLLM_STARTUP

_V0_BLOCK_TOKENS = 16
# Each figure's line, and the factor to its unit. The later line in the log has the final value.
_STARTUP_LINES = (
    ("weights_gib", r"(?:Model loading|Loading model weights) took ([\d.]+) ?Gi?B", 1),
    ("kv_pool_gib", r"Available KV cache memory: ([\d.]+) GiB", 1),
    # With the extensible cache, the line above is only what was set aside before the warm-up.
    ("kv_pool_gib", r"Memory after warmup: .*? KV cache blocks \(([\d.]+) GiB\)", 1),
    ("kv_pool_tokens", r"# (?:GPU|cuda) blocks: (\d+)", _V0_BLOCK_TOKENS),
    ("kv_pool_tokens", r"GPU KV cache size: ([\d,]+) tokens", 1),
)


def read_startup(path: StrPath) -> Imported:
    """Of several starts, the last."""
    text = read_text(path)
    figures = sorted(
        (found.start(), name, float(found[1].replace(",", "")) * factor)
        for name, line, factor in _STARTUP_LINES
        for found in re.finditer(line, text)
    )
    row = {name: value for _, name, value in figures}
    return Imported(VLLM_STARTUP, [row], [])


def read_latencies_s(path: StrPath, own_columns: str | None = None) -> dict[str, Floats]:
    """Each request's, by name. NaN where it has none."""
    columns, rows = ("measured_ttft_ms", "measured_e2e_s", "output_tokens"), []
    table = own_table(path, read_text(path), own_columns) if own_columns else Table(path, columns)
    table.require(*columns)
    for row in table:
        with error_context(f"{path}, line {row.line}"):
            rows.append([row.number(column) for column in columns])
            check_positive("measured_ttft_ms", rows[-1][0])
            if (rows[-1][1] or np.inf) * 1e3 < 0.99 * (rows[-1][0] or 0):
                raise InputError("it ends before its first token. Check the times' units.")
    ttft_ms, e2e_s, outputs = np.array(rows, float).reshape(-1, 3).T
    if np.isnan(ttft_ms + e2e_s).all():
        raise InputError(f"{path}: no request has both of its times. Fill them in.")
    gaps = np.where(outputs > 1, outputs - 1, np.nan)
    return {
        "ttft": ttft_ms / 1e3,
        "tpot": np.maximum(e2e_s - ttft_ms / 1e3, 0) / gaps,
        "e2e": e2e_s,
    }


def read_request_log(path: StrPath) -> Imported:
    """As one run at its mean rate and lengths."""
    trace, latencies_s = read_trace(path), read_latencies_s(path)
    means = {
        name: float(np.nanmean(each))
        for name, each in latencies_s.items()
        if not np.isnan(each).all()
    }
    span_s, requests = float(trace.arrival_s[-1]), len(trace.arrival_s)
    row = {
        "model": None,
        "gpu": None,
        "load": "rate" if span_s else "offline",
        "request_rate_per_s": (requests - 1) / span_s if span_s else None,
        "requests": requests,
        "input_tokens": float(trace.input_tokens.mean()),
        "output_tokens": float(trace.output_tokens.mean()),
        "measured_ttft_ms": means["ttft"] * 1e3,
        "measured_tpot_ms": means["tpot"] * 1e3 if "tpot" in means else None,
        "measured_e2e_s": means["e2e"],
    }
    return Imported("serving", [row], [])
