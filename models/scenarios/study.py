"""A study file: a scenario, and under [study] what to compare it with and what was published."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, get_args

import tomli_w

from ..base.errors import InputError
from ..base.formula import Formula
from ..base.validation import check_keys, validate
from ..files import StrPath
from .documents import Catalogue, open_scenario

FORMAT = 1  # the version of study files
STUDIES = Catalogue("studies", "study", "roofcast study --list")
_MAX_SETUPS = 32

Level = Literal["reproduced", "bounded", "limit", "cost"]
LEVELS = get_args(Level)

Options = dict[str, Any]
"""The options of one run, unparsed, as a study's file has them."""


def apply_changes(options: Options, changes: Mapping[str, Any]) -> Options:
    """Return `options` with these changes, in which `without` lists the keys to drop."""
    dropped = changes.get("without", [])
    if not isinstance(dropped, list) or not all(isinstance(key, str) for key in dropped):
        raise InputError('without is not a list of keys. Write it like without = ["kv_dtype"].')
    kept = {key: value for key, value in options.items() if key not in dropped}
    return kept | {key: value for key, value in changes.items() if key != "without"}


@dataclass(frozen=True)
class Experiment:
    """The runs of a study, and the figure to take from them. The published one is no part of it."""

    command: str  # a public function, or idea:NAME
    figure: str  # a formula over the keys of the results
    scenario: Options  # the variant: the system that is studied
    baseline: Options | None = None  # the changes that turn the variant into its baseline
    setups: list[Options] = field(default_factory=list)  # changes, each giving one figure
    shows: dict[str, str] = field(default_factory=dict)  # further formulas to print, by label

    def __post_init__(self) -> None:
        names = [n for text in (self.figure, *self.shows.values()) for n in Formula(text).names]
        if self.baseline is None and any(name.startswith("baseline.") for name in names):
            raise InputError("a formula names the baseline, but there is no [study.baseline].")
        if len(self.setups) > _MAX_SETUPS:
            raise InputError(f"has over {_MAX_SETUPS} setups. Use `roofcast sweep` for a grid.")
        if not all(isinstance(setup.get("baseline", {}), dict) for setup in self.setups):
            raise InputError("a setup's baseline is not a table. Write baseline = {key = value}.")

    def runs(self) -> list[tuple[Options, Options | None]]:
        """Return the variant and the baseline of each setup, without repeats."""
        pairs: list[tuple[Options, Options | None]] = []
        for setup in self.setups or [{}]:
            changes = dict(setup)
            own_baseline = changes.pop("baseline", {})
            variant = apply_changes(self.scenario, changes)
            baseline = None
            if self.baseline is not None:
                baseline = apply_changes(apply_changes(variant, self.baseline), own_baseline)
            if (variant, baseline) not in pairs:
                pairs.append((variant, baseline))
        return pairs

    def moved(self, own: Mapping[str, str]) -> "Experiment":
        """Return the experiment on the user's model or GPU. A baseline keeps one that it names."""

        def move(options: Options) -> Options:
            found = options | {key: own[key] for key in own.keys() & options.keys()}
            inner = {key: options[key] for key in ("services", "jobs") if key in options}
            return found | {key: list(map(move, tables)) for key, tables in inner.items()}

        tables = [self.scenario, *self.scenario.get("services", []), *self.scenario.get("jobs", [])]
        for key in own:
            if not any(key in table for table in tables):
                raise InputError(f"has no {key} to replace. Drop --{key}, or edit its --export.")
        return replace(self, scenario=move(self.scenario), setups=list(map(move, self.setups)))


@dataclass(frozen=True)
class Claim:
    """What the source published.

    `value` is the figure, or one for each setup; with `high`, it is the low end of a range.
    `above` or `below` is the claimed direction: the figure at which the idea does nothing.
    """

    text: str
    source: str
    value: float | list[float] | None = None
    high: float | None = None
    above: float | None = None
    below: float | None = None

    @property
    def values(self) -> list[float]:
        """The published figures as a list, which is empty if only a direction is claimed."""
        if isinstance(self.value, list):
            return self.value
        return [self.value] if self.value else []


@dataclass(frozen=True)
class Switch:
    """Changes to the first setup's variant that undo its mechanism, and how the figure `moves`."""

    moves: Literal["up", "down"]
    changes: Options


@dataclass(frozen=True)
class Study:
    """A published system, its experiment and its claim. `docs/using-studies.md` has the keys."""

    id: str
    name: str
    idea: str
    level: Level
    metric: str
    experiment: Experiment
    claim: Claim
    switch: Switch | None = None
    sources: list[str] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    leaves_out: str = ""
    in_fit: bool = False
    cause: str = ""
    edits: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        claim = self.claim
        setups = max(len(self.experiment.setups), 1)
        if self.level in ("reproduced", "limit") and len(claim.values) != setups:
            raise InputError(f"a {self.level} study needs a claim's value for each of its setups.")
        if self.level == "bounded" and (claim.value, claim.above, claim.below) == (None,) * 3:
            raise InputError("a bounded study needs a value or a direction. Give its claim one.")
        if self.level == "bounded" and isinstance(claim.value, list):
            raise InputError("a bounded study has one value. For a range, add high.")


def study_path(name: StrPath) -> Path:
    """Return the file of a shipped study's id, or the user's own .toml file."""
    name = os.fspath(name)
    if name.lower().endswith(".toml"):
        return Path(name).expanduser()
    return STUDIES.find(name.lower())


def _keys(kind: type) -> set[str]:
    return {each.name for each in fields(kind)}


def read_study(path: Path) -> Study:
    """Read a study, whose id is the file's name."""
    with open_scenario(path, FORMAT) as scenario:
        if not isinstance(scenario.get("study"), dict):
            raise InputError("has no [study]. Start from `roofcast study ID --export FILE`.")
        scenario.pop("format", None)
        given = scenario.pop("study")
        check_keys(given, (_keys(Study) | _keys(Experiment)) - {"id", "experiment", "scenario"})
        for key, kind in (("claim", Claim), ("switch", Switch)):
            check_keys(given[key] if isinstance(given.get(key), dict) else (), _keys(kind))
        for key in ("services", "jobs"):
            validate(list[Options], scenario.get(key, []))
        experiment = {key: given.pop(key) for key in _keys(Experiment) & given.keys()}
        experiment["scenario"] = scenario
        return validate(Study, given | {"id": path.stem, "experiment": experiment})


def study_toml(path: Path, experiment: Experiment) -> str:
    """Return a study's file for export: with this experiment, and its first setup at the top."""
    with open_scenario(path, FORMAT) as document:
        given = document["study"]
    first = experiment.runs()[0][0]
    for index, setup in enumerate(experiment.setups):
        own = apply_changes(experiment.scenario, setup)
        kept = {key: value for key, value in own.items() if key in setup or value != first.get(key)}
        dropped = sorted(first.keys() - own.keys())
        given["setups"][index] = kept | ({"without": dropped} if dropped else {})
    return tomli_w.dumps({"format": FORMAT, **first, "study": given})
