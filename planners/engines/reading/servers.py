"""The servers that a script, a command or an engine's config describes."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ....models.base.errors import InputError, error_context, flag
from ....models.base.units import MIB
from ....models.files import StrPath, read_text, resolve_path
from ....models.scenarios.serving import SERVING_OPTIONS
from .expansion import UNKNOWN
from .facts import command_facts, is_among
from .flags import Settings, reading_table
from .options import Translation
from .programs import Start, script_starts
from .shell import Command, ReadFile, Shell, no_file

_LIMIT_BYTES = MIB
_NOTHING: Mapping[str, Any] = {}
# The options that a user gives for the rows' values of other names.
_OPTIONS = {
    "attention_tp": "tp",
    "max_model_len": "context",
    "all_context": "context",
    "slots": "max_num_seqs",
    "layers_on_gpu": "gpu_layers",
}
_MAY_BE_UNKNOWN = ("model", "draft_path", "nodes", "rank", "local_ranks")


class Server(NamedTuple):
    """What one command says. A flag that it lacks is no option, so the engine's default holds."""

    options: dict[str, Any]  # roofcast's, with `replicas` where one command starts several
    unmodelled: list[str]  # the names of the other settings that may change memory or speed
    role: str | None  # prefill or decode, for a replica of separate pools
    notes: list[str]  # what had to be assumed
    nodes: int = 1  # that the command is started on
    is_follower: bool = False  # It joins the replica of another node's command.
    passed_over: Sequence[str] = ()  # the names of the rest, such as keys and parsers


def read_script(
    text: str,
    environment: Mapping[str, str] = _NOTHING,
    version: str | None = None,
    read_file: ReadFile | None = None,
    given: Mapping[str, Any] = _NOTHING,
    folder: Path | None = None,
) -> list[Server]:
    """Return each server that a shell script starts.

    With no `version`, the flags of every release are understood. `given` has the user's own
    options, which are not applied: they stand in for the model, and for variables without a value.
    A model's relative path is looked for in `folder` first.
    """
    shell = Shell(Command((), environment, read_file or no_file))
    try:
        return _servers(script_starts(text, shell), version, given, folder)
    except RecursionError:
        raise InputError("The script is nested too deeply. Save only its command.") from None


def read_command(command: str, version: str | None = None) -> Server:
    """Invert `serve_commands`."""
    if servers := read_script(command, version=version):
        return servers[0]
    raise InputError(f"The command starts no known engine. {_programs_text()}")


def read_engine_yaml(
    document: Mapping[Any, Any], given: Mapping[str, Any] = _NOTHING, folder: Path | None = None
) -> Server | None:
    """Return the server of an engine's own config file, or None if the document is none.

    The engine is the one that knows the most of its keys, as they are written in full.
    """
    best, most = None, 0
    for engine, facts in command_facts()["engines"].items():
        settings = Settings(engine)
        settings.add_document(document if facts.get("file_flags") else {})
        others = [name for name in settings.typed if not settings.has_no_effect(name)]
        typed = (settings.typed[name] for name in others)
        modelled = sum(
            settings.is_modelled(own) or settings.is_modelled(f"--{own}") for own in typed
        )
        if modelled > most and (modelled > 1 or len(others) <= 2):
            best, most = (engine, settings), modelled
    if not best:
        return None
    server = _server(*best, None, given, folder)
    notes = [f"{note} Here it is off." for note in _false_notes(best[1], document)]
    return server._replace(notes=[*server.notes, *notes])


def read_server_file(path: StrPath, given: Mapping[str, Any] = _NOTHING) -> list[Server]:
    """Return the servers of a saved command, a script or an engine's config file.

    A file that a script names is looked for beside it, and in the working folder.
    """
    # It may have been pasted from a page, or from a terminal with its prompts.
    text = re.sub(r"(?m)^```\w*$|(?<=\\\n)> +(?=-)", "", read_text(path, _LIMIT_BYTES))
    folder = resolve_path(path).parent

    def read_file(name: str) -> str | None:
        places = (folder / name, Path(name), folder / Path(name).name)
        try:
            file = next((each for each in places if each.is_file()), None)
        except (OSError, ValueError):
            return None
        return read_text(file, _LIMIT_BYTES) if file else None

    with error_context(path):
        # A systemd unit is a script but for these two keys.
        script = re.sub(r"(?m)^Environment=", "export ", re.sub(r"(?m)^ExecStart=", "", text))
        is_config = re.match(r"""(\s*(#.*|---)\n)*\s*(\{\s*)?["']?[\w-]+["']?:\s""", text)
        if is_config and (server := read_engine_yaml(_document(text), given, folder)):
            return [server]
        if not is_config and (servers := read_script(script, {}, None, read_file, given, folder)):
            return servers
        raise InputError(
            f"starts no known engine, and is no engine's config. {_programs_text()} To size "
            "training with `memory` or `train`, give a trainer's YAML, JSON, TOML or shell script."
        )


def _programs_text() -> str:
    programs = (facts["programs"][0] for facts in command_facts()["engines"].values())
    return f"Give a command that starts one of: {', '.join(programs)}."


def _document(text: str) -> Mapping[Any, Any]:
    from ....models.files.yaml_documents import parse_yaml

    return next((each for each in parse_yaml(text) if isinstance(each, dict)), {})


def _servers(
    starts: list[Start], version: str | None, given: Mapping[str, Any], folder: Path | None
) -> list[Server]:
    """Of the commands in branches and loops that cannot be followed, each role's first counts."""
    servers = []
    seen = set()
    for place, start in enumerate(starts):
        earlier = (each.command.words for each in starts[:place])
        if not start.command.is_certain and start.command.words in earlier:  # It is a restart.
            continue
        settings, notes = _settings(start)
        server = _server(start.engine, settings, start.version or version, given, folder)
        facts = settings.facts
        variables = [
            name
            for name in start.command.environment
            if is_among(name, facts.get("variables", ""))
            and not is_among(name, command_facts()["no_effect_variables"])
        ]
        if not start.command.is_certain:
            if (kind := (server.role, server.is_follower)) in seen:
                continue
            seen.add(kind)
            notes.append("Only the first command of a loop or a branch is read, as if it ran once.")
        gpus = len(re.findall(r"[^, ]+", start.command.environment.get("CUDA_VISIBLE_DEVICES", "")))
        if start.engine == "llama.cpp" and (used := _layer_gpus(settings, gpus)):
            server.options.setdefault("pp", used)
        keys = [own for own in start.command.environment if is_among(own, command_facts()["keys"])]
        servers.append(
            server._replace(
                unmodelled=[*server.unmodelled, *variables],
                notes=[*notes, *server.notes],
                passed_over=[*server.passed_over, *keys],
            )
        )
    return servers


def _layer_gpus(settings: Settings, visible: int) -> int | None:
    """Return the GPUs that llama.cpp deals its layers to: those it is told, or all that it sees."""
    values = settings.values
    if values.get("--split-mode") == "none":
        return 1
    if named := values.get("--device", values.get("-dev")):
        return str(named).count(",") + 1
    return visible if visible > 1 else None


def _settings(start: Start) -> tuple[Settings, list[str]]:
    """Return a command's settings, with those of its variables and its config file, and notes."""
    command, notes = start.command, []
    flags, settings = Settings(start.engine), Settings(start.engine)
    flags.add_words(command.words)
    documents = []
    for name in [each for each in flags.facts.get("file_flags", ()) if each in flags.values]:
        value = flags.values[name]
        text = json.dumps(value) if isinstance(value, dict) else command.read_file(str(value))
        if text is None:
            notes.append(f"The file of its {flags.typed[name]} is not at hand, and so is left out.")
            continue
        with error_context(f"The file of {flags.typed[name]}"):
            documents.append(_document(text))
        del flags.values[name]
    settings.add_variables(command.environment)
    for document in documents:
        if start.program == flags.facts.get("ignores_false"):
            notes += _false_notes(flags, document)
            document = {key: value for key, value in document.items() if value is not False}
        settings.add_document(document)
    has_flags = flags.facts.get("has_flags_in_file") or not documents
    is_unknown = UNKNOWN.fullmatch(str(flags.values.get(model := flags.facts.get("positional"))))
    if is_unknown and model in settings.values:  # The variable stands for further flags.
        flags.positional.append(flags.values.pop(model))
        del flags.typed[model]
    for name in flags.typed:
        if has_flags or name not in settings.values:
            settings.values.pop(name, None)
            settings.values |= {name: flags.values[name]} if name in flags.values else {}
            settings.typed[name] = flags.typed[name]
    settings.positional = flags.positional
    if start.stray_flag:
        notes.append(
            f"The server does not get {start.stray_flag} or what follows it, since the line "
            "before is a comment or ends in no backslash."
        )
    return settings, notes


def _false_notes(settings: Settings, document: Mapping[Any, Any]) -> list[str]:
    """Point out the keys of a config file that a user would take to turn a default off."""
    program = settings.facts.get("ignores_false")
    return [
        f"`{program}` passes over `{key}: false`, and needs --no-{key} on its command line."
        for key, value in document.items()
        if program and value is False and settings.name(f"--{key}") in settings.can_be_off
    ]


def _server(
    engine: str,
    settings: Settings,
    version: str | None,
    given: Mapping[str, Any],
    folder: Path | None,
) -> Server:
    values, facts = settings.values, settings.facts
    served: Any = next((values[name] for name in facts["name_flags"] if name in values), [])
    served = served if isinstance(served, list) else [served]
    _check_values(engine, settings, given)
    read, left = reading_table(engine).read("settings", values, version)
    read |= {"engine": engine} | ({"engine_version": version} if version else {})

    is_follower = bool(read.pop("rank", 0))
    nodes = read.pop("nodes", 1)
    if local_ranks := read.pop("local_ranks", None):
        nodes = max(nodes, read.get("attention_dp", 1) // local_ranks)
    named_role = read.pop("named_role", None)
    translation = Translation(read, given, folder)
    translation.apply([each for each in served if isinstance(each, str)], values.get("--revision"))
    role = translation.options.pop("role", None)

    unmodelled = [settings.typed[name] for name in left if not settings.has_no_effect(name)]
    unmodelled += filter(UNKNOWN.fullmatch, settings.positional)  # They may be further flags.
    passed_over = [settings.typed[name] for name in left if settings.is_passed_over(name)]
    options, notes = translation.options, translation.notes
    role = named_role or role or None
    return Server(options, unmodelled, role, notes, nodes, is_follower, passed_over)


def _is_other_text(value: object) -> bool:
    """Whether it is text, and none of the words that engines take in the place of a number."""
    return isinstance(value, str) and value.lower() not in ("auto", "all", "none")


def _check_values(engine: str, settings: Settings, given: Mapping[str, Any]) -> None:
    """Refuse text for a number, and a variable without a value unless the user gives its option."""
    for row in reading_table(engine).rows("settings"):
        value = settings.values.get(row.name)
        key = row.option or next(iter(row.means), "")
        if key and isinstance(value, str) and (unknown := UNKNOWN.search(value)):
            key = _OPTIONS.get(key, "weight_dtype" if key in ("cast_to", "quantise_to") else key)
            if key in given and key != "model":
                del settings.values[row.name]
            elif key not in _MAY_BE_UNKNOWN:
                other = f", or give {flag(key)}" * (key in SERVING_OPTIONS)
                raise InputError(
                    f"{settings.typed[row.name]} is {unknown[0]}, whose value is not in the file. "
                    f"Write the value there{other}."
                )
        elif row.option and row.type == "number" and _is_other_text(value):
            raise InputError(f"{settings.typed[row.name]} is no number. Mend it.")
