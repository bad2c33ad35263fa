"""Time and peak memory of `inspect` on a million events, beside Holistic Trace Analysis's load.

    python benchmarks/speed/million_event_trace.py ../shared/formats/kineto-a100-nccl.json.gz \
        .oracle-env/bin/python

The trace is the given one, repeated end to end with fresh ids. The second argument is a Python
that has Holistic Trace Analysis. Without it, only `inspect` is measured.
"""

import gzip
import json
import math
import sys
import tempfile
from pathlib import Path

from commands import measure

EVENTS = 1_000_000
IDS = ("correlation", "External id", "Sequence number", "wait_on_cuda_event_record_corr_id")
HTA_LOAD = """
import logging, sys
from hta.trace_analysis import TraceAnalysis
logging.disable()
TraceAnalysis(trace_dir=sys.argv[1])
"""


def write_repeated(sample: Path, path: Path) -> int:
    """Write the long trace, an event a line, and return how many events it has."""
    header = json.loads(gzip.decompress(sample.read_bytes()))
    skipped = (None, "Trace")  # names of threads, and the range of the whole recording
    events = [event for event in header.pop("traceEvents") if event.get("cat") not in skipped]
    first_us = min(event["ts"] for event in events)
    span_us = math.ceil(max(event["ts"] + event.get("dur", 0) for event in events) - first_us)
    ids = [(e["args"], key) for e in events for key in IDS if e.get("args", {}).get(key, -1) >= 0]
    ids += [(event, "id") for event in events if "id" in event]
    id_step = 1 + max(holder[key] for holder, key in ids)
    steps = [event for event in events if event["name"].startswith("ProfilerStep#")]
    repeats = math.ceil(EVENTS / len(events))
    with path.open("w") as file:
        file.write(json.dumps({"schemaVersion": 1} | header, indent=1)[:-1] + ',"traceEvents": [\n')
        for repeat in range(repeats):
            file.write(",\n" * (repeat > 0) + ",\n".join(map(json.dumps, events)))
            for event in events:
                event["ts"] = round(event["ts"] + span_us, 3)
            for holder, key in ids:
                holder[key] += id_step
            for step in steps:
                step["name"] = f"ProfilerStep#{int(step['name'].split('#')[1]) + len(steps)}"
        file.write("]}")
    return repeats * len(events)


def main(sample: str, hta_python: str | None = None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        events = write_repeated(Path(sample), path)
        print(f"{events:,} events, {path.stat().st_size / 1e6:,.0f} MB")
        print(measure(["inspect", str(path)]), "roofcast inspect: read, replay and diagnose")
        if hta_python:
            print(measure(["-c", HTA_LOAD, folder], hta_python), "Holistic Trace Analysis: load")


if __name__ == "__main__":
    main(*sys.argv[1:])
