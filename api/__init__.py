"""What a GPU workload will need and do, before you rent the GPUs.

Each function is the twin of a command, with the same names. Only those in `__all__` are public.
Quantities are numbers in base units, or text with a unit: "50ms", "128k".

To read the source, start at `plan` in `_serving.py`. A function reads its options, calls a planner
or the simulator, and writes any files. `_command.py` says how its options are declared. Modules
load on first use, and import the heavy ones inside their functions, so `--help` stays quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from roofcast import _types as _types
    from roofcast._catalogues import list_examples, list_gpus, list_models
    from roofcast._fitting import calibrate, compare, predict, refit
    from roofcast._fleets import fleet, sweep
    from roofcast._graphs import graph
    from roofcast._memory import FitCallback, memory, require_fit
    from roofcast._profiling import bound, inspect, profile, sample_gpus
    from roofcast._serving import allocate, estimate, plan, simulate
    from roofcast._studies import study
    from roofcast._training import train
    from roofcast.models.base.errors import DoesNotFitError, InputError

__all__ = [
    "DoesNotFitError",
    "FitCallback",
    "InputError",
    "allocate",
    "bound",
    "calibrate",
    "compare",
    "estimate",
    "fleet",
    "graph",
    "inspect",
    "list_examples",
    "list_gpus",
    "list_models",
    "memory",
    "plan",
    "predict",
    "profile",
    "refit",
    "require_fit",
    "sample_gpus",
    "simulate",
    "study",
    "sweep",
    "train",
]

_HOMES = {
    "_catalogues": ("list_examples", "list_gpus", "list_models"),
    "_fitting": ("calibrate", "compare", "predict", "refit"),
    "_fleets": ("fleet", "sweep"),
    "_graphs": ("graph",),
    "_memory": ("FitCallback", "memory", "require_fit"),
    "_profiling": ("bound", "inspect", "profile", "sample_gpus"),
    "_serving": ("allocate", "estimate", "plan", "simulate"),
    "_studies": ("study",),
    "_training": ("train",),
    "models.base.errors": ("DoesNotFitError", "InputError"),
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("roofcast.models.records.results").VERSION
    if name == "_types":
        return import_module("roofcast._types")
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = value = getattr(import_module(f"roofcast.{home}"), name)
            return value
    raise AttributeError(f"module 'roofcast' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
