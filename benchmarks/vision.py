"""The error of `roofcast graph` on measured steps of vision networks. It fits nothing.

python benchmarks/vision.py [TABLE.csv ...]

A table has the columns of ../shared/measured/vision.csv, which is the default.
"""

import sys
from pathlib import Path
from typing import Any

import pandas as pd

import roofcast
from roofcast.models.graphs.catalogue import load_graph

TABLE = Path(__file__).resolve().parents[2] / "shared" / "measured" / "vision.csv"


def scored(row: Any) -> dict[str, Any]:
    notes = {part.strip() for part in str(row.notes).split(";")}
    is_compiled, is_training = "compile=1" in notes, row.mode == "training"
    run = roofcast.graph(
        row.model,
        gpu=row.gpu,
        batch=row.batch,
        image_size=row.image_size,
        dtype=row.dtype,
        train=is_training,
        autocast="autocast=1" in notes,
        compile=is_compiled,
        channels_last="layout=nhwc" in notes,
    )
    low_s, high_s = run.intervals["step_s"]
    return {
        "model": row.model,
        "family": type(load_graph(row.model)).__name__,
        "mode": f"{row.mode}, {'compiled' if is_compiled else 'eager'}",
        "gpu": row.gpu,
        "error": run.step_s / row.measured_step_s - 1,
        "inside": low_s <= row.measured_step_s <= high_s,
    }


def scores(table: Path) -> pd.DataFrame:
    return pd.DataFrame(map(scored, pd.read_csv(table).itertuples()))


def summary(rows: pd.DataFrame) -> str:
    sizes = rows.error.abs()
    shares = sizes.median(), sizes.quantile(0.9), rows.error.median(), rows.inside.mean()
    return f"{len(rows):6}" + "".join(f"{share:8.0%}" for share in shares)


def main() -> None:
    for table in [Path(name) for name in sys.argv[1:]] or [TABLE]:
        rows = scores(table)
        print(f"{table}\n{'':22}  rows  median     p90    bias  inside\n{'all':22}{summary(rows)}")
        for column in ("family", "mode", "gpu"):
            print("", *(f"{key:22}{summary(own)}" for key, own in rows.groupby(column)), sep="\n")


if __name__ == "__main__":
    main()
