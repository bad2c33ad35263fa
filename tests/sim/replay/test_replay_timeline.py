import gzip
import json
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest

import roofcast
from roofcast.sim.replay import timeline

NCCL = "formats/kineto-a100-nccl.json.gz"
DECODE = "samples/kineto-rocm-vllm-decode-graph.json.gz"


def exported(trace, path, **options):
    found = roofcast.inspect(trace, timeline=path, **options)
    return found, json.loads(path.read_text())["traceEvents"]


def test_the_export_has_every_kernel_once_and_no_spans_overlap_on_a_track(shared, tmp_path):
    found, events = exported(shared / NCCL, tmp_path / "out.json")
    recorded = json.loads(gzip.decompress((shared / NCCL).read_bytes()))["traceEvents"]
    kernels = [each["name"] for each in recorded if each.get("cat") == "kernel"]
    shown = [each["name"] for each in events if each.get("cat") in ("kernel", "collective")]
    assert sorted(shown) == sorted(kernels)
    tracks = defaultdict(list)
    for each in events:
        if each["ph"] == "X":
            tracks[each["tid"]].append((each["ts"], each["ts"] + each["dur"]))
    assert set(tracks) <= {each["tid"] for each in events if each["name"] == "thread_name"}
    for spans in tracks.values():
        assert all(first[1] <= second[0] + 1e-6 for first, second in pairwise(sorted(spans)))
    arrows = [each for each in events if each["ph"] in "sf"]
    assert len(arrows) == 2 * (found.kernels + found.copies)
    for arrow in arrows[::97]:
        assert any(start <= arrow["ts"] <= end for start, end in tracks[arrow["tid"]])


def test_the_export_is_of_the_replay_after_its_what_ifs(shared, tmp_path):
    found, events = exported(shared / DECODE, tmp_path / "out.json", speed_up="moe=2")
    work = [each for each in events if each.get("cat") in ("kernel", "copy")]
    span_us = max(e["ts"] + e["dur"] for e in work) - min(e["ts"] for e in work)
    assert span_us == pytest.approx(found.replay.span_us, abs=0.01)
    assert span_us < 0.7 * found.span_us
    assert "--speed-up moe=2" in events[0]["args"]["name"]


def test_a_long_export_is_cut_and_says_so(shared, tmp_path, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_NODES", 100)
    _, events = exported(shared / DECODE, tmp_path / "out.json")
    assert 50 < sum(each["ph"] == "X" and "cat" in each for each in events) <= 100
    assert "cut after" in events[0]["args"]["name"]


def test_the_plots_hold_the_times_of_the_answer(shared, tmp_path):
    found = roofcast.inspect(shared / DECODE, plot=tmp_path / "all.png")
    assert (tmp_path / "all.png").read_bytes().startswith(b"\x89PNG")
    widths_ms = [bar.get_width() for bar in found.plot("diagnosis").patches]
    assert sum(widths_ms) == pytest.approx(found.diagnosis.time_us / 1e3)
    areas = [patch.get_data() for patch in found.plot("timeline").patches]
    on_stream = [each for each in areas if each.baseline[0] > 1.5]
    busy_ms = sum((a.baseline - a.values) @ np.diff(a.edges) for a in on_stream) / 0.8
    assert busy_ms == pytest.approx(found.gpu_busy_us / 1e3, rel=0.01)


def test_a_file_with_nothing_to_replay_writes_no_timeline(shared, tmp_path):
    with pytest.raises(roofcast.InputError, match="--timeline needs a trace"):
        roofcast.inspect(shared / "formats/ncu-long.csv", timeline=tmp_path / "out.json")
    assert not list(tmp_path.iterdir())
