"""An engine's command-line options as a table, by version, and the command that it spells."""

import json
import shlex
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ...models.serving.engines import version_key
from .settings import LaunchSettings

Options = Mapping[str, object]  # True is a flag alone, and None or False is left out


class Flag(NamedTuple):
    """How the releases from `since`, and before `until`, are given one of the launch settings.

    `spell` turns the setting's value into the option's, as `Options` has them. A row with no
    `name` says that those releases need no option. Where only the releases either side of a change
    were read, the change is put at the later one.
    """

    setting: str
    name: str = ""
    spell: Callable[[Any], object] = lambda value: value
    since: str = "0"
    until: str | None = None


def is_between(version: str, since: str = "0", until: str | None = None) -> bool:
    """Whether a release is `since` or later, and before `until`. An unknown one is the newest."""
    key = version_key(version)
    if not key:
        return until is None
    return version_key(since) <= key and (until is None or key < version_key(until))


def spelled(settings: LaunchSettings, flags: Sequence[Flag], version: str) -> Options:
    """The options that give these settings to this release."""
    given = _given(settings)
    return {
        flag.name: flag.spell(given[flag.setting])
        for flag in flags
        if flag.name and flag.setting in given and is_between(version, flag.since, flag.until)
    }


def too_new(settings: LaunchSettings, flags: Sequence[Flag], version: str) -> Flag | None:
    """The first row of a setting that is needed but that this release has no way to take."""
    known = {flag.setting for flag in flags if is_between(version, flag.since, flag.until)}
    lacking = _given(settings).keys() - known
    return next((flag for flag in flags if flag.setting in lacking), None)


def _given(settings: LaunchSettings) -> dict[str, Any]:
    usual = vars(LaunchSettings())
    return {key: value for key, value in vars(settings).items() if value is not usual[key]}


def compact_json(value: object) -> str:
    """JSON with no spaces, as the value of an option."""
    return json.dumps(value, separators=(",", ":"))


def command_line(start: list[str], options: Options) -> str:
    """The words and then the options, quoted for a POSIX shell."""
    words = list(start)
    for name, value in options.items():
        if value is not None and value is not False:
            words += [name] if value is True else [name, str(value)]
    return shlex.join(words)
