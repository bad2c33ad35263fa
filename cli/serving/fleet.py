"""`roofcast fleet`."""

from typing import Annotated

from ...models.base.settings import taking
from ...models.scenarios.options import FLEET_GROUPS
from .. import options as o
from ..output import call, show


@taking(*FLEET_GROUPS, annotate=o.as_option)
def fleet(
    scenario: o.Scenario,
    gpu: o.Gpu = None,
    replicas: Annotated[str | None, o.design("N", "Each service's replicas, at the most.")] = None,
    spare: Annotated[str | None, o.design("N", "Of those, how many stand by, loaded.")] = None,
    rate: o.Rate = None,
    prices: o.Prices = None,
    cautious: o.Cautious = None,
    seed: o.Seed = None,
    calibration: o.Calibration = None,
    over_time: Annotated[str | None, o.general("FILE", "Write each tick's state, as CSV.")] = None,
    report: o.Report = None,
    as_json: o.Json = False,
    **design: object,
) -> None:
    """A cluster over time: autoscaling, power budgets, shared GPUs and failures."""
    answer = call("fleet", locals())
    from ...reports.text.fleets import fleet_text

    show(answer, fleet_text, as_json)
