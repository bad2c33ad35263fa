"""The types that the public functions' annotations name, and that are slow to import.

An annotation spells one as the text "roofcast._types.Plan". Editors follow that, and so does
`typing.get_type_hints`, which is the only thing that loads this module.
"""

from collections.abc import Callable
from contextlib import suppress

from roofcast.estimators.graphs.estimate import GraphRun
from roofcast.estimators.serving.point import Estimate
from roofcast.fitting.commands.bounds import Bound
from roofcast.fitting.commands.calibrate import Calibrated
from roofcast.fitting.commands.inspection import Inspection
from roofcast.fitting.commands.predict import Answer
from roofcast.fitting.commands.refit import Refit
from roofcast.planners.advice.results import Allocation
from roofcast.planners.analysis.studies import Findings
from roofcast.planners.comparison.results import Comparison
from roofcast.planners.serving.results import Plan
from roofcast.planners.sweeps.sweep import Sweep
from roofcast.planners.training.job_queue import QueueRun
from roofcast.planners.training.results import TrainingPlan
from roofcast.profilers.live.loaded import HfConfig
from roofcast.profilers.live.machine import Profile
from roofcast.sim.engine.eviction import Eviction
from roofcast.sim.fleet.results import FleetRun
from roofcast.sim.fleet.views import Controller
from roofcast.sim.metrics.results import Simulation
from roofcast.sim.serving.routers import Router

with suppress(ModuleNotFoundError):  # torch is optional
    from torch import Tensor
    from torch.nn import Module
    from torch.optim import Optimizer

    ExampleInputs = Tensor | tuple[object, ...] | dict[str, object]
    LossFunction = Callable[..., Tensor]
    OptimizerFactory = Callable[..., Optimizer]


__all__ = [
    "Allocation",
    "Answer",
    "Bound",
    "Calibrated",
    "Comparison",
    "Controller",
    "Estimate",
    "Eviction",
    "ExampleInputs",
    "Findings",
    "FleetRun",
    "GraphRun",
    "HfConfig",
    "Inspection",
    "LossFunction",
    "Module",
    "Optimizer",
    "OptimizerFactory",
    "Plan",
    "Profile",
    "QueueRun",
    "Refit",
    "Router",
    "Simulation",
    "Sweep",
    "TrainingPlan",
]
