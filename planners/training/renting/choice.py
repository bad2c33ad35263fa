"""A search for layouts on one set of rented GPUs."""

import math
from typing import NamedTuple

from ....models.hardware.bills import Rental, ReplicaNeeds, rent
from ....models.training.defaults import Options
from ..candidate import Candidate
from ..question import Question
from ..refusals import startable_search
from ..search import Search


class Choice(NamedTuple):
    """GPUs to train on, their rent, and the layouts that fit on them, best first."""

    values: Options  # the question's, with what was chosen. A scenario has them.
    search: Search
    rentals: list[Rental | None]  # for each kind of node; None where it has no price
    found: list[Candidate]

    @property
    def usd_per_hour(self) -> float | None:
        """The rent of all the nodes, unless some have no price."""
        costs = [rental.usd_per_hour for rental in self.rentals if rental]
        return sum(costs) if all(self.rentals) else None

    @property
    def usd_per_step(self) -> float:
        """The cost of the best layout's step, which is infinite without a layout or a price."""
        if not (self.found and self.usd_per_hour):
            return math.inf
        return self.usd_per_hour * self.found[0].step_s / 3600


def given_choice(question: Question) -> Choice:
    """Search the GPUs that the user named, at a plain price."""
    values = question.values
    search = startable_search(question, values)
    rentals = [
        rent(question.price_list, nodes.device, [(ReplicaNeeds(1), nodes.gpus)], price)
        for nodes, price in zip(search.node_groups, (values.get("price"), None), strict=False)
    ]
    return Choice(values, search, rentals, search.fastest())
