"""Bytes become the text that was saved."""

import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from roofcast.models.files.reading import read_start, read_text, stream_text

# Tables look nothing like prose, which misleads a guess that goes by the look of the text.
TABLES = st.text("ab,;1#\n \x1béü€µ\xa0“”", min_size=1, max_size=40)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@given(text=TABLES)
def test_any_text_comes_back_in_any_usual_encoding(tmp_path_factory, encoding, text):
    text += " é\n"  # in cp1252 that is no valid UTF-8, so the bytes have only one meaning
    path = tmp_path_factory.getbasetemp() / "text"
    path.write_bytes(text.encode(encoding))
    assert read_text(path) == read_start(path) == "".join(stream_text(path)) == text


def test_a_character_that_is_cut_in_two_loses_no_log(write):
    log = "Loading ▍▏\nGPU KV cache size: 9 tokens\n▍".encode()[:-1]
    assert "\nGPU KV cache size: 9 tokens\n" in read_text(write("log", log))


@pytest.mark.parametrize("data", [b"", "".encode("utf-8-sig")])
def test_an_empty_file_is_empty_text(write, data):
    assert read_text(write("empty", data)) == ""


def test_a_stream_joins_characters_across_its_blocks(write):
    text = "a" * 300_000 + "▍" * 300_000
    assert "".join(stream_text(write("log", gzip.compress(text.encode())))) == text
