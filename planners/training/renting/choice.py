"""A search for layouts on one set of rented GPUs."""

from typing import NamedTuple

from ....models.base.errors import InputError
from ....models.hardware.bills import Rental, ReplicaNeeds, rent
from ....models.training.defaults import Options
from ..question import Question
from ..search import Search
from .offers import Offer


class Choice(NamedTuple):
    """GPUs to train on, their rent, and the search for layouts on them."""

    search: Search
    rentals: list[Rental | None]  # for each kind of node; None where it has no price

    @property
    def values(self) -> Options:
        """The question's options, with what was chosen. A scenario has them."""
        return self.search.values

    @property
    def usd_per_hour(self) -> float | None:
        """The rent of all the nodes, unless some have no price."""
        costs = [rental.usd_per_hour for rental in self.rentals if rental]
        return sum(costs) if all(self.rentals) else None


def choice_on(question: Question, offer: Offer) -> Choice:
    """Return the search on an offer. A second kind of node is rented at its plain price."""
    values = offer.chosen(question.values)
    if values.get("other_gpus") and offer.instance:
        raise InputError(
            "--other-gpus needs a second kind of node, and one type of instance is rented. "
            "Drop it, or --cloud."
        )
    search = question.search(values)
    if len(search.node_groups) == 1:
        return Choice(search, [offer.rental])
    rentals = [
        rent(question.price_list, nodes.device, [(ReplicaNeeds(1), nodes.gpus)], price)
        for nodes, price in zip(search.node_groups, (values.get("price"), None), strict=True)
    ]
    return Choice(search, rentals)
