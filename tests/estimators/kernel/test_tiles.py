import csv
import gzip
import json
import math
import re

import pytest

import roofcast
from roofcast.estimators.kernel.pricer import Pricer
from roofcast.estimators.kernel.roofline import Cost
from roofcast.estimators.kernel.tiles.activity import active_seconds
from roofcast.estimators.kernel.tiles.gemm import Tiling, tilings
from roofcast.models.base.ops import Gemm
from roofcast.models.hardware.devices import load_device
from roofcast.models.records.calibration import load_calibration

H100 = load_device("h100")
BATCH = {"gpu": "h100", "batch": 32, "input_tokens": 1024, "output_tokens": 256}


def gemm(m, n, k=4096, **more):
    row = {"op": "gemm", "dtype": "bf16", "m": m, "n": n, "k": k} | more
    return roofcast.bound([row], gpu="h100").operators[0]


@pytest.mark.parametrize("m, n", [(1, 4096), (48, 6144), (1000, 1000), (4096, 14336)])
def test_giving_the_shown_tile_changes_nothing_and_a_small_one_costs_time(m, n):
    chosen = gemm(m, n)
    rows, columns = map(int, chosen.gemm_tile.split("x"))
    blocks = math.ceil(m / rows) * math.ceil(n / columns) * chosen.split_k
    assert chosen.waves == pytest.approx(blocks / 132)
    assert gemm(m, n, gemm_tile=chosen.gemm_tile) == chosen
    assert m == 1 or gemm(m, n, gemm_tile="2x2").estimated_us > 1.2 * chosen.estimated_us


def test_one_more_row_of_tiles_leaves_sms_idle_in_a_further_wave():
    def active_and_time(m):
        op = Gemm("gemm", "bf16", m, 8192, 11 * 256, tile=(128, 256))
        kernel = Pricer(H100, load_calibration()).kernel(op)
        cost = kernel.cost()
        return active_seconds(kernel, cost, *tilings(op, H100))[0] / cost.total_s, cost.total_s

    (full, full_s), (spilled, spilled_s) = active_and_time(48 * 128), active_and_time(49 * 128)
    assert full > 0.99 and spilled == pytest.approx(49 * 11 / (5 * 132), rel=0.01)
    assert spilled_s / full_s == pytest.approx(5 / 4, rel=0.01)


def test_estimate_shows_and_takes_a_tile():
    usual = roofcast.estimate("llama-3.1-8b", **BATCH)
    small = roofcast.estimate("llama-3.1-8b", **BATCH, gemm_tile=(32, 32))
    tiles = {each.name: each.gemm_tile for each in small.operators}
    assert tiles["mlp_up"] == "32x32" and tiles["attention"] is None and "32x32" in str(small)
    assert small.ttft_ms > 1.5 * usual.ttft_ms
    marlin = roofcast.estimate(
        "llama-3.1-8b", **BATCH | {"gpu": "a100"}, weight_dtype="int4", gemm_tile="64x64"
    )
    assert "leaves out qkv" in marlin.warnings[0]
    with pytest.raises(roofcast.InputError, match="does nothing in llama"):
        roofcast.estimate("llama-3.1-8b", **BATCH, engine="llama.cpp", gemm_tile="64x64")


@pytest.mark.parametrize("tile", ["128", "0x64", "-1x64", "64x64x32", "1.5x8", "512x512", "", 128])
def test_a_bad_tile_is_refused(tile):
    with pytest.raises(roofcast.InputError, match=r"--gemm-tile .* like \d+x256"):
        roofcast.estimate("llama-3.1-8b", **BATCH, gemm_tile=tile)


def test_a_table_of_kernels_has_a_column_for_the_tile(tmp_path):
    cells = [("gemm", ""), ("gemm", "32 X 32"), ("gemm", "wide"), ("relu", "32x32"), ("relu", "")]
    rows = (f"h100,{op},bf16,4096,4096,4096,{tile}" for op, tile in cells)
    (tmp_path / "kernels.csv").write_text("\n".join(["gpu,op,dtype,m,n,k,gemm_tile", *rows]))
    usual, small, bad, stray, other = roofcast.predict("kernels", tmp_path / "kernels.csv")
    assert (small["gemm_tile"], other["gemm_tile"], other["error"]) == ("32x32", None, None)
    assert small["time_us"] > 1.5 * usual["time_us"]
    assert "gemm_tile 'wide'" in bad["error"] and "not to relu" in stray["error"]


def test_real_gemms_fill_their_waves_as_the_chosen_tiles_do(shared):
    with gzip.open(shared / "samples" / "kineto-b200-vllm-shapes.json.gz") as file:
        events = json.load(file)["traceEvents"]
    calls = {e["args"]["External id"]: e for e in events if e.get("name") == "aten::addmm"}
    grids = {}
    for event in events:
        if event.get("cat") == "kernel" and (call := calls.get(event["args"].get("External id"))):
            (m, k), (_, n) = call["args"]["Input Dims"][1:3]
            grids[m, k, n] = math.prod(event["args"]["grid"])
    assert len(grids) >= 3
    for shape, blocks in grids.items():
        (tiling,) = tilings(Gemm("gemm", "bf16", *shape), load_device("b200"))
        assert tiling.waves / math.ceil(tiling.waves) == pytest.approx(blocks / 148, abs=0.1)


def counters(path):
    """Nsight Compute's metrics of a file's one kernel, from either of its layouts."""
    rows = list(csv.DictReader(line for line in path.read_text().splitlines() if line[0] == '"'))
    metrics = {row["Metric Name"]: row["Metric Value"] for row in rows if "Metric Name" in row}
    return {name: (value or "").replace(",", " ") for name, value in (rows[-1] | metrics).items()}


LONG = "SM Active Cycles", "Elapsed Cycles"


@pytest.mark.parametrize(
    "name, sms, time_us, computes, columns, within",
    [
        ("ncu-long-with-preamble.txt", 152, 406.24, True, LONG, 0.05),
        ("ncu-long.csv", 170, 6.75, False, LONG, 0.1),
        (
            "ncu-raw-wide.csv",
            92,
            68.864,
            False,
            ("sm__cycles_active.avg", "gpc__cycles_elapsed.max"),
            0.2,
        ),
    ],
)
def test_a_real_grid_gives_the_counted_sm_activity(
    shared, name, sms, time_us, computes, columns, within
):
    found = counters(shared / "formats" / name)
    active, elapsed = (float(found[column].replace(" ", "")) for column in columns)
    blocks = math.prod(map(int, re.findall(r"\d+", found["Grid Size"])))
    kernel = Pricer(H100, load_calibration()).kernel(Gemm("gemm", "bf16", 1, 1, 1))
    body_s = (time_us - 3) * 1e-6
    cost = Cost(body_s * computes, body_s * (not computes), 0, 3e-6)
    sm_s = active_seconds(kernel, cost, Tiling("", 1, blocks / sms))[0]
    assert sm_s / cost.total_s == pytest.approx(active / elapsed, abs=within)


def test_the_drams_active_cycles_are_its_bytes_over_its_peak(shared):
    found = counters(shared / "formats" / "ncu-raw-wide.csv")
    time_s = float(found["gpu__time_duration.sum"]) * 1e-6
    streamed = Gemm("gemm", "bf16", 1, 1000, float(found["dram__bytes.sum"]) * 500)
    like_an_l20 = load_device("l40s")  # Both have 864 GB/s.
    kernel = Pricer(like_an_l20, load_calibration()).kernel(streamed)
    dram_s = active_seconds(kernel, Cost(0, time_s, 0, 0), None)[1]
    counted = float(found["dram__cycles_active.avg.pct_of_peak_sustained_elapsed"])
    assert 100 * dram_s / time_s == pytest.approx(counted, rel=0.01)
