"""The two-way tables of `data/tools/`, whose rows both write a tool's settings and read them.

`data/tools/README.md` explains the rows with examples. Serving engines and trainers share this
module. It deals in flat dicts: `syntax.py` turns those into command lines, JSON and Python.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple, Protocol

from ...models.base.shipped import shipped_toml
from ...models.serving.engines import version_key
from .syntax import Code, flattened


class Values(Protocol):
    """A job's options, and the facts that follow from them, by name. A dict will do."""

    def __getitem__(self, name: str, /) -> Any: ...


class ParsedSettings(NamedTuple):
    """What a tool's command or config says.

    `options` has roofcast's names, with those of the tool's defaults that the table records.
    `unmodelled` has every other setting, under the tool's name. Its values may be secrets, so print
    only the names.
    """

    options: dict[str, Any]
    unmodelled: dict[str, Any]


@lru_cache(maxsize=1024)
def is_between(version: str, since: str = "0", until: str | None = None) -> bool:
    """Whether a release is `since` or later, and before `until`. An unknown one is the newest."""
    key = version_key(version)
    if not key:
        return until is None
    return version_key(since) <= key and (until is None or key < version_key(until))


def _matches(value: object, wanted: object) -> bool:
    """A list stands for any of its items, and true or false for whether the value is set."""
    if isinstance(wanted, bool):
        return bool(value) is wanted
    return value in wanted if isinstance(wanted, list) else value == wanted


class Row(NamedTuple):
    """A setting or a text, and the jobs and releases that it applies to."""

    name: str = ""
    aliases: Sequence[str] = ()
    text: str = ""
    provides: str = ""
    read_only: bool = False
    # The setting's value is an option's, a computed one, or a constant.
    option: str = ""
    type: str = "number"
    default: object = None
    computed: str = ""
    value: object = True
    # Reading the setting sets these options. `means` is also a condition for writing it.
    means: Mapping[str, Any] = {}
    implies: Mapping[str, Any] = {}
    # The conditions.
    when: Mapping[str, Any] = {}
    unless: Mapping[str, Any] = {}
    any_of: Mapping[str, Any] = {}
    below: Mapping[str, float] = {}
    above: Mapping[str, float] = {}
    since: str = "0"
    until: str | None = None

    def holds(self, values: Values) -> bool:
        """Whether the job meets the row's conditions, whatever the release."""
        for key, wanted in (*self.when.items(), *self.means.items()):
            if not _matches(values[key], wanted):
                return False
        return (
            all(values[key] < limit for key, limit in self.below.items())
            and all(values[key] > limit for key, limit in self.above.items())
            and not any(_matches(values[key], wanted) for key, wanted in self.unless.items())
            and (
                not self.any_of
                or any(_matches(values[key], wanted) for key, wanted in self.any_of.items())
            )
        )

    def written(self, values: Values) -> object:
        """Return the setting's value for this job, or None if the job does not need it."""
        if self.read_only or not self.holds(values):
            return None
        source = self.option or self.computed
        value = values[source] if source else self.value
        return None if value == self.default else value

    def read(self, value: object, known: Mapping[str, Any]) -> dict[str, Any] | None:
        """Return the options that this value sets, or None if the row does not describe it.

        A constant that sets no option only accompanies others. It is understood if the options
        read so far, `known`, are enough to show that roofcast would write it too.
        """
        meant = {key: own[0] if isinstance(own, list) else own for key, own in self.means.items()}
        options = {**self.implies, **meant}
        if self.option:
            return options | {self.option: value} if self._takes(value) else None
        if self.computed:
            return options
        try:
            return options if value == self.value and (options or self.holds(known)) else None
        except KeyError:  # the condition needs a fact about the model or the GPU
            return None

    def _takes(self, value: Any) -> bool:
        """Tools use words such as `auto`, and 0 or -1, for "work it out" and for "off"."""
        if self.type == "number":
            return type(value) in (int, float) and value > 0
        return type(value) is (str if self.type == "text" else list)


class Table:
    """One file of `data/tools/`. A section is a list of rows, and a missing one is empty."""

    def __init__(self, document: Mapping[str, Any]) -> None:
        self.facts = document  # the entries that are not rows, such as the tool's title
        self.sections = {
            name: list(map(_row, entries))
            for name, entries in document.items()
            if isinstance(entries, list)
        }

    def rows(self, section: str, version: str | None = None) -> Iterator[Row]:
        """Yield the section's rows for one release, or with no `version` for every release."""
        for row in self.sections.get(section, ()):
            if version is None or is_between(version, row.since, row.until):
                yield row

    def applies(self, section: str, values: Values, version: str | None = None) -> bool:
        """Whether any row of the section applies to this job."""
        return any(row.holds(values) for row in self.rows(section, version))

    def texts(self, section: str, values: Values, version: str | None = None) -> list[str]:
        """Return the texts that apply to this job, with each {name} in them filled in."""
        rows = self.rows(section, version)
        return [row.text.format_map(values) for row in rows if row.holds(values)]

    def write(self, section: str, values: Values, version: str | None = None) -> dict[str, Any]:
        """Return this job's settings. Of several rows for one setting, the first to apply wins."""
        settings: dict[str, Any] = {}
        for row in self.rows(section, version):
            if (value := row.written(values)) is not None:
                settings.setdefault(row.name, value)
        return settings

    def read(
        self, section: str, settings: Mapping[str, Any], version: str | None = None
    ) -> ParsedSettings:
        """Turn settings into options. A later row overrides what an earlier one set.

        A computed setting stays unmodelled, since no option can give it another value.
        """
        rows = list(self.rows(section, version))
        options = flattened(self.facts.get("defaults", {}))
        options |= {row.option: row.default for row in rows if row.default is not None}
        unmodelled = dict(settings)
        for row in rows:
            for name in (row.name, *row.aliases):
                if name in unmodelled and (own := row.read(settings[name], options)) is not None:
                    options |= own
                    if not row.computed:
                        del unmodelled[name]
        return ParsedSettings(options, unmodelled)


def _row(entry: Mapping[str, Any]) -> Row:
    """TOML nests a dotted key such as `dtypes.master`, which a row keeps as one name."""
    fields: dict[str, Any] = {
        key: flattened(own) if isinstance(own, dict) and key != "value" else own
        for key, own in entry.items()
    }
    if "code" in fields:
        fields["value"] = Code(fields.pop("code"))
    return Row(**fields)


@cache
def load_table(tool: str) -> Table:
    """Return the table in `data/tools/TOOL.toml`."""
    return Table(shipped_toml(f"tools/{tool}.toml"))
