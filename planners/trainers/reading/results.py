"""What a reader makes of a job's files: options, where each came from, and what is left over."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...engines.table import Table
from .files import TrainerFile, literal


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

    def take(self, table: Table, file: TrainerFile, section: str = "settings") -> None:
        """Apply a table's rows to a file, in their order, and name the settings that are left.

        A setting is passed over if it is empty, or if a pattern of the table's `harmless.names`
        matches it. A row that sets nothing accepts its value, whatever its conditions.
        """
        settings = {key: literal(value) for key, value in file.settings.items()}
        left = {key: None for key, value in settings.items() if value not in (None, "", [], {})}
        stated = set(left)
        for row in table.rows(section):
            for name in filter(stated.__contains__, (row.name, *row.aliases)):
                value = settings[name]
                if isinstance(value, str) and not row.option and value.lower() == row.value:
                    value = row.value
                if (own := row.read(value, self.options)) is not None:
                    self.set(own, Origin(file.path, name))
                    left.pop(name, None)
        harmless = "|".join(table.facts.get("harmless", {}).get("names", ()))
        self.leave(*(key for key in left if not re.fullmatch(rf"(?:{harmless})(?:\..*)?", key)))

    def set(self, options: Mapping[str, Any], origin: Origin) -> None:
        """Set options that one setting gives."""
        self.options |= options
        self.origins |= dict.fromkeys(options, origin)

    def leave(self, *names: str) -> None:
        """Name settings as unmodelled, each once."""
        self.unmodelled = list(dict.fromkeys([*self.unmodelled, *names]))
