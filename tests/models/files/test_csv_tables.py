"""A table's separator, header and numbers."""

import csv
import io

import pytest

from roofcast import InputError
from roofcast.models.files.csv_tables import Table


def test_a_cell_may_repeat_its_columns_unit_and_no_other(write):
    (row,) = Table(write("t.csv", "ttft_ms,e2e_s\n41.5 ms,41.5 ms"), ["ttft_ms"])
    assert row.number("ttft_ms") == 41.5
    with pytest.raises(InputError, match="not a number"):
        row.number("e2e_s")


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONNUMERIC, csv.QUOTE_ALL])
def test_what_the_csv_module_writes_is_read_back(write, separator, quoting):
    header = ["owner's note", "Cost, USD", "gpu", "user's id", "n"]
    rows = [["a; b, c", 2, "h100", 'the "big" one', 8]]
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows(
        [["GPU list, May"], header, *rows]
    )
    table = Table(write("t.csv", text.getvalue()), ["gpu", "n"])
    assert table.columns == header
    assert [(row.line, row.cells) for row in table] == [(3, list(map(str, rows[0])))]
