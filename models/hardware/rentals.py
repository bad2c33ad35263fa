"""Works out how many GPUs a row of a price list rents.

A node's price that was taken for one GPU's would make every cost several times too high. So a row
is refused if any column that roofcast does not read may hold such a count.
"""

import re
from collections.abc import Iterator

from ..base.errors import InputError
from ..files.csv_tables import Row, column_key, column_words

_KNOWN_COLUMNS = ("gpu", "usdperhour", "date", "source")
_MACHINE = "(instance|node|vm|machine|server|host|pod|rental)"
# The columns that say how many GPUs one rental has.
_GPUS_RENTED = re.compile(rf"gpus|(gpu|accelerator)s?(per)?{_MACHINE}")
# Columns that count GPUs, whatever else their name says.
_OF_GPUS = re.compile(r"\b(n?gpus|n ?gpu|num gpu|(gpu|accelerator) (count|qty|quantity))\b")
# Columns that count something, which may be GPUs unless `_OF_OTHER_THINGS` matches too.
_COUNTING = re.compile(
    rf"gpu|accel|card|device|chip|count|qty|quantity|num|unit|size|amount|per{_MACHINE}|^n?x?$"
)
_OF_OTHER_THINGS = re.compile(
    r"cpu|core|mem|ram|gi?b$|disk|storage|price|usd|cost|hour|month|year|discount|account|watt|tdp"
)
# Any other column is suspect if it holds a usual size of a node, unless it has one of these words.
_NODE_SIZE = re.compile(r"(2|4|8|16|36|72)([.,]0+)?")
_NO_COUNT = re.compile(
    r"\b(id|index|row|rank|unnamed|zone|tier|priority|version|gen|generation|cuda|term|days?|weeks?"
    r"|tb|gbps|percent|pct|score|rating)\b"
)
# The next patterns are for cells: a count other than 1, a 1, and a description of a whole node.
_SEVERAL = r"(?:[2-9]|[1-9]\d{1,2})"
_A_COUNT = re.compile(rf"x? ?{_SEVERAL}([.,]0+)?(?![\d.,]).*|0[.,]\d+|1/\d", re.IGNORECASE)
_ONE = re.compile(r"x? ?1([.,]0+)? ?x?", re.IGNORECASE)
_TIMES = "[x*\N{MULTIPLICATION SIGN}]"
_SAYS_SEVERAL = re.compile(
    rf"(?<![a-z\d.]){_SEVERAL} ?{_TIMES}([ _-]?([a-z]+ )?[a-z]{{1,3}} ?\d|$)"  # 8 x NVIDIA H100
    rf"|(?<![a-z\d.]){_SEVERAL}([ -]?gpus?\b|[ahb]\d00\b)"  # 8-GPU and 8H100
    rf"|[a-z]\d{{2,4}}[sx]?( ?{_TIMES} ?|:){_SEVERAL}\b"  # H100x8 and H100:8
    rf"|[ahb]\d00(\.| \(|-)[248]\b|gpu-{_SEVERAL}g"  # BM.GPU.H100.8 and a3-highgpu-8g
    rf"|\bper[ -]{_MACHINE}\b",
    re.IGNORECASE,
)
# Columns that say what a price is per, and columns that name an instance type.
_SAYS_THE_UNIT = re.compile(r"\b(unit|per|basis|billing)\b")
_NAMES_AN_INSTANCE = re.compile(rf"({_MACHINE}|sku|shape|flavou?r)(type|name|size)?")
_DEAREST_GPU = 3.5  # times the shipped price; the large clouds ask about three times as much


def stated_gpus(row: Row) -> int | None:
    """Return the GPUs that a row rents, or None if it does not say. Refuse a doubtful cell."""
    columns = [name for name in row.table.columns if _GPUS_RENTED.fullmatch(column_key(name))]
    stated = {count for count in map(row.count, columns) if count is not None}
    if len(stated) > 1:
        raise InputError(f"the columns {' and '.join(columns)} disagree. Keep one, named gpus.")
    if stated:
        return stated.pop()
    for name, cell in _other_cells(row):
        if _may_count_gpus(name, cell):
            raise InputError(
                f"the column {name} has {cell[:40]!r}, which may count GPUs. If the price rents "
                "so many, rename it gpus; or else add a column gpus with the number that it rents."
            )
    return 1 if any(_OF_GPUS.search(column_words(name)) for name, _ in _other_cells(row)) else None


def check_not_an_instance(row: Row, times_usual_price: float) -> None:
    """Refuse a row with no count that names an instance and is too dear for one of its GPUs."""
    for name, cell in _other_cells(row):
        if _NAMES_AN_INSTANCE.fullmatch(column_key(name)) and times_usual_price > _DEAREST_GPU:
            raise InputError(
                f"the column {name} has {cell[:40]!r}, and the price is {times_usual_price:.0f} "
                "times one GPU's usual price. Add a column gpus with the number that it rents."
            )


def _other_cells(row: Row) -> Iterator[tuple[str, str]]:
    """Yield the name and the cell of each filled column that roofcast does not read."""
    for name in row.table.columns:
        if name.strip() and column_key(name) not in _KNOWN_COLUMNS and (cell := row.text(name)):
            yield name, cell[:200]


def _may_count_gpus(column: str, cell: str) -> bool:
    key = column_key(column)
    words = column_words(column)
    if _SAYS_SEVERAL.search(cell):
        return True
    if _SAYS_THE_UNIT.search(words) and re.match(rf"{_MACHINE}\b", cell.lower()):
        return True
    if _OF_GPUS.search(words):
        return not _ONE.fullmatch(cell)
    if _OF_OTHER_THINGS.search(key):
        return False
    if _COUNTING.search(key):
        return bool(_A_COUNT.fullmatch(cell))
    return bool(_NODE_SIZE.fullmatch(cell)) and not _NO_COUNT.search(words)
