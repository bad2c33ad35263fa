"""Time and peak memory of `inspect` on a trace of 100 MB and one of 1 GB.

    python benchmarks/speed/inspect_size.py ../shared/formats/kineto-shapes.json.gz

Each is the given trace, repeated end to end.
"""

import gzip
import json
import sys
import tempfile
from pathlib import Path

from commands import measure


def write_repeated(events: list[dict], path: Path, size_bytes: float) -> None:
    span_us = max(e["ts"] + e["dur"] for e in events) - min(e["ts"] for e in events)
    with path.open("w") as file:
        file.write('{"traceEvents": [{}')
        while file.tell() < size_bytes:
            file.write(", " + json.dumps(events)[1:-1])
            for event in events:
                event["ts"] += span_us
                if "correlation" in event.get("args", {}):
                    event["args"]["correlation"] += 10**9
        file.write("]}")


def main(sample: Path) -> None:
    events = json.loads(gzip.decompress(sample.read_bytes()))["traceEvents"]
    with tempfile.TemporaryDirectory() as folder:
        for size_bytes in (1e8, 1e9):
            path = Path(folder, "trace.json")
            write_repeated([event for event in events if "dur" in event], path, size_bytes)
            print(measure(["inspect", str(path)]), f"{size_bytes / 1e6:,.0f} MB")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
