"""Runs `roofcast inspect` on the recorded traces. It needs no GPU."""

import tempfile
import traceback
import zipfile
from typing import Any

import roofcast

from .run import Run

ARCHIVE = "traces.zip"
TRACED_STEPS = 3
WHAT_IF = "decode --cuda-graphs"


def inspect_traces(run: Run) -> None:
    """Save what `inspect` says of each trace, and of the eager decode steps as CUDA graphs."""

    def inspect(name: str, path: str, **options: Any) -> None:
        try:
            run.results.save("replay", **{name: roofcast.inspect(path, **options).to_dict()})
        except Exception:
            traceback.print_exc()
            run.failures.append(name)

    if not (path := run.results.folder / ARCHIVE).exists():
        raise SystemExit(f"{path} is missing. The stage `trace` writes it.")
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(path) as archive:
        for file in archive.namelist():
            inspect(file.removesuffix(".json"), archive.extract(file, folder))
        if run.results.findings("machine")["is_gpu"]:
            inspect(WHAT_IF, archive.extract("decode.json", folder), cuda_graphs=True)
