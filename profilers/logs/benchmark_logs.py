"""Reads the results of nccl-tests, `vllm bench serve` and `llama-bench` as measurement rows."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any

from ...models.base.dtypes import DTYPES
from ...models.files import StrPath, read_text
from ..tool_names import TOOL_NAMES
from .imported import Cells, Imported, checked

# llama-bench's Markdown table leaves out the settings that have their defaults.
_LLAMA_DEFAULTS: Cells = {"n_ubatch": 512, "type_k": "f16"}
_STATED_COLUMNS = ("length_spread", "shared_prefix_tokens", "prefix_groups")
_SGLANG_KEY = "total_output_tokens_retokenized"  # only SGLang's client reports it


def read_nccl(path: StrPath) -> Imported:
    """Read the out-of-place times of nccl-tests. A file may hold several runs."""
    rows = []
    notes = []
    for run in re.split(r"(?m)^(?=# nccl-tests version)|^(?<=#\n)(?=# nThread)", read_text(path)):
        ranks = re.findall(r"(?m)^#\s+Rank\s+\d+ .* on +(\S+) device .*?\] (.+?)\s*$", run)
        if not (lines := _nccl_lines(run)):
            continue
        if len({host for host, _ in ranks}) > 1:
            notes.append("A run across nodes is left out: the table holds collectives in one node.")
            continue
        named = re.search(r"starting: (\w+)_perf", run)
        op = (
            named[1].replace("alltoall", "all_to_all")
            if named
            else _reduction(lines[-1], len(ranks))
        )
        rows += [
            {
                "gpu": ranks[0][1] if ranks else None,
                "library": "nccl",
                "op": op,
                "dtype": "fp16",
                "gpus": len(ranks) or None,
                "bytes": int(line["size"]),
                "measured_time_us": float(line["time"]),
            }
            for line in lines
        ]
    return checked("kernels", rows, notes)


def _nccl_lines(run: str) -> list[dict[str, str]]:
    """Return the cells of each line that times a message of one byte or more."""
    header = re.search(r"(?m)^#\s+(size\s+count\s.*)", run)
    names = header[1].split() if header else []
    # The names repeat for the in-place times. In reverse, the out-of-place ones win.
    return [
        dict(zip(names[::-1], cells[::-1], strict=True))
        for cells in map(str.split, run.split("\n"))
        if cells and len(cells) == len(names) and cells[0].isdecimal() and int(cells[0])
    ]


def _reduction(cells: dict[str, str], gpus: int) -> str | None:
    """Name the collective of an old release, which does not print its name.

    On n GPUs, nccl-tests' bus bandwidth is the algorithm's times (n - 1) / n for a reduce-scatter,
    and twice that for an all-reduce. The collectives that reduce nothing cannot be told apart.
    """
    if cells.get("redop", "none") == "none" or gpus < 2 or not float(cells["algbw"]):
        return None
    passes = float(cells["busbw"]) / float(cells["algbw"]) * gpus / (gpus - 1)
    return {1.0: "reduce_scatter", 2.0: "all_reduce"}.get(round(passes, 1))


def _json_results(text: str) -> Iterator[Any]:
    """Yield the JSON objects that a tool has appended to a file, alone or in lists.

    Each gets the `line` on which it starts, or on which its list does.
    """
    starts = re.compile(r"(?m)^\s*(?=\{|\[\s*\{)|(?<=[}\]])\s*(?=[{\[])")
    end = 0
    line = 1
    while start := starts.search(text, end):
        line += text.count("\n", end, start.end())
        document, end = json.JSONDecoder().raw_decode(text, start.end())
        for result in document if isinstance(document, list) else [document]:
            yield result | {"line": line}
        line += text.count("\n", start.end(), end)


def read_vllm_bench(path: StrPath) -> Imported:
    """Read the runs of `vllm bench serve`, or of SGLang's copy of it, from JSON or the console."""
    text = read_text(path)
    read_results = _console_results if "= Serving Benchmark Result =" in text else _json_results
    notes: list[str] = []
    runs = [(row, run["line"]) for run in read_results(text) if (row := _vllm_row(run, notes))]
    imported = checked("serving", [row for row, _ in runs], notes)
    return imported._replace(lines=[line for _, line in runs])


def _console_results(text: str) -> Iterator[Cells]:
    """Yield each run that `vllm bench serve` printed, under the keys of its JSON."""
    arguments = "model|dataset_name|random_range_ratio|random_prefix_len|num_prompts"
    for printed in re.finditer(r"(?ms).*?(= Serving Benchmark Result =).*?(?:^={40,}|\Z)", text):
        run = printed[0]
        result: Cells = dict(re.findall(rf"\b({arguments})='?([^,')]*)", run))
        result["line"] = text.count("\n", 0, printed.start(1)) + 1
        if "(retokenized)" in run:
            result[_SGLANG_KEY] = None
        for label, key in TOOL_NAMES["vllm_bench_labels"].items():
            if found := re.findall(rf"{re.escape(label)}:\s+([\d.]+|inf)", run):
                result[key] = found[-1]
        yield result | {"model_id": result.get("model")}


def _vllm_row(result: Cells, notes: list[str]) -> Cells | None:
    """Make a serving row of one run, and add to `notes` what that leaves out."""

    def number(key: str, scale: float = 1) -> float | None:
        value = float(result.get(key) or 0) * scale
        return value if 0 < value < math.inf else None

    completed, rate, clients = map(number, ("completed", "request_rate", "max_concurrency"))
    if not completed or number("failed") or completed < (number("num_prompts") or 0):
        notes.append(f"The run at line {result['line']} is left out, since requests failed.")
        return None
    if rate and number("burstiness") not in (None, 1):
        notes.append("A bursty rate is taken as plain Poisson arrivals.")
    output_tokens = round(number("total_output_tokens", 1 / completed) or 0, 6)
    # Tokenising shifts the lengths of random prompts a little, but their answers stay equal.
    dataset = result.get("dataset_name")
    is_random = dataset == "random" or not (dataset or output_tokens % 1)
    prefix_tokens = (number("random_prefix_len") or 0) * is_random
    spread = number("random_range_ratio") or 0
    if dataset == "random" and _SGLANG_KEY in result:  # its ratio is the shortest over the longest
        spread = (1 - spread) / (1 + spread)
    # The client saves whatever `--metadata` gives it, so a user can state these columns outright.
    stated = {column: number(column) or 0 for column in _STATED_COLUMNS if column in result}
    row: Cells = {
        "model": result.get("model_id"),
        "gpu": None,
        "engine": "sglang" if "sglang" in str(result.get("backend")) else "vllm",
        "load": "concurrency" if clients else "rate" if rate else "offline",
        "request_rate_per_s": rate,
        "concurrency": clients,
        "requests": completed,
        "input_tokens": number("total_input_tokens", 1 / completed),
        "output_tokens": output_tokens or None,
        "length_spread": spread if is_random else None,
        "dataset": dataset and str(dataset),
        "shared_prefix_tokens": prefix_tokens if dataset else None,
        "measured_ttft_ms": number("mean_ttft_ms"),
        "measured_tpot_ms": number("mean_tpot_ms"),
        "measured_e2e_s": number("mean_e2el_ms", 1e-3),
        "measured_output_tokens_per_s": number("output_throughput"),
        "measured_ttft_p99_ms": number("p99_ttft_ms"),
        "measured_tpot_p99_ms": number("p99_tpot_ms"),
    }
    return row | stated


def _markdown_results(text: str) -> Iterator[Cells]:
    """Yield each line of llama-bench's Markdown table, under the keys of its JSON."""
    build = re.search(r"(?m)^build: \w+ \((\d+)\)", text)
    gpus = dict(re.findall(r"(?m)^\s*Device (\d+): ([^,]+)", text))
    common = {"build_number": build and build[1], "gpu_info": ", ".join(gpus.values())}
    names: list[str] = []
    for line in re.findall(r"(?m)^\|(.*)\|\s*$", text):
        cells = [cell.strip() for cell in line.split("|")]
        if "t/s" in cells:
            names = [TOOL_NAMES["llama_bench_columns"].get(cell, cell) for cell in cells]
        elif len(cells) == len(names) and not cells[0].startswith("-"):
            result: Cells = common | dict(zip(names, cells, strict=True))
            sizes = dict(re.findall(r"(pp|tg|d) ?(\d+)", result["test"]))
            yield result | {
                "n_prompt": sizes.get("pp"),
                "n_gen": sizes.get("tg"),
                "n_depth": sizes.get("d"),
                "avg_ts": result["t/s"].split()[0],
            }


def _gguf_dtype(text: str) -> str | None:
    """Return the type that ends llama.cpp's description, as q4_k_m for `llama 8B Q4_K - Medium`."""
    found = re.search(r"(B?F\d\d|Q\d_\w)(?: - (\w))?\w*$", text, re.IGNORECASE)
    name = "_".join(filter(None, found.groups())).lower() if found else ""
    return next((dtype for dtype in (name, name.replace("f", "fp")) if dtype in DTYPES), None)


def read_llama_bench(path: StrPath) -> Imported:
    """Read each test of `llama-bench`, from JSON or Markdown, as a static batch of one request."""
    text = read_text(path)
    rows = []
    notes = []
    for given in _json_results(text) if '"avg_ts"' in text else _markdown_results(text):
        result = _LLAMA_DEFAULTS | given
        prompt, generated, depth = (
            int(result.get(k) or 0) for k in ("n_prompt", "n_gen", "n_depth")
        )
        if prompt and depth:
            notes.append("A prompt on top of a cached context is left out: no column describes it.")
            continue
        gpus = str(result.get("gpu_info") or "").split(", ")
        token_s = 1 / float(result["avg_ts"])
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
    return checked("serving", rows, notes)
