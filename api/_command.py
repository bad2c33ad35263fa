"""What makes a public function a command: its options, their checks, and its `report` page.

A command's options come from two places. Those that set a description are declared on its fields,
and arrive as `**options`. Those of the command alone are parameters, annotated with an `Option`.
A parameter with no `Option` is for Python only. The command line is built from the same table.
"""

import inspect
import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any, ParamSpec, TypeGuard, TypeVar, get_args

from roofcast.models.base.errors import InputError, flag
from roofcast.models.base.settings import Option, Options, switch, text
from roofcast.models.base.validation import check_keys
from roofcast.models.files import StrPath, about_to_write, path_text, read_text, write_text
from roofcast.models.metrics.options import METRICS_OPTIONS
from roofcast.models.metrics.urls import is_url, named_by_user
from roofcast.models.records.results import ConfigRead
from roofcast.models.scenarios.examples import scenario_path
from roofcast.models.scenarios.serving import SERVING_OPTIONS

if TYPE_CHECKING:
    from torch.nn import Module

    from roofcast.planners.trainers.editing.diffs import Editor

P = ParamSpec("P")
R = TypeVar("R")

COMMON_PANEL = "Options"  # the first panel of --help
COMMAND_OPTIONS: dict[str, Options] = {}
"""Every option of each function that has been imported, in the order of --help."""


def _output_path(key: str, given: object) -> str:
    return path_text(given)


def output_file(help: str) -> Option:
    """Declare a file to write. It is checked before any work, and cannot also be an input."""
    return Option("FILE", help, _output_path)


# The parameters that several commands share.
Model = Annotated[StrPath, SERVING_OPTIONS["model"]]
ModelOrConfig = Annotated[
    StrPath | None,
    Option("MODEL", f"{SERVING_OPTIONS['model'].help} --config may give it instead."),
]
Configs = Annotated[
    StrPath | Sequence[StrPath],
    Option(
        "FILE",
        "Take the deployment from a server's command or YAML, or from a Kubernetes, Compose, "
        "Dynamo or llm-d file. Repeat it. MODEL and other options override it.",
        is_repeated=True,
    ),
]
TrainerConfigs = Annotated[
    StrPath | Sequence[StrPath],
    get_args(Configs)[1]._replace(
        help="Take the job from a trainer's file or launch script: Axolotl, LLaMA-Factory, TRL, "
        "accelerate, DeepSpeed and others. Repeat it. MODEL and other options override it."
    ),
]
AnyConfigs = Annotated[
    StrPath | Sequence[StrPath],
    get_args(Configs)[1]._replace(
        help="Take the job from a trainer's or a server's file, manifest or launch script. Repeat "
        "it. MODEL and other options override it."
    ),
]
ScenarioFile = Annotated[StrPath, Option("SCENARIO", "A TOML file, or example:NAME.")]
GemmTile = Annotated[
    str | tuple[int, int] | None,
    Option("RxC", "Cut GEMMs into tiles of so many rows and columns, like 128x256."),
]
Gpu = Annotated[StrPath, SERVING_OPTIONS["gpu"]]
CalibrationFile = Annotated[StrPath | None, SERVING_OPTIONS["calibration"]]
Prices = Annotated[
    StrPath | None,
    Option(
        "FILE", "Your own prices: a CSV of gpu, usd_per_hour and gpus, or a SkyPilot catalogue."
    ),
]
Clouds = Annotated[
    str | Sequence[str],
    Option(
        "NAME",
        "Use this cloud's whole instances: aws, azure, gcp, lambda, datacrunch, digitalocean or "
        "runpod. Repeat it.",
        is_repeated=True,
    ),
]
Spot = Annotated[bool, Option(None, "Take instances at their spot prices, where they have one.")]
Sensitivity = Annotated[
    bool, Option(None, "Also run with each of the GPU's peaks raised, to rank the bottlenecks.")
]
MetricsWindow = Annotated[str | float | None, METRICS_OPTIONS["window"]]
Selector = Annotated[str | None, METRICS_OPTIONS["selector"]]
Report = Annotated[StrPath | None, output_file("Write one HTML page with the answer and plots.")]


def listed(given: object) -> list[Any]:
    """Return the values of a repeated option, for which Python may also give a single one."""
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def cloud_names(given: object) -> list[str]:
    """Parse the values of `cloud`."""
    return [text("cloud", name) for name in listed(given)]


def configured(
    name: str, config: object, given: Mapping[str, Any], needs_model: bool = True
) -> tuple[dict[str, Any], ConfigRead | None]:
    """Return a command's options, with `model` among them, and the `config` of its result.

    Those that are `given` override what the files of --config say.
    """
    options = {key: value for key, value in given.items() if value is not None}
    if "model" in options:
        options["model"] = _model_name(options["model"])
    read = None
    if paths := listed(config):
        if name == "train" or (name in ("memory", "calibrate") and _is_training(paths, options)):
            from roofcast.planners.trainers.reading.applying import apply_configs
        else:
            from roofcast.planners.manifests.applying import apply_configs

        options, read = apply_configs(name, paths, options, COMMAND_OPTIONS[name])
    if needs_model and "model" not in options:
        cause = "The config names no model that is known here" if read else "No model is given"
        other = "" if read else ", or --config with the file that starts your job"
        raise InputError(
            f"{cause}. Give MODEL: a name from `roofcast models`, a Hugging Face id or a "
            f"config.json{other}."
        )
    return options, read


def config_editor(
    name: str, config: StrPath | Sequence[StrPath], given: Mapping[str, Any]
) -> "Editor":
    """Return what writes a command's advice as diffs against a trainer's files."""
    from roofcast.planners.trainers.editing.diffs import Editor

    return Editor(name, listed(config), given, COMMAND_OPTIONS[name])


def _is_training(paths: Sequence[StrPath], options: Mapping[str, Any]) -> bool:
    from roofcast.models.files.kinds import file_kind

    kinds = (file_kind(path) for path in map(path_text, paths) if os.path.isfile(path))
    return "train" in options or any(kind and kind.family == "trainer" for kind in kinds)


def _model_name(given: object) -> str:
    """Refuse a deployment's file in the place of a model."""
    name = path_text(given)
    if name.lower().endswith((".json", ".gguf", ".safetensors")) or not os.path.isfile(name):
        return name
    from roofcast.models.files.kinds import file_kind, misplaced

    kind = file_kind(name)
    if kind and kind.family in ("trainer", "benchmark", "metrics", "startup", "traffic"):
        raise misplaced(name, kind, "a model")
    if (kind and kind.family == "deployment") or name.lower().endswith((".yaml", ".yml", ".sh")):
        title = kind.title if kind else "a deployment"
        raise InputError(f"{name}: seems to be {title}, not a model. Give it as --config {name}.")
    return name


def is_module(given: object, example_inputs: object) -> TypeGuard["Module"]:
    """Whether a torch module is given, which then needs inputs. This does not import torch."""
    if not hasattr(given, "named_parameters"):
        return False
    if example_inputs is None:
        raise InputError("A module needs example_inputs: a tensor, a tuple or a dict of them.")
    return True


def command(
    declared: Options | None = None, common: tuple[str, ...] = ()
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Make a function a command, whose `**options` are the `declared` ones.

    `common` names the options that --help shows first; by default it shows all together. The
    function gets its own parameters parsed and checked, and `**options` as they were given, for
    it to merge with a scenario file. A keyword that is None counts as not given.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        signature = inspect.signature(function)
        own = {
            name: parameter.annotation.__metadata__[0]
            for name, parameter in signature.parameters.items()
            if hasattr(parameter.annotation, "__metadata__")
        }
        gathered = {key: option for key, option in (declared or {}).items() if key not in own}
        options = own | gathered
        first = {key: options[key]._replace(panel=COMMON_PANEL) for key in common or options}
        COMMAND_OPTIONS[function.__name__] = first | options | first
        shown = _spelled_out(signature, gathered)

        @wraps(function)
        def call(*arguments: P.args, **keywords: P.kwargs) -> R:
            check_keys(keywords, shown.parameters)
            try:
                bound = shown.bind(*arguments, **keywords)
            except TypeError as error:
                raise TypeError(f"{function.__name__}(): {error}") from None
            given = _given(bound)
            with named_by_user(_urls(given.values())):
                return _run(function, given, own)

        vars(call)["__signature__"] = shown
        types = {name: parameter.annotation for name, parameter in shown.parameters.items()}
        call.__annotations__ = types | {"return": shown.return_annotation}
        helps = (f"\n    {key}: {option.help}" for key, option in options.items() if option.help)
        call.__doc__ = f"{inspect.getdoc(function)}\n\nOptions:{''.join(helps)}"
        return call

    return decorate


def _spelled_out(signature: inspect.Signature, gathered: Options) -> inspect.Signature:
    """Return the signature that `help` and notebooks show, with every name and its plain type."""
    parameters = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            types = get_args(parameter.annotation)[0].__annotations__  # of Unpack[SomeOptions]
            parameters += [
                inspect.Parameter(
                    key, parameter.KEYWORD_ONLY, default=None, annotation=_plain(types.get(key))
                )
                for key in gathered
            ]
        else:
            parameters.append(parameter.replace(annotation=_plain(parameter.annotation)))
    return signature.replace(parameters=parameters)


def _plain(annotation: Any) -> object:
    """Return a type without its `Option`. One that is imported only to check types stays text."""
    if hasattr(annotation, "__metadata__"):
        annotation = annotation.__origin__
    return getattr(annotation, "__forward_arg__", annotation)


def _given(bound: inspect.BoundArguments) -> dict[str, Any]:
    """Return the arguments in the signature's order, less those that leave the default."""
    given = {}
    for name, value in bound.arguments.items():
        default = bound.signature.parameters[name].default
        if default is inspect.Parameter.empty or not (value is None or value is default):
            given[name] = value
    return given


def _urls(values: Iterable[object]) -> Iterator[str]:
    """Yield the URLs that are given outright, and not in a file that anyone may have written."""
    for value in values:
        yield from filter(is_url, value if isinstance(value, list | tuple) else [value])


def _run(function: Callable[..., R], given: dict[str, Any], own: Options) -> R:
    """Check the function's own arguments, call it, and write its report if one is asked for."""
    parsed = {
        key: (option.parse if option.metavar else switch)(key, given[key])
        for key, option in own.items()
        if key in given
    }
    for key, value in parsed.items():
        own[key].check(key, value)
    report = given.pop("report", None)
    if report is not None and not os.fspath(report).lower().endswith((".html", ".htm")):
        raise InputError(f"--report {report} is a web page. End its name in .html.")
    with about_to_write(str(parsed[key]) for key in parsed if own[key].parse is _output_path):
        result = function(**given | parsed)
        if report is not None:
            write_text(report, _report_page(function.__name__, given, result))
    return result


def _report_page(name: str, given: dict[str, Any], result: Any) -> str:
    """Return the result's HTML page, with the command line and the scenario that repeat it."""
    from roofcast.reports.pages import page

    subject_key, subject = next(iter(given.items()))
    scenario = None if subject_key in ("file", "config") else scenario_path(subject)
    return page(result, _command_line(name, given), read_text(scenario) if scenario else None)


def command_text(function: Callable[..., object], arguments: Mapping[str, object]) -> str:
    """Return the command line that calls a command with those of `arguments` that it takes."""
    signature = inspect.signature(function)
    taken = {key: value for key, value in arguments.items() if key in signature.parameters}
    return _command_line(function.__name__, _given(signature.bind(**taken)))


def _command_line(name: str, given: dict[str, Any]) -> str:
    keywords = list(given.items())
    words = ["roofcast", name]
    if keywords[0][0] != "config":  # Only that option lets the first argument be left out.
        words += map(os.fspath, listed(keywords.pop(0)[1]))
    for key, value in keywords:
        option = COMMAND_OPTIONS[name].get(key)
        words += _command_words(key, value, bool(option and option.is_repeated))
    return shlex.join(words)


def _command_words(key: str, value: object, is_repeated: bool) -> Iterator[str]:
    """Spell an argument for the command line. A function has no spelling, so its name stands in."""
    if isinstance(value, bool):
        yield flag(key if value else f"no_{key}")
        return
    if isinstance(value, Mapping):
        value = [f"{name}={each}" for name, each in value.items()]
    texts = [str(getattr(item, "__name__", item)) for item in listed(value)]
    for word in texts if is_repeated else [",".join(texts)]:
        yield from (flag(key), word)
