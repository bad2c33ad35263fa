"""Finds the commands in a script that start a job, behind their launchers. None is ever run."""

import re
from collections.abc import Iterator, Mapping, Sequence
from posixpath import basename
from typing import Any, NamedTuple

from ...engines.reading.shell import ASSIGNMENT, Command, Shell
from ...engines.table import load_table
from .files import Files, TrainerFile, literal

_DEEPEST = 4  # of functions and scripts that run others


class Launch(NamedTuple):
    """A command that starts a job."""

    tool: str  # as the program tells it, or else empty
    path: str  # of the script
    program: str  # a file's name, a module, or a command such as `trl sft`
    words: Sequence[str]  # the program's own arguments
    launcher: str  # empty for a program that starts its own processes
    launcher_flags: dict[str, Any]  # without dashes in front, and with underscores within
    environment: Mapping[str, str]

    @property
    def is_told_by_program(self) -> bool:
        """Whether the program's name tells the tool, and not just its flags."""
        return self.program in load_table("trainer_files").facts["programs"]

    @property
    def nodes(self) -> int | None:
        """How many nodes the job has, or None if only running the script would tell."""
        return _whole(self._stated("nodes", 1))

    @property
    def gpus(self) -> int | None:
        """How many processes the job has, or None if the command does not say."""
        if total := _whole(self._stated("processes")):
            return total
        devices = str(self.environment.get("CUDA_VISIBLE_DEVICES", ""))
        devices = str(self._stated("devices", devices)).rpartition(":")[2]
        visible = devices.count(",") + 1 if re.fullmatch(r"\d+(,\d+)*", devices) else None
        if self.launcher == "python" and self.program.endswith(".py"):
            return 1
        each = _whole(self._stated("node_processes")) or visible
        return each * self.nodes if each and self.nodes else None

    def _stated(self, meaning: str, default: object = None) -> Any:
        stated = {**self.environment, **self.launcher_flags}
        names = load_table("trainer_files").facts["counts"][meaning]
        return next((stated[name] for name in names if name in stated), default)


def _whole(value: object) -> int | None:
    value = literal(value)
    return value if type(value) is int and value > 0 else None


def launches(files: Files, script: TrainerFile) -> list[Launch]:
    """Return the jobs that a script starts, in order."""

    def read_file(name: str) -> str | None:
        file = files.named(name, script.path) if name.endswith(".sh") else None
        return file.text if file else None

    shell = Shell(Command((), {}, read_file))
    found = (_launch(command, script.path) for command in _commands(script.text, shell, 0))
    return [launch for launch in found if launch]


def _commands(text: str, shell: Shell, depth: int) -> Iterator[Command]:
    for command in shell.commands(text) if depth <= _DEEPEST else ():
        program, *words = command.words
        if program == "eval":
            yield from _commands(" ".join(words), shell, depth + 1)
        elif program in shell.functions:
            with shell.called(command):
                yield from _commands(shell.functions[program], shell, depth + 1)
        elif program in ("source", ".") and words:
            yield from _commands(shell.read_file(words[0]) or "", shell, depth + 1)
        elif "-c" in words[:-1] and {"bash", "sh"} & set(map(basename, command.words)):
            yield from _commands(words[words.index("-c") + 1], shell, depth + 1)
        else:
            yield command


def _launch(command: Command, path: str) -> Launch | None:
    facts = load_table("trainer_files").facts
    words, environment = list(command.words), dict(command.environment)
    launcher = ""
    flags: dict[str, Any] = {}
    if basename(words[0]) in facts["commands"]["inert"]:
        return None
    if words[0].startswith("--") and "--seq-length" in words:  # the flags that `train` prints
        return Launch("megatron", path, "", words, launcher, flags, environment)
    while words:
        if name := _opening(words, facts["launchers"]):
            launcher = facts["launchers"][name]
            flags, words = _launcher_flags(words[len(name.split()) :], launcher)
        elif name := _opening(words, facts["programs"]):
            rest = words[len(name.split()) :]
            return Launch(facts["programs"][name], path, name, rest, launcher, flags, environment)
        elif launcher:
            tool = facts["programs"].get(launcher, "")
            return Launch(tool, path, basename(words[0]), words[1:], launcher, flags, environment)
        elif assigned := ASSIGNMENT.match(word := words.pop(0)):
            environment[assigned[1]] = word[assigned.end() :]
    return None


def _opening(words: Sequence[str], patterns: Mapping[str, str]) -> str | None:
    """Return the one of these commands that the words begin with."""
    start = " ".join([re.sub(r"^python[\d.]+$", "python", basename(words[0])), *words[1:3], ""])
    return next((name for name in patterns if start.startswith(f"{name} ")), None)


def _launcher_flags(words: Sequence[str], launcher: str) -> tuple[dict[str, Any], list[str]]:
    """Return a launcher's own flags, and the words from its program on."""
    switches = load_table("trainer_files").facts["commands"]["switches"]
    flags: dict[str, Any] = {}
    rest = list(words)
    while rest and rest[0].startswith(("-", "$")) and not rest[0].endswith(".py"):
        name, equals, value = rest.pop(0).partition("=")
        if name.startswith("$"):  # It stands for flags that only running would tell.
            continue
        name = name.lstrip("-").replace("-", "_")
        is_switch = launcher == "python" or name in switches or not rest or rest[0][:2] == "--"
        flags[name] = value if equals else True if is_switch else rest.pop(0)
    return flags, rest
