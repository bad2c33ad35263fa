"""Results of nccl-tests, `vllm bench serve` and `llama-bench`, as rows of measurement tables."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...models.base.dtypes import DTYPES
from ...models.files import StrPath, read_text

Cells = dict[str, Any]


class Imported(NamedTuple):
    table: str  # kernels or serving
    rows: list[Cells]  # None for a condition that the file leaves out
    notes: list[str]


_NCCL_NAMES = {"alltoall": "all_to_all"}
_VLLM_LABELS = {
    "Successful requests": "completed",
    "Failed requests": "failed",
    "Maximum request concurrency": "max_concurrency",
    "Traffic request rate": "request_rate",
    "Burstiness factor": "burstiness",
    "Total input tokens": "total_input_tokens",
    "Total generated tokens": "total_output_tokens",
    "Output token throughput (tok/s)": "output_throughput",
    **{
        f"{rank} {figure} (ms)": f"{rank}_{figure}_ms".lower()
        for rank in ("Mean", "P99")
        for figure in ("TTFT", "TPOT", "E2EL")
    },
}
_LLAMA_COLUMNS = {"fa": "flash_attn", "ngl": "n_gpu_layers", "model": "model_type"}
_LLAMA_DEFAULTS: Cells = {"n_ubatch": 512, "type_k": "f16"}


def read_nccl(path: StrPath) -> Imported:
    """Out-of-place times. A file may hold several runs, each under its own list of ranks."""
    rows, notes = [], []
    for run in re.split(
        r"^(?=# nccl-tests version)|^(?<=#\n)(?=# nThread)", read_text(path), flags=re.MULTILINE
    ):
        ranks = re.findall(
            r"^#\s+Rank\s+\d+ .* on +(\S+) device .*?\] (.+?)\s*$", run, re.MULTILINE
        )
        header = re.search(r"^#\s+(size\s+count\s.*)", run, re.MULTILINE)
        if not header:
            continue
        names = header[1].split()
        lines = [
            cells
            for line in run.split("\n")
            if len(cells := line.split()) == len(names) and cells[0].isdecimal()
        ]
        timed = [
            dict(zip(names[::-1], cells[::-1], strict=True)) for cells in lines if int(cells[0])
        ]
        if len({host for host, _ in ranks}) > 1:
            notes.append("A run across nodes is left out: the table holds collectives in one node.")
        elif timed:
            named = re.search(r"starting: (\w+)_perf", run)
            op = (
                _NCCL_NAMES.get(named[1], named[1]) if named else _collective(timed[-1], len(ranks))
            )
            gpu = ranks[0][1] if ranks else None
            common = {
                "gpu": gpu,
                "library": "nccl",
                "op": op,
                "dtype": "fp16",
                "gpus": len(ranks) or None,
            }
            rows += [
                common | {"bytes": int(c["size"]), "measured_time_us": float(c["time"])}
                for c in timed
            ]
    return Imported("kernels", rows, notes)


def _collective(cells: dict[str, str], gpus: int) -> str | None:
    """Old releases do not name it, but the two reductions differ in their bus bandwidth."""
    if cells.get("redop", "none") == "none" or gpus < 2 or not float(cells["algbw"]):
        return None
    passes = float(cells["busbw"]) / float(cells["algbw"]) * gpus / (gpus - 1)
    return {1.0: "reduce_scatter", 2.0: "all_reduce"}.get(round(passes, 1))


def _documents(text: str) -> Iterator[Any]:
    """One after another, as tools append them; those of a list one by one."""
    decoder, place = json.JSONDecoder(), 0
    starts = re.compile(r"^\s*(?=\{|\[\s*\{)|(?<=[}\]])\s*(?=[{\[])", re.MULTILINE)
    while start := starts.search(text, place):
        document, place = decoder.raw_decode(text, start.end())
        yield from document if isinstance(document, list) else [document]


def _console_results(text: str) -> Iterator[Cells]:
    for run in re.findall(
        r"(?s).*?= Serving Benchmark Result =.*?(?:^={40,}|\Z)", text, re.MULTILINE
    ):
        result: Cells = dict(
            re.findall(r"\b(model|random_range_ratio|dataset_name)='?([^,')]*)", run)
        )
        for label, key in _VLLM_LABELS.items():
            if found := re.findall(rf"{re.escape(label)}:\s+([\d.]+|inf)", run):
                result[key] = found[-1]
        yield result | {"model_id": result.get("model")}


def read_vllm_bench(path: StrPath) -> Imported:
    text, rows, notes = read_text(path), [], []
    for result in (
        _console_results(text) if "= Serving Benchmark Result =" in text else _documents(text)
    ):

        def number(key: str, scale: float = 1, result: Cells = result) -> float | None:
            value = float(result.get(key) or 0) * scale
            return value if 0 < value < math.inf else None

        completed, rate, clients = map(number, ("completed", "request_rate", "max_concurrency"))
        if not completed or number("failed"):
            notes.append("A run in which requests failed is left out.")
            continue
        if rate and number("burstiness") not in (None, 1):
            notes.append("A bursty rate is taken as plain Poisson arrivals.")
        # Tokenising shifts random prompts' lengths a little, but answers stay equal.
        outputs = number("total_output_tokens", 1 / completed)
        is_random = result.get("dataset_name") == "random" or not round(outputs or 0, 6) % 1
        rows.append(
            {
                "model": result.get("model_id"),
                "gpu": None,
                "engine": "sglang" if "sglang" in str(result.get("backend")) else "vllm",
                "load": "concurrency" if clients else "rate" if rate else "offline",
                "request_rate_per_s": rate,
                "concurrency": clients,
                "requests": completed,
                "input_tokens": number("total_input_tokens", 1 / completed),
                "output_tokens": outputs and round(outputs, 6),
                "length_spread": (number("random_range_ratio") or 0) if is_random else None,
                "measured_ttft_ms": number("mean_ttft_ms"),
                "measured_tpot_ms": number("mean_tpot_ms"),
                "measured_e2e_s": number("mean_e2el_ms", 1e-3),
                "measured_output_tokens_per_s": number("output_throughput"),
                "measured_ttft_p99_ms": number("p99_ttft_ms"),
                "measured_tpot_p99_ms": number("p99_tpot_ms"),
            }
        )
    return Imported("serving", rows, notes)


def _markdown_results(text: str) -> Iterator[Cells]:
    """In the keys of the JSON output."""
    build = re.search(r"^build: \w+ \((\d+)\)", text, re.MULTILINE)
    gpus = dict(re.findall(r"^\s*Device (\d+): ([^,]+)", text, re.MULTILINE))
    common = {"build_number": build and build[1], "gpu_info": ", ".join(gpus.values())}
    names: list[str] = []
    for line in re.findall(r"^\|(.*)\|\s*$", text, re.MULTILINE):
        cells = [cell.strip() for cell in line.split("|")]
        if "t/s" in cells:
            names = [_LLAMA_COLUMNS.get(cell, cell) for cell in cells]
        elif len(cells) == len(names) and not cells[0].startswith("-"):
            result: Cells = common | dict(zip(names, cells, strict=True))
            sizes = dict(re.findall(r"(pp|tg|d) ?(\d+)", result["test"]))
            counts = {
                "n_prompt": sizes.get("pp"),
                "n_gen": sizes.get("tg"),
                "n_depth": sizes.get("d"),
            }
            yield result | counts | {"avg_ts": result["t/s"].split()[0]}


def _gguf_dtype(text: str) -> str | None:
    """`llama 8B Q4_K - Medium` is q4_k_m."""
    found = re.search(r"(B?F\d\d|Q\d_\w)(?: - (\w))?\w*$", text, re.IGNORECASE)
    name = "_".join(filter(None, found.groups())).lower() if found else ""
    return next((dtype for dtype in (name, name.replace("f", "fp")) if dtype in DTYPES), None)


def read_llama_bench(path: StrPath) -> Imported:
    text, rows, notes = read_text(path), [], []
    for given in _documents(text) if '"avg_ts"' in text else _markdown_results(text):
        result = _LLAMA_DEFAULTS | given
        prompt, generated, depth = (
            int(result.get(k) or 0) for k in ("n_prompt", "n_gen", "n_depth")
        )
        if prompt and depth:
            notes.append("A prompt on top of a cached context is left out: no column describes it.")
            continue
        gpus, token_s = str(result.get("gpu_info") or "").split(", "), 1 / float(result["avg_ts"])
        if prompt and generated:
            measured = {"measured_e2e_s": (prompt + generated) * token_s}
        elif prompt:
            measured = {"measured_ttft_ms": prompt * token_s * 1e3}
        else:
            measured = {"measured_tpot_ms": token_s * 1e3}
        layers = int(result.get("n_gpu_layers", -1))
        conditions = {
            "model": None,
            "gpu": gpus[0] or None,
            "pp": len(gpus),
            "engine": "llama.cpp",
            "engine_version": result.get("build_number") and f"b{result['build_number']}",
            "weight_dtype": _gguf_dtype(str(result.get("model_type"))),
            "kv_dtype": _gguf_dtype(str(result["type_k"])),
            "attention": "fused" if str(result.get("flash_attn")) in ("1", "True") else "eager",
            "gpu_layers": layers if layers >= 0 else None,
            "max_batched_tokens": int(result["n_ubatch"]),
            "load": "static",
            "concurrency": 1,
            "input_tokens": prompt or depth or 1,
            "output_tokens": generated or 1,
        }
        rows.append(conditions | measured)
    return Imported("serving", rows, notes)
