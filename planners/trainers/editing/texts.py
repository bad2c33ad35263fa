"""Sets keys in the text of a config or a script, and leaves every other character as it is.

An edit is a best effort: its caller reads the result again, and drops one that says something else.
"""

import json
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import accumulate
from typing import Any

import tomli_w
import yaml

from ...engines.syntax import nested

Settings = Mapping[str, Any]
Splice = tuple[int, int, str]  # where a part of the text starts and ends, and what replaces it

_QUOTED = r""""(?:[^"\\]|\\.)*"|'[^']*'"""
_TOML_VALUE = rf"\[(?:{_QUOTED}|#.*|[^\]])*\]|{_QUOTED}|[^\s#]+"
_SHELL_WORD = rf"""(?:\$\(\(.*?\)\)|\$\{{[^}}]*\}}|(?<![\w}}])(?:{_QUOTED})|[^\s"'\\;&|()])+"""
_VARIABLE = re.compile(r'"?\$\{?(\w+)\}?"?')


def _spliced(text: str, splices: Iterable[Splice]) -> str:
    # Of two insertions at one place, the one into the inner mapping comes first.
    for start, end, new in sorted(splices, key=lambda splice: splice[:2], reverse=True):
        text = text[:start] + new + text[end:]
    return text


def edit_yaml(text: str, settings: Settings) -> str:
    """Set dotted keys in YAML or JSON. None takes a key of a block away."""
    root = _composed(text)
    if not isinstance(root, yaml.MappingNode):
        return text
    return _spliced(text, _YamlText(text).splices(root, nested(settings)))


@lru_cache(maxsize=8)
def _composed(text: str) -> yaml.Node | None:
    """JSON may be indented with tabs, and YAML may not."""
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        root: yaml.Node | None = yaml.compose(text.replace("\t", " "), loader)
    except yaml.YAMLError:
        return None
    return root


class _YamlText:
    """Finds the places in a text that YAML's nodes came from."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._line_starts = [0, *accumulate(len(line) + 1 for line in text.split("\n"))]

    def _at(self, mark: Any) -> int:
        return int(self._line_starts[mark.line] + mark.column)

    def _end(self, node: yaml.Node) -> int:
        """Return where a node's last value ends, before any comments that follow a block."""
        while isinstance(node, yaml.CollectionNode) and not node.flow_style:
            node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
        return len(self._text[: self._at(node.end_mark)].rstrip("\n"))

    def splices(self, table: yaml.MappingNode, settings: Settings) -> Iterator[Splice]:
        """Yield the changes that give a mapping these nested settings."""
        entries = {str(key.value): (key, node) for key, node in table.value}
        if new := {k: own for k, own in settings.items() if k not in entries and own is not None}:
            yield self._insertion(table, new)
        for name in settings.keys() & entries.keys():
            (key, node), value = entries[name], settings[name]
            if isinstance(value, dict) and isinstance(node, yaml.MappingNode):
                yield from self.splices(node, value)
                continue
            if value is None:
                after = self._line_starts[self._text.count("\n", 0, self._end(node)) + 1]
                yield self._line_starts[key.start_mark.line], after, ""
                continue
            start, end = self._text.index(":", self._at(key.end_mark)) + 1, self._end(node)
            if self._at(node.start_mark) < start:  # An alias stands for a node further up.
                end = start + len(re.split(r"(?<=\S)[\s,}]", self._text[start:], maxsplit=1)[0])
            old = self._text[start:end]
            kept = re.match(r" +(&\S+ +)?(?=\S)", old)
            yield start, end, (kept[0] if kept else " ") + _yaml_value(value, old, table.flow_style)

    def _insertion(self, table: yaml.MappingNode, new: Settings) -> Splice:
        first: Any = (table.value[0][0] if table.value else table).start_mark
        if table.flow_style:
            at = self._at(first) + (not table.value)
            before = self._text[at - first.column : at]
            separator = (f",\n{before}" if before.isspace() else ", ") * bool(table.value)
            return at, at, json.dumps(new)[1:-1] + separator
        text, at = self._text, self._at(first)
        lines = yaml.safe_dump(dict(new), sort_keys=False).splitlines()
        end = text.find("\n", self._end(table)) + 1
        if end:
            return end, end, "".join(f"{' ' * first.column}{line}\n" for line in lines)
        # A last line that has no end would have to change too.
        return at, at, "".join(f"{line}\n{' ' * first.column}" for line in lines)


def _yaml_value(value: object, old: str, is_json: bool | None) -> str:
    """Write a value on one line, in the manner of the one that it replaces."""
    if isinstance(value, bool) and old.strip() in ("True", "False"):
        return str(value)
    if isinstance(value, str) and not is_json and re.fullmatch(r"[a-z_][\w.-]{5,}", value, re.I):
        return value
    return json.dumps(value)


def edit_toml(text: str, settings: Settings) -> str:
    """Set keys in TOML, each of which is named with its table."""
    for name, value in settings.items():
        table, _, key = name.rpartition(".")
        written = json.dumps(value) if isinstance(value, list) else tomli_w.dumps({"": value})[5:-1]
        header = re.search(rf"^[ \t]*\[ *{re.escape(table)} *\].*", text, re.MULTILINE)
        if not header:
            text = f"{text.rstrip(chr(10))}\n\n[{table}]\n{key} = {written}\n"
            continue
        start = header.end()
        body = re.split(r"\n[ \t]*\[[\w. ]+\]", text[start:], maxsplit=1)[0]
        if old := re.search(rf"^[ \t]*{key}[ \t]*=[ \t]*({_TOML_VALUE})", body, re.MULTILINE):
            text = _spliced(text, [(start + old.start(1), start + old.end(1), written)])
        else:
            text = _spliced(text, [(start, start, f"\n{key} = {written}")])
    return text


def edit_script(text: str, settings: Settings, present: Iterable[str]) -> str:
    """Set `--flag value` or `key=value` arguments in a script. None takes a flag away.

    A new one goes before the first of the `present` arguments that stands as a word of its own.
    """
    present = [name for name in present if settings.get(name, True) is not None]
    for name, value in sorted(settings.items(), key=lambda item: item[1] is None):
        if places := list(_arguments(text, name)):
            text = _spliced(text, {_replacement(text, place, value) for place in places})
        elif value is not None:
            others = (place for other in present for place in _arguments(text, other))
            bare = (each for each in others if text[: each.start()][-1:] not in ("'", '"'))
            if anchor := next(bare, None):
                text = _spliced(text, [_new_argument(text, anchor, name, value)])
    return text


def _arguments(text: str, name: str) -> Iterator[re.Match[str]]:
    """Yield each place outside comments where an argument is written, with its `value` if any."""
    if name.replace("_", "-") not in text.replace("_", "-"):  # This spares compiling a pattern.
        return
    spelled = re.sub(r"\\-|_", "[-_]", re.escape(name))
    separator = r"=|[ \t]+(?!-[-a-z]|#|\$\{\w+\[)" if name.startswith("-") else "="
    pattern = rf"(?<![\w.-])\+*{spelled}(?![\w.-])(?:(?:{separator})(?P<value>{_SHELL_WORD}))?"
    for found in re.finditer(pattern, text):
        before = text[text.rfind("\n", 0, found.start()) + 1 : found.start()]
        if not re.search(r"(^|\s)#", before) and (found["value"] or name.startswith("-")):
            yield found


def has_argument(text: str, name: str, is_on: bool = False) -> bool:
    """Whether a script writes this argument, or with `is_on` writes it as other than false."""
    values = (str(place["value"]).lower() for place in _arguments(text, name))
    return any(not is_on or value != "false" for value in values)


def _word(value: object) -> str:
    return shlex.quote(value if isinstance(value, str) else str(value).replace(" ", ""))


def _replacement(text: str, place: re.Match[str], value: object) -> Splice:
    start, end = place.span()
    if value is None:
        if text[start - 1 : start] == text[end : end + 1] in ("'", '"'):
            start, end = start - 1, end + 1
        line_start = text.rfind("\n", 0, start) + 1
        rest = re.compile(r"[ \t]*(\\?)\n").match(text, end)
        # The last line of a continued command stays, blank, so that the next one is not joined.
        if rest and not text[line_start:start].strip():
            ends_command = not rest[1] and text[:line_start].endswith("\\\n")
            return line_start, rest.end() - ends_command, ""
        return start, end + text.startswith(" ", end), ""
    if not place["value"]:
        return end, end, "" if value is True else f" {_word(value)}"
    # A variable that serves only this argument is changed where it is set.
    if variable := _VARIABLE.fullmatch(place["value"]):
        name = variable[1]
        pattern = rf"^[ \t]*(?:export )?{name}=(?:\$\{{{name}:?-(\w+)\}}|(\w+))(?=\s)"
        assigned = list(re.finditer(pattern, text, re.MULTILINE))
        if len(assigned) == 1 and len(re.findall(rf"\b{name}\b", text)) == 2 + bool(assigned[0][1]):
            return (*assigned[0].span(assigned[0].lastindex or 0), _word(value))
    return (*place.span("value"), _word(value))


def _new_argument(text: str, anchor: re.Match[str], name: str, value: object) -> Splice:
    if name.startswith("-"):
        argument = name if value is True else f"{name} {_word(value)}"
    else:
        argument = f"{name}={_word(value)}"
    at = anchor.start()
    line_start = text.rfind("\n", 0, at) + 1
    indent = text[line_start:at]
    if indent.strip() or not line_start:
        return at, at, f"{argument} "
    is_continued = text[:line_start].rstrip().endswith("\\")
    return at, at, argument + " \\" * is_continued + f"\n{indent}"
