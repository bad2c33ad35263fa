"""The lists of modules in a `quantization_config`, as names, globs or regular expressions."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import combinations

_IN_ONE_LAYER = re.compile(r"(?<!\w)layers\.(\d{1,9})\.")
# One part of an expression, and how often it is repeated.
_PART = re.compile(r"(\(\?:|\\.|\[[^\]]+\]|.)(?:([*+?]|\{[\d,]+\})\??)?")
_CLASSES = {r"\d": "[0-9]", r"\w": "[!.]"}
_MOST_DIGITS = 3  # in the number of a layer or an expert
_LONGEST_WORD = 24  # between two dots of a module's name
_MOST_GLOBS = 4096
_MOST_DEPTH = 8  # of groups within groups


class ModuleList:
    """A checkpoint's list of modules: names, globs or `re:` expressions.

    A list may name every expert of every layer, so no look-up goes through all of it.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        self._names: set[str] = set()
        self._globs: dict[str | None, list[str]] = defaultdict(list)  # by the layer that they name
        for pattern in patterns:
            pattern = pattern.replace("language_model.", "").replace("backbone.", "model.")
            if pattern.startswith("re:"):
                globs = _as_globs(pattern.removeprefix("re:"))
            elif "*" in pattern:
                globs = [f"*.{pattern}.*"]
            else:
                self._names.add(pattern)
                continue
            for glob in globs:
                self._globs[_layer_of(glob)].append(glob)

    def has(self, modules: Sequence[str]) -> bool:
        """Whether it covers any of these. A plain name may be any run of a module's parts."""
        for module in modules:
            if self._names and not self._names.isdisjoint(_runs(module)):
                return True
            globs = self._globs[None] + self._globs[_layer_of(module)]
            if any(fnmatchcase(f".{module}.", glob) for glob in globs):
                return True
        return False


def _layer_of(name: str) -> str | None:
    found = _IN_ONE_LAYER.search(name)
    return found[1] if found else None


def _runs(module: str) -> Iterator[str]:
    """A prediction layer's runs start at its parent, or they would be those of the first layer."""
    words = module.split(".")
    ends = combinations(range(len(words) + 1), 2)
    return (".".join(words[i:j]) for i, j in ends if words[0] != "mtp" or i not in (1, 2))


def _as_globs(expression: str) -> list[str]:
    """A file's regular expression is never run, as it could take for ever. It is expanded into
    globs, and what they cannot express, such as a lookahead, raises a ValueError."""
    parts = iter([*_PART.findall(expression), (")", "")])
    globs = _choices(parts)
    if next(parts, None):
        raise ValueError(expression)
    # A name is matched with a dot after it. Without a dollar, any more may follow.
    return [f"*{glob[:-1]}." if glob.endswith("$") else f"*{glob}*" for glob in globs]


def _choices(parts: Iterator[tuple[str, str]], depth: int = 0) -> list[str]:
    """The globs of the alternatives up to the end of a group."""
    found: list[str] = []
    globs = [""]
    for part, repeat in parts:
        if part == ")" and repeat in ("", "?"):
            return found + globs + [""] * bool(repeat)
        if part == "|":
            found, globs = found + globs, [""]
            continue
        is_group = part in ("(", "(?:") and not repeat and depth < _MOST_DEPTH
        own = _choices(parts, depth + 1) if is_group else _repeated(part, repeat)
        if len(found) + len(globs) * len(own) > _MOST_GLOBS:
            break
        globs = [start + end for start in globs for end in own]
    raise ValueError(found)


def _repeated(part: str, repeat: str) -> list[str]:
    """The globs of one character, or of a class of them."""
    if part[0] in "()*+?{" or (part[0] == "\\" and part[1:].isalpha() and part not in _CLASSES):
        raise ValueError(part)
    glob = _CLASSES.get(part) or part.replace("\\d", "0-9").replace("[^", "[!").strip("\\^")
    if repeat in ("", "?"):
        return [glob, *[""] * bool(repeat)]
    if part == ".":
        return ["*" if repeat == "*" else "?*"]
    longest = _MOST_DIGITS if glob == "[0-9]" else _LONGEST_WORD
    fewest, comma, most = {"*": "0,", "+": "1,"}.get(repeat, repeat[1:-1]).partition(",")
    last = min(int((most or longest) if comma else fewest), longest)
    return [glob * count for count in range(min(int(fewest or 0), longest), last + 1)]
