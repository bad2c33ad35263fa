"""The options of serving and training under their flat names, and how a row gives them."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from ..base import units
from ..base.settings import Option, OptionGroup, declared_options, parse
from ..files.csv_tables import Row
from ..training.job import Training
from .serving import SERVING_OPTIONS
from .training import TRAINING_OPTIONS

# A name that several of these share, such as `tp`, has the same parser in each.
ALL_OPTIONS = declared_options(Training) | TRAINING_OPTIONS | SERVING_OPTIONS

_BYTE_COUNT = re.compile(r"\d{7,}(\.\d+)?")  # a shorter number more likely lacks its unit
_WHOLE_NUMBER_PARSERS = (units.count, units.tokens)
_NUMBER_PARSERS = (
    units.number,
    units.large_count,
    units.seconds,
    units.per_second,
    units.watts,
    units.megahertz,
)


def parse_options(options: Mapping[str, object]) -> dict[str, Any]:
    """Return the given options in base units, without those that are None."""
    return parse(options, ALL_OPTIONS)


def read_columns(row: Row, group: type[OptionGroup], skip: Collection[str] = ()) -> dict[str, Any]:
    """Return the group's options that a measurement table's row fills in, parsed.

    The row reads the numbers, since only it knows whether its table has decimal commas. A switch
    is 0 or 1, and a time is in seconds.
    """
    options = declared_options(group)
    cells: dict[str, object] = {}
    for key, option in options.items():
        if key in skip or not option.help or not row.text(key):
            continue
        if option.metavar is None:
            cells[key] = row.number(key) != 0
        elif option.parse in _WHOLE_NUMBER_PARSERS:
            cells[key] = row.count(key)
        elif option.parse in _NUMBER_PARSERS or _is_in_bytes(option, row.text(key)):
            cells[key] = row.number(key)
        else:
            cells[key] = row.text(key)
    return parse(cells, options)


def _is_in_bytes(option: Option, text: str | None) -> bool:
    return option.parse is units.size_bytes and bool(_BYTE_COUNT.fullmatch(text or ""))
