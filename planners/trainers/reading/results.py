"""What a reader makes of a job's files: options, where each came from, and what is left over."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ....models.llm.architecture import Architecture
from ...engines.table import Row, Table
from .files import TrainerFile


class Origin(NamedTuple):
    """The setting that an option was read from."""

    path: str
    key: str


@dataclass
class JobRead:
    """A job as its files have it.

    `options` has the names of `train`'s options. `model` is a name or path as the file has it, or
    a Hugging Face config. A reader may give `micro_batches`, the steps of gradient accumulation,
    in place of `global_batch`, and gives `gpus` only if the files state it.
    """

    tool: str
    options: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, Origin] = field(default_factory=dict)  # A default has none.
    unmodelled: list[str] = field(default_factory=list)  # only names, since values may be secrets
    notes: list[str] = field(default_factory=list)
    files: list[TrainerFile] = field(default_factory=list)  # all that were opened
    has_uneven_batches: bool = False  # so `micro_batch` need not divide a rank's part of a step
    fewest_ranks: int = 1  # with fewer data-parallel ranks, the tool would run another job
    # What the tool would take in place of some `options`, given the user's method or objective.
    adapted: dict[str, Any] = field(default_factory=dict)
    # Each returns options that the tool chooses by the model, which the user may override.
    by_model: list[Callable[[Architecture], dict[str, Any]]] = field(default_factory=list)

    def take(self, table: Table, file: TrainerFile, section: str = "settings") -> None:
        """Apply a table's rows to a file, and name the settings that are left and not harmless."""
        accepted = self.apply(table.rows(section), file)
        left = (key for key in file.stated() if key not in accepted)
        self.leave(*(key for key in left if not is_harmless(key, table)))

    def apply(self, rows: Iterable[Row], file: TrainerFile) -> list[str]:
        """Apply rows to a file, in their order, and return the settings that some row accepted.

        A row that implies `approximates` answers a setting as something near it, and so names it.
        """
        settings = file.stated()
        accepted = []
        for row in rows:
            for name in filter(settings.__contains__, (row.name, *row.aliases)):
                value = settings[name]
                if not row.option and str(value).lower() == str(row.value).lower():
                    value = row.value
                if (own := row.read(value, self.options)) is not None:
                    if own.pop("approximates", False):
                        self.leave(name)
                    self.set(own, Origin(file.path, name))
                    accepted.append(name)
        return accepted

    def set(self, options: Mapping[str, Any], origin: Origin) -> None:
        """Set options that one setting gives."""
        self.options |= options
        self.origins |= dict.fromkeys(options, origin)

    def leave(self, *names: str) -> None:
        """Name settings as unmodelled, each once."""
        self.unmodelled = list(dict.fromkeys([*self.unmodelled, *names]))


def is_harmless(key: str, table: Table) -> bool:
    """Whether a pattern of the table's `harmless.names` matches a setting, or its section."""
    patterns = "|".join(table.facts.get("harmless", {}).get("names", ()))
    return bool(re.fullmatch(rf"(?:{patterns})(?:\..*)?", key))
