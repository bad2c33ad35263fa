"""The folder of results, in which each is saved as soon as it is known."""

import csv
import io
import json
import zipfile
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

DONE, PARTIAL, FAILED = "done", "partial", "failed"
# A stage's process exits with one of these, or else it has failed.
PARTIAL_STATUS = 75
REFUSED_STATUS = 78
ARCHIVE = "traces.zip"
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
        text = path.read_text("utf-8-sig") if path.exists() else ""
        return list(csv.DictReader(io.StringIO(text)))

    def add_row(self, table: str, row: Mapping[str, object]) -> None:
        """Add a row, and any columns that it brings. None is an empty cell, and True is 1."""
        cells = {key: f"{v:.6g}" if isinstance(v, float | bool) else v for key, v in row.items()}
        rows: list[Mapping[str, object]] = [*self.rows(table), cells]
        text = io.StringIO()
        columns = dict.fromkeys(key for each in rows for key in each)
        writer = csv.DictWriter(text, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        self.write(self.table(table).name, text.getvalue().encode())

    def traces(self) -> dict[str, bytes]:
        """Return the traces so far, by name."""
        if not (path := self.folder / ARCHIVE).exists():
            return {}
        with zipfile.ZipFile(path) as archive:
            return {file.removesuffix(".json"): archive.read(file) for file in archive.namelist()}

    def add_trace(self, name: str, trace: bytes) -> None:
        """Add a trace to the archive, in place of any of that name."""
        data = io.BytesIO()
        with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
            for each, text in (self.traces() | {name: trace}).items():
                archive.writestr(f"{each}.json", text)
        self.write(ARCHIVE, data.getvalue())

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

    def check(self) -> None:
        """Refuse a folder with a file that is damaged, or that another program wrote."""

        def is_document() -> bool:
            entries = [*self._document().values(), *self.findings("stages").values()]
            return all(isinstance(entry, dict) for entry in entries)

        def is_table(name: str) -> bool:
            rows = self.rows(name)
            is_whole = all("id" in row and None not in (*row, *row.values()) for row in rows)
            return bool(rows and is_whole and self.findings("machine"))

        tests: dict[Path, Callable[[], object]] = {
            self.folder / "check.json": is_document,
            self.folder / ARCHIVE: self.traces,
            **{self.table(name): partial(is_table, name) for name in TABLES},
        }
        for path in filter(Path.exists, tests):
            with suppress(ValueError, TypeError, csv.Error, zipfile.BadZipFile, zlib.error):
                if tests[path]():
                    continue
            raise RefusedError(f"{path} is damaged, or is not the check's. Name another folder.")

    def _document(self) -> dict[str, Any]:
        path = self.folder / "check.json"
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
