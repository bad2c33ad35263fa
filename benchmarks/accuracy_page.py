"""Writes the tables and the plots of the accuracy page, and leaves its prose as it is."""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from held_out import Row, Rows
from matplotlib import colormaps
from matplotlib.figure import Figure

from roofcast.models.base.dtypes import DTYPES
from roofcast.models.base.ops import EXCHANGES
from roofcast.models.hardware.devices import load_device

NAMES = {
    "tpot_ms": "time per output token",
    "ttft_ms": "time to first token",
    "output_tokens_per_s": "throughput",
    "e2e_s": "whole request",
    "ttft_p99_ms": "p99 time to first token",
    "tpot_p99_ms": "p99 time per output token",
    "e2e_p99_s": "p99 whole request",
    "power_w": "power",
    "energy_j_per_output_token": "energy per token",
    "time_us": "kernel time",
    "step_s": "step time",
    "peak_allocated_gib": "allocated",
    "peak_reserved_gib": "reserved",
    "peak_device_gib": "on the device",
}
# For each picture, its run and the figures that it shows.
_PLOTTED = {
    "serving-source": {
        "tpot_ms": "ms",
        "ttft_ms": "ms",
        "output_tokens_per_s": "tokens/s",
        "power_w": "W",
    },
    "designs-source": {"tpot_ms": "ms", "ttft_p99_ms": "ms", "e2e_p99_s": "s"},
    "training-source": {"step_s": "s"},
    "kernels-shape": {"time_us": "µs"},
    "memory-source": {"peak_reserved_gib": "GiB"},
}
# What a power cap changes, and the figures that tell it, best first. A time counts inversely.
_CAPPED_FIGURES = {
    "throughput": {"output_tokens_per_s": 1, "tpot_ms": -1, "e2e_s": -1},
    "power": {"power_w": 1},
}
_JOB = ("source", "model", "gpu", "gpus", "seq_len", "global_batch", "method", "dtype")
_MECHANISMS: dict[str, Callable[[Row], bool]] = {
    "tensor parallelism": lambda row: float(row["tp"] or 1) > 1,
    "pipeline parallelism": lambda row: float(row["pp"] or 1) > 1,
    "expert parallelism": lambda row: float(row["ep"] or 1) > 1,
    "weights below 16 bits": lambda row: DTYPES[row["weight_dtype"] or "bf16"].bits < 16,
    "an 8-bit cache": lambda row: row["kv_dtype"] == "fp8",
    "no CUDA graphs": lambda row: row["cuda_graphs"] == "0",
    "eager attention": lambda row: row["attention"] == "eager",
    "a power limit below the rated one": lambda row: (
        0 < float(row.get("power_limit_w") or 0) < load_device(row["gpu"]).tdp_w
    ),
    "a locked clock": lambda row: bool(row.get("clock_mhz")),
    "Poisson arrivals": lambda row: row["load"] == "rate",
    "a closed loop": lambda row: row["load"] == "concurrency",
    "an offline queue": lambda row: row["load"] == "offline",
    "a static batch": lambda row: row["load"] == "static",
    "separate prefill and decode pools": lambda row: bool(row.get("prefill_tp")),
    "data-parallel attention": lambda row: float(row.get("attention_dp") or 1) > 1,
    "prefix caching": lambda row: (
        row.get("prefix_caching") == "1" and float(row["shared_prefix_tokens"] or 0) > 0
    ),
    "a prefix cache in host memory": lambda row: float(row.get("kv_offload_gib") or 0) > 0,
    "streamed weights": lambda row: any(
        float(row.get(f"weights_offload_{unit}") or 0) for unit in ("share", "gib")
    ),
    "layers on the CPU": lambda row: bool(row.get("gpu_layers")),
    "attention on the CPU": lambda row: float(row.get("kv_offload_share") or 0) > 0,
}


class Run(NamedTuple):
    """A table's measured rows, and the held-out answer to each."""

    rows: Rows
    answers: Rows


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Returns a table in Markdown."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)


class _NotRunError(Exception):
    """A table needs a run whose answers are not stored, so the page keeps the old one."""


class _ByRun(dict):
    def __missing__(self, name: str) -> None:
        raise _NotRunError(name)


class _Tables:
    """Each method returns one kind of table, as Markdown."""

    def __init__(self, runs: dict[str, Run], scorer: ModuleType) -> None:
        self._runs = _ByRun(runs)
        self._scorer = scorer
        self._scores = _ByRun({name: scorer.score(*run) for name, run in runs.items()})

    def summary(self, *names: str) -> str:
        rows = []
        for name in names:
            kind, by = name.split("-")
            baseline = self._scores.get(f"{kind}-roofline", {})
            for figure in filter(self._scores[name].__contains__, NAMES):
                score = self._scores[name][figure]
                shares = [f"{score['headline']:.1%}"]
                shares += [f"{score[key]:.0%}" for key in ("p90", "inside", "width")]
                if baseline:
                    shares.append(
                        ""
                        if figure[:5] in ("power", "energ")
                        else f"{baseline[figure]['headline']:.0%}"
                    )
                count = sum(group["rows"] for group in score["groups"].values())
                rows.append([NAMES[figure], by, f"{count:,}", score["unanswered"], *shares])
        header = [
            "figure",
            "left out",
            "rows",
            "unanswered",
            "error",
            "p90",
            "inside",
            "width",
            "roofline",
        ]
        return table(header[: len(rows[0])], rows)

    def groups(self, name: str, column: str, *figures: str) -> str:
        """Each cell is the error, the bias and the share inside."""
        scores = self._scorer.score(*self._runs[name], column)
        cells = {
            (label, figure): f"{g['median']:.0%}, {g['bias']:+.0%}, {g['inside']:.0%}"
            for figure in figures
            for label, g in scores[figure]["groups"].items()
            if g["rows"] >= self._scorer.FEWEST_ROWS
        }
        labels = sorted({label for label, _ in cells})
        rows = [[label, *(cells.get((label, f), "") for f in figures)] for label in labels]
        return table([column, *map(NAMES.__getitem__, figures)], rows)

    def mean_over_gpus(self) -> str:
        score = self._scorer.score(*self._runs["kernels-gpu"], "gpu")["time_us"]
        return f"Averaged over GPUs instead of sources, a GPU left out has {score['headline']:.1%}."

    def mechanisms(self) -> str:
        rows = []
        for label, is_used in _MECHANISMS.items():
            pairs = [
                pair
                for name in ("serving-source", "designs-source")
                for pair in zip(*self._runs[name], strict=True)
                if is_used(pair[0])
            ]
            errors = [
                abs(predicted / measured - 1)
                for figure in ("tpot_ms", "output_tokens_per_s")
                for _, measured, predicted in _points(pairs, figure)
            ]
            error = f"{statistics.median(errors):.0%}" if errors else "unchecked"
            rows.append([label, f"{len(pairs):,}", error])
        return table(["mechanism", "runs", "error of time per token and throughput"], rows)

    def speculation(self) -> str:
        """Scores the field runs that state how many tokens a speculative step gave."""
        pairs = [
            p for p in zip(*self._runs["field-source"], strict=True) if p[0]["acceptance_length"]
        ]
        ratios = defaultdict(list)
        for source, measured, predicted in sorted(_points(pairs, "tpot_ms")):
            ratios[source].append(predicted / measured)
        ratios["all"] = [ratio for own in ratios.values() for ratio in own]
        rows = [
            [
                source,
                len(own),
                f"{statistics.median(abs(ratio - 1) for ratio in own):.1%}",
                f"{statistics.median(own) - 1:+.0%}",
            ]
            for source, own in ratios.items()
        ]
        return table(["source", "rows", "median error of time per output token", "bias"], rows)

    def exchanges(self) -> str:
        """Each cell is the median and the 90th percentile of the error."""
        errors = defaultdict(lambda: defaultdict(list))
        for by in ("shape", "gpu"):
            for row, answer in zip(*self._runs[f"layers-{by}"], strict=True):
                if row["op"] not in EXCHANGES:
                    continue
                link = "network" if float(row["gpus"]) > float(row["link_domain"]) else "NVLink"
                for _, measured, predicted in _points([(row, answer)], "time_us"):
                    errors[row["kernel"], link][by].append(abs(predicted / measured - 1))
        rows = []
        for key, own in sorted(errors.items()):
            deciles = (statistics.quantiles(each, n=10) for each in own.values())
            rows.append([*key, len(own["shape"]), *(f"{d[4]:.0%}, {d[8]:.0%}" for d in deciles)])
        return table(["kernel", "over", "rows", "shape left out", "GPU left out"], rows)

    def layers(self) -> str:
        """Scores each operator of the layers table, but for the exchanges."""
        names = ("layers-shape", "physics-shape", "layers-gpu", "physics-gpu")
        scores = [
            self._scorer.score(*self._runs[name], "op")["time_us"]["groups"] for name in names
        ]
        rows = [
            [
                op,
                own["rows"],
                *(f"{each[op]['median']:.1%}, {each[op]['p90']:.0%}" for each in scores),
                *(f"{each[op]['inside']:.0%}, {each[op]['width']:.0%}" for each in scores[::2]),
            ]
            for op, own in scores[0].items()
            if op not in EXCHANGES
        ]
        errors = ["shape left out", "without trees", "GPU left out", "without trees"]
        return table(["op", "rows", *errors, "interval, shape", "interval, GPU"], rows)

    def power_caps(self) -> str:
        """Scores each capped run's figures as shares of those at its sweep's highest limit."""
        sweeps = defaultdict(list)
        for row, answer in zip(*self._runs["field-source"], strict=True):
            if row["sweep"] and row["power_limit_w"] and row["measured_power_w"]:
                sweeps[row["sweep"]].append((row, answer))
        errors = defaultdict(list)
        for runs in sweeps.values():
            top = max(runs, key=lambda run: float(run[0]["power_limit_w"]))
            for run in runs:
                if float(run[0]["power_limit_w"]) < float(top[0]["power_limit_w"]):
                    for name, figures in _CAPPED_FIGURES.items():
                        errors[run[0]["source"], name] += _share_errors(run, top, figures)[:1]
        rows = [
            [
                *key,
                len(own),
                f"{statistics.median(own):.1%}",
                f"{statistics.quantiles(own, n=10)[8]:.0%}",
                f"{statistics.fmean(error <= 0.1 for error in own):.0%}",
            ]
            for key, own in sorted(errors.items())
        ]
        return table(["source", "share of", "runs", "error", "p90", "within 10%"], rows)

    def replays(self) -> str:
        keys = ("e2e_s median", "e2e_s p90", "e2e_s bias", "ttft_ms median")
        specs = (".1%", ".0%", "+.1%", ".0%")
        rows = [
            [
                row["id"],
                f"{int(row['requests']):,}",
                *map(format, (float(errors[k]) for k in keys), specs),
            ]
            for row, errors in zip(*self._runs["replay-source"], strict=True)
        ]
        header = ["run", "requests", "whole request", "p90", "bias", "time to first token"]
        return table(header, sorted(rows))

    def layouts(self) -> str:
        rows = []
        for by in ("source", "calculon"):
            pairs, jobs = list(zip(*self._runs[f"training-{by}"], strict=True)), defaultdict(list)
            for row, answer in pairs:
                if row["measured_step_s"]:  # a few sources give only a throughput
                    times_s = (float(answer["step_s"]), float(row["measured_step_s"]))
                    jobs[tuple(row[key] for key in _JOB)].append(times_s)
            good = [
                min(own)[1] <= 1.05 * min(s for _, s in own) for own in jobs.values() if own[3:]
            ]
            errors = [
                abs(predicted / measured - 1)
                for _, measured, predicted in _points(
                    [p for p in pairs if (p[0]["source"], p[0]["dp"]) == ("megatron", "1")],
                    "step_s",
                )
            ]
            label = "just those eight runs" if by == "calculon" else by
            ranked = f"{sum(good)} of {len(good)}" * bool(good)
            rows.append([label, ranked, f"{statistics.fmean(errors):.1%}"])
        header = ["left out", "jobs whose first layout is within 5% of the best", "Calculon's runs"]
        return table(header, rows)

    def verdicts(self) -> str:
        n = self._scorer.verdicts(*self._runs["memory-source"])
        row = [
            f"{n['ran_out_but_called_fits']} of {n['ran_out']}",
            f"{n['ran_but_called_too_large']} of {n['ran']}",
            f"{n['called_tight']} of {n['ran'] + n['ran_out']}",
        ]
        return table(["ran out, but `fits`", "ran, but `does not fit`", "`tight`"], [row])

    def chances(self) -> str:
        pairs = [
            (float(answer["oom_chance"]), row["measured_oom"] == "1")
            for row, answer in zip(*self._runs["memory-source"], strict=True)
            if row["measured_oom"] and answer.get("oom_chance")
        ]
        rows = []
        for least, most in pairwise((-1, 0.05, 0.2, 0.5, 0.8, 0.95, 1)):
            if within := [pair for pair in pairs if least < pair[0] <= most]:
                means = (f"{statistics.fmean(each):.0%}" for each in zip(*within, strict=True))
                rows.append([f"{max(least, 0):.0%} to {most:.0%}", str(len(within)), *means])
        return table(["`oom_chance`", "runs", "its mean", "ran out"], rows)


def _points(pairs: Iterable[tuple[Row, Row]], figure: str) -> list[tuple[str, float, float]]:
    return [
        (row["source"], float(row[f"measured_{figure}"]), float(answer[figure]))
        for row, answer in pairs
        if row.get(f"measured_{figure}") and answer.get(figure)
    ]


def _share_errors(
    run: tuple[Row, Row], top: tuple[Row, Row], figures: Mapping[str, int]
) -> list[float]:
    """Returns the error of `run` over `top`, by each of these figures that both measured."""
    found = ((_points([run, top], figure), power) for figure, power in figures.items())
    return [
        abs((both[0][2] / both[1][2] * both[1][1] / both[0][1]) ** power - 1)
        for both, power in found
        if len(both) == 2
    ]


def _plot(path: Path, name: str, run: Run) -> None:
    columns = _PLOTTED[name]
    figure = Figure(figsize=(max(3.6 * len(columns), 5), 4.2), layout="constrained")
    for place, (column, unit) in enumerate(columns.items(), 1):
        axes = figure.add_subplot(1, len(columns), place)
        colours = colormaps["tab20"].colors  # the dark ones first, since there are many sources
        axes.set_prop_cycle(color=colours[::2] + colours[1::2])
        points = _points(zip(*run, strict=True), column)
        size = 1 if len(points) > 10_000 else 5
        for source in sorted({point[0] for point in points}):
            own = [point[1:] for point in points if point[0] == source]
            axes.scatter(*zip(*own, strict=True), s=size, label=source, alpha=0.6, linewidths=0)
        ends = [choose(point[1] for point in points) for choose in (min, max)]
        axes.plot(ends, ends, color="black", linewidth=0.6)
        axes.set(xscale="log", yscale="log", xlabel=f"measured, {unit}", ylabel="predicted")
        axes.tick_params(which="minor", labelbottom=False, labelleft=False)
        axes.set_title(f"{NAMES[column]}, each {name.split('-')[1]} left out", fontsize="medium")
        axes.legend(loc="upper left", fontsize="x-small", markerscale=6 / size**0.5, frameon=False)
    figure.savefig(path, dpi=90, metadata={"Software": None})


def write_page(path: Path, runs: dict[str, Run], scorer: ModuleType) -> None:
    """Rewrites the tables and the plots whose runs are there."""
    if field := runs.get("field-source"):
        pairs = list(zip(*field, strict=True))
        for name, is_llama in (("servers-source", False), ("llama-source", True)):
            own = [pair for pair in pairs if (pair[0]["engine"] == "llama.cpp") == is_llama]
            runs = runs | {name: Run(*map(list, zip(*own, strict=True)))}
    tables = _Tables(runs, scorer)
    serving = ("tpot_ms", "ttft_ms", "output_tokens_per_s", "power_w")
    designs = ("tpot_ms", "ttft_p99_ms", "e2e_p99_s", "output_tokens_per_s")
    memory = ("peak_allocated_gib", "peak_reserved_gib", "peak_device_gib")
    parts: dict[str, Callable[[], str]] = {
        "serving": lambda: tables.summary("serving-source"),
        "field": lambda: tables.summary("servers-source"),
        "field in llama": lambda: tables.groups("llama-source", "source", *serving),
        "llama by model": lambda: tables.summary("field-model"),
        "field by source": lambda: tables.groups("servers-source", "source", *serving),
        "serving by source": lambda: tables.groups("serving-source", "source", *serving),
        "serving by engine": lambda: tables.groups("serving-source", "engine", *serving),
        "designs": lambda: tables.summary("designs-source"),
        "designs by source": lambda: tables.groups("designs-source", "source", *designs),
        "speculation": tables.speculation,
        "exchanges": tables.exchanges,
        "layers": tables.layers,
        "power caps": tables.power_caps,
        "replays": tables.replays,
        "mechanisms": tables.mechanisms,
        "training": lambda: tables.summary("training-source"),
        "training by source": lambda: tables.groups("training-source", "source", "step_s"),
        "layouts": tables.layouts,
        "kernels": lambda: (
            f"{tables.summary('kernels-shape', 'kernels-gpu')}\n\n{tables.mean_over_gpus()}"
        ),
        "kernels by operator": lambda: tables.groups("kernels-shape", "op", "time_us"),
        "kernels by gpu": lambda: tables.groups("kernels-gpu", "gpu", "time_us"),
        "memory": lambda: tables.summary("memory-source"),
        "memory by source": lambda: tables.groups("memory-source", "source", *memory),
        "verdicts": tables.verdicts,
        "chances": tables.chances,
    }
    fill_page(path, parts)
    for name in _PLOTTED.keys() & runs.keys():
        _plot(path.with_name(f"accuracy-{name.split('-')[0]}.png"), name, runs[name])


def fill_page(path: Path, parts: Mapping[str, Callable[[], str]]) -> None:
    """Fills each `<!-- name -->` ... `<!-- end -->` of the page that `parts` can make."""

    def filled(found: re.Match[str]) -> str:
        if found[1] in parts:
            with suppress(_NotRunError):
                return f"<!-- {found[1]} -->\n{parts[found[1]]()}\n<!-- end -->"
        return found[0]

    page = re.sub(r"<!-- ([a-z ]+) -->\n.*?<!-- end -->", filled, path.read_text(), flags=re.DOTALL)
    path.write_text(page)
