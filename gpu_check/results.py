"""The folder of results, in which each is saved as soon as it is known."""

import csv
import io
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

DONE, PARTIAL, FAILED = "done", "partial", "failed"
# A stage's process exits with one of these, or else it has failed.
PARTIAL_STATUS = 75
REFUSED_STATUS = 78
# Each table of the folder, with its kind as `roofcast predict` names it.
TABLES = {
    "kernels": "kernels",
    "power": "kernels",
    "serving": "serving",
    "training": "training",
    "memory": "memory",
}


class RefusedError(Exception):
    """The check cannot start. The text gives the cause and the fix."""


@dataclass(frozen=True)
class Results:
    """The measurement tables, and `check.json` for all that no table has a column for."""

    folder: Path

    def table(self, name: str) -> Path:
        """Return the path of one of `TABLES`."""
        return self.folder / f"{name}.csv"

    def rows(self, table: str) -> list[dict[str, str]]:
        """Return the rows that a table has so far."""
        path = self.table(table)
        return list(csv.DictReader(io.StringIO(path.read_text("utf-8")))) if path.exists() else []

    def add_row(self, table: str, row: Mapping[str, object]) -> None:
        """Add a row, and any columns that it brings. None becomes an empty cell."""
        cells = {key: f"{v:.6g}" if isinstance(v, float) else v for key, v in row.items()}
        rows: list[Mapping[str, object]] = [*self.rows(table), cells]
        text = io.StringIO()
        columns = dict.fromkeys(key for each in rows for key in each)
        writer = csv.DictWriter(text, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        self.write(self.table(table).name, text.getvalue().encode())

    def findings(self, section: str) -> dict[str, Any]:
        """Return a section of `check.json`, which is empty until something is saved there."""
        return dict(self._document().get(section, {}))

    def save(self, section: str, **findings: object) -> None:
        """Add to a section of `check.json`."""
        document = self._document() | {section: self.findings(section) | findings}
        self.write("check.json", json.dumps(document, indent=1).encode())

    def write(self, name: str, data: bytes) -> None:
        """Replace a file whole, since a stage may be stopped at any moment."""
        draft = self.folder / ".draft"
        draft.write_bytes(data)
        draft.replace(self.folder / name)

    def _document(self) -> dict[str, Any]:
        path = self.folder / "check.json"
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else {}
        except (ValueError, TypeError):
            raise RefusedError(f"{path} is not the check's own. Name another folder.") from None
