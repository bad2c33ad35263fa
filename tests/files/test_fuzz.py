"""Damaged input gives a sound answer or a message: no traceback, no NaN and no negative time."""

import json
import math
import re
import struct
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import roofcast
from roofcast.models.base import units
from roofcast.models.records.results import flatten

ODD = [
    *("", "0", "-1", "-0.5", "0.5", "1e-320", "1e308", "1e999", "9" * 25, "9" * 400, "nan", "NaN"),
    *("inf", "Infinity", "null", "true", "[]", "{}", '""', '"x"', '"', ",", "\n", "\0", "é²", "٣"),
]
PIECES = re.compile(r'-?\d+(?:\.\d+)?|"[^"\n]*"|\w+|\n|[^\w\s]')
UNSIGNED = re.compile(r"_(s|ms|us|w|j|bytes|gib)(_low|_high)?(\.\w+)?$")


def check_sound(document):
    json.dumps(document, allow_nan=False)
    for name, value in flatten({"answer": document}):
        assert not (isinstance(value, float | int) and value < 0 and UNSIGNED.search(name)), name


@st.composite
def damaged(draw, text):
    for _ in range(draw(st.integers(1, 2))):
        pieces = list(PIECES.finditer(text))
        numbers = [piece for piece in pieces if piece[0][-1].isdigit()]
        piece = draw(st.sampled_from(numbers or pieces) | st.sampled_from(pieces))
        text = text[: piece.start()] + draw(st.sampled_from(ODD)) + text[piece.end() :]
    return text[: draw(st.just(len(text)) | st.just(len(text)) | st.integers(0, len(text)))]


@settings(max_examples=40)
@given(data=st.data())
def test_a_damaged_text_file(answer, sample_text, sample, data):
    with suppress(roofcast.InputError):
        check_sound(answer(sample, data.draw(damaged(sample_text(sample)))))


def gguf_header():
    def text(word):
        return struct.pack("<Q", len(word)) + word.encode()

    sizes = {"block_count": 1, "embedding_length": 8, "feed_forward_length": 16}
    sizes |= {"attention.head_count": 2, "context_length": 64, "vocab_size": 32}
    entries = [text("general.architecture") + struct.pack("<I", 8) + text("llama")]
    entries += [text(f"llama.{key}") + struct.pack("<II", 4, n) for key, n in sizes.items()]
    entries += [text("tokenizer.ggml.tokens") + struct.pack("<IIQ", 9, 8, 1) + text("a")]
    tensor = text("token_embd.weight") + struct.pack("<IQQIQ", 2, 8, 32, 1, 0)
    return b"GGUF" + struct.pack("<IQQ", 3, 1, len(entries)) + b"".join(entries) + tensor


TENSORS = json.dumps({"a": {"dtype": "F16", "shape": [8, 32], "data_offsets": [0, 512]}})


def with_length(header):
    return struct.pack("<Q", len(header.encode())) + header.encode()


@st.composite
def overwritten(draw, header):
    at = draw(st.integers(0, len(header) - 1))
    new = draw(st.sampled_from([bytes(8), b"\xff" * 8, b"\xff" * 4]) | st.binary(max_size=2))
    return header[:at] + new + header[at + max(len(new), 1) :]


@pytest.mark.parametrize(
    ("name", "whole", "headers"),
    [
        ("a.gguf", gguf_header(), overwritten(gguf_header())),
        ("a.safetensors", with_length(TENSORS), overwritten(with_length(TENSORS))),
        ("b.safetensors", with_length(TENSORS), damaged(TENSORS).map(with_length)),
    ],
    ids=["gguf", "safetensors bytes", "safetensors values"],
)
def test_a_damaged_checkpoint(tmp_path_factory, name, whole, headers):
    def read(header):
        (path := tmp_path_factory.mktemp("model") / name).write_bytes(header + bytes(600))
        return roofcast.memory(path, gpu="l4")

    @settings(max_examples=150)
    @given(headers)
    def check(header):
        with suppress(roofcast.InputError):
            check_sound(read(header).to_dict())

    assert read(whole).weights_bytes == 512
    check()


@pytest.mark.parametrize(
    "parse",
    [
        *(
            units.seconds,
            units.tokens,
            units.count,
            units.large_count,
            units.size_bytes,
            units.number,
        ),
        *(units.per_second, units.watts, units.megahertz),
    ],
)
@given(
    st.builds("{}{}".format, st.sampled_from(ODD), st.sampled_from(["", "k", "ms", "TiB", "/day"]))
    | st.text(max_size=8)
    | st.floats()
    | st.integers()
)
def test_any_quantity(parse, quantity):
    try:
        assert math.isfinite(parse("key", quantity))
    except roofcast.InputError as error:
        assert "--key" in str(error) and "Write it like" in str(error)
