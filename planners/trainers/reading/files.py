"""Opens the files of a training job as flat settings, and tells the tool that each is for."""

import json
import os
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ....models.base.errors import InputError, error_context
from ....models.base.units import MIB
from ....models.files import StrPath, path_text, read_text
from ....models.files.yaml_documents import parse_yaml
from ...engines.syntax import flattened
from ...engines.table import load_table

BESIDE = ("accelerate", "deepspeed")  # the tools whose files go with a trainer's
_LIMIT_BYTES = 8 * MIB
_SCRIPT_ENDINGS = (".sh", ".bash", ".slurm", ".sbatch")
_YAML_KEY = re.compile(r"""^\s*["']?[\w.-]+["']?\s*:(?:\s|$)""", re.MULTILINE)
# A section that the whole document merges is only a template of it.
_ANCHORED = re.compile(r"^([\w.-]+): *&([\w-]+)", re.MULTILINE)
_MERGED = re.compile(r"^<<: *\*([\w-]+)", re.MULTILINE)
_TOML_SECTION = re.compile(r"^\[[\w.]+\]\s*(?:#.*)?$", re.MULTILINE)
# YAML of a length between these two is parsed in blocks.
_BLOCK_CHARACTERS = 3000
_MOST_IN_BLOCKS = 100_000
_NOT_BLOCKS = re.compile(r"(?<!\S)&\S|^(?:---|\.\.\.|%)", re.MULTILINE)  # anchors, and documents
_KEY_LINE = re.compile(r"^(?=[A-Za-z_]\w*:\s)", re.MULTILINE)
_CONTENT = re.compile(r"(?:[ \t]*(?:#.*)?\n)*+(?![A-Za-z_]\w*:\s)")  # before the first key
_SECTION = re.compile(r"([A-Za-z_]\w*): *\n(.*)", re.DOTALL)
# DeepSpeed allows comments and a last comma. The group is a string, which is kept.
_NOT_JSON = re.compile(r'("(?:[^"\\\n]|\\.)*+")|(?://|#).*|,(?=(?:\s|(?://|#).*+)*+[}\]])')
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?")
_WORDS = {"true": True, "yes": True, "false": False, "none": None, "null": None}
_KEYWORDS = ("auto", "no")  # These stay text, in lower case.
_MOST_ANCESTORS = 6  # of a file, in which a file that it names is looked for


class TrainerFile(NamedTuple):
    """One file. `tool` is empty if no key tells it, and a script has no `settings`."""

    tool: str
    path: str
    text: str
    settings: dict[str, Any]  # under dotted names

    def stated(self) -> dict[str, Any]:
        """Return the settings that are not empty, each as a `literal`."""
        values = {key: literal(value) for key, value in self.settings.items()}
        return {key: value for key, value in values.items() if value not in (None, "", [], {})}


class Files:
    """The files that the user gave, and those that they name. `texts` stand in for some of them."""

    def __init__(self, paths: Sequence[StrPath], texts: Mapping[str, str] | None = None) -> None:
        self._texts = texts or {}
        self.opened: dict[str, TrainerFile] = {}
        self.given = [self.open(path) for path in dict.fromkeys(map(path_text, paths))]

    def open(self, path: str) -> TrainerFile:
        """Return a file, which is then among the `opened` ones."""
        if path not in self.opened:
            text = self._texts[path] if path in self._texts else read_text(path, _LIMIT_BYTES)
            with error_context(path):
                settings = parse_settings(text, path)
            self.opened[path] = TrainerFile(tool_of(settings), path, text, settings)
        return self.opened[path]

    def of(self, tool: str) -> list[TrainerFile]:
        """Return the given files of one tool, in order."""
        return [file for file in self.given if file.tool == tool]

    def find(self, name: str, beside: str) -> str | None:
        """Return the path of the file that the file `beside` calls `name`, if it is at hand.

        A given file of that name comes first. A tool reads a path from the folder in which it is
        started, which is most likely the present one or one above the file.
        """
        given = (f.path for f in self.given if os.path.basename(f.path) == os.path.basename(name))
        return next(given, None) or next(filter(os.path.isfile, _places(name, beside)), None)

    def named(self, name: str, beside: str) -> TrainerFile | None:
        """Return the file that `find` finds."""
        path = self.find(name, beside)
        return self.open(path) if path else None


def _places(name: str, beside: str) -> Iterator[str]:
    folders = Path(beside).absolute().parents[:_MOST_ANCESTORS]
    yield name
    yield from (os.path.join(folder, name) for folder in folders)
    yield os.path.join(os.path.dirname(beside), os.path.basename(name))


def parse_settings(text: str, path: str = "") -> dict[str, Any]:
    """Return the settings of a JSON, TOML or YAML text under dotted names, or none for a script."""
    return dict(_parsed(text, os.path.splitext(path)[1].lower()))


@lru_cache(maxsize=16)  # Advice reads a job's files again for each change.
def _parsed(text: str, ending: str) -> dict[str, Any]:
    if text.startswith("#!") or ending in _SCRIPT_ENDINGS:
        return {}
    bare = _NOT_JSON.sub(lambda found: found[1] or "", text) if "{" in text else ""
    try:
        if isinstance(document := json.loads(bare, strict=False), dict):
            return flattened(document)
    except (ValueError, RecursionError) as error:
        if ending == ".json":
            line = f" at line {error.lineno}" if isinstance(error, json.JSONDecodeError) else ""
            raise InputError(f"is not valid JSON{line}. Mend it, or copy the file again.") from None
    if ending == ".toml" or (_TOML_SECTION.search(text) and not _YAML_KEY.search(text)):
        import tomli

        try:
            return flattened(tomli.loads(text))
        except (ValueError, RecursionError) as error:
            raise InputError(f"is not valid TOML ({error}). Mend that line.") from None
    if ending not in (".yaml", ".yml") and not _YAML_KEY.search(text):
        return {}
    if _BLOCK_CHARACTERS < len(text) < _MOST_IN_BLOCKS and not _NOT_BLOCKS.search(text):
        with suppress(InputError, RecursionError):  # The whole text tells the line of a fault.
            return flattened(_block(text))
    documents = [each for each in parse_yaml(text) if isinstance(each, dict)]
    templates = {key for key, name in _ANCHORED.findall(text) if name in _MERGED.findall(text)}
    kept = ({key: each[key] for key in each if key not in templates} for each in documents)
    return {key: value for each in kept for key, value in flattened(each).items()}


@lru_cache(maxsize=256)
def _block(text: str) -> dict[str, Any]:
    """Parse a large YAML mapping key by key, so that an edit costs only the block that it is in."""
    if len(text) > _BLOCK_CHARACTERS:
        if len(blocks := _KEY_LINE.split(text)[1:]) > 1 and not _CONTENT.match(text):
            return {key: own for block in blocks for key, own in _block(block).items()}
        if section := _SECTION.fullmatch(text):
            return {section[1]: _block(textwrap.dedent(section[2]))}
    match parse_yaml(text):
        case [dict() as mapping]:
            return mapping
    raise InputError("is no mapping.")


def tool_of(settings: Mapping[str, Any]) -> str:
    """Return the tool that these settings are for, by the marks in `trainer_files.toml`."""
    names = {*settings, *(name.partition(".")[0] for name in settings)}
    marks = load_table("trainer_files").facts["marks"]
    if "model_name_or_path" in names:  # A trainer's file may have its launcher's keys too.
        marks = {tool: own for tool, own in marks.items() if tool not in BESIDE}
    return next((tool for tool, own in marks.items() if names.intersection(own)), "")


def literal(value: object) -> Any:
    """Return text that spells a number, a truth value or nothing as that, and all else as it is.

    YAML leaves `1e9` as text, and a command line has only text.
    """
    if isinstance(value, str) and _NUMBER.fullmatch(value := value.strip()):
        value = float(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, str):
        return value
    return word if (word := value.lower()) in _KEYWORDS else _WORDS.get(word, value)
