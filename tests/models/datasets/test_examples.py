import json

import numpy as np
import pytest

from roofcast.models.base.errors import InputError
from roofcast.models.datasets.examples import read_examples

LENGTHS = [5, 1200, 30]


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def read(tmp_path, text, name="data.txt"):
    (tmp_path / name).write_text(text)
    return read_examples(tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [
        "5\n1200\n30\n",
        "5\r\n1200\r\n\r\n30",
        "[5, 1200, 30]",
        json.dumps(LENGTHS, indent=2),
        json.dumps({"lengths": LENGTHS}),
        "id,length\n0,5\n1,1200\n2,30\nTotal,1235\n",
        lines({"length": str(n)} for n in LENGTHS),
        "Length\n5\n1200\n30\n",
        'id,num_tokens,text\n0,5,a\n1,"1,200",b\n2,30,c\n',
        "ContextTokens;GeneratedTokens\n4;1\n1000;200\n10;20\n",
        "input_ids\n" + "".join(f'"{[7] * n}"\n' for n in LENGTHS),
        lines({"input_ids": [7] * n, "labels": [7] * n, "text": "a"} for n in LENGTHS),
        lines({"prompt_tokens": n - 2, "completion_tokens": 2} for n in LENGTHS),
        json.dumps([{"length": n} for n in LENGTHS], indent=1),
        "5, 1200, 30\n",
        "".join(f"{n:.18e}\n" for n in LENGTHS),
        lines([7] * n for n in LENGTHS),
        json.dumps([[7] * n for n in LENGTHS]),
        "input_ids\n" + "".join(f"[{' 7' * n}]\n" for n in LENGTHS),
        "length,count\n5,1\n8,0\n1200,1\n30,1\n",
    ],
)
def test_counts_in_any_form_give_the_same_lengths(tmp_path, text):
    examples = read(tmp_path, text)
    assert examples.tokens.tolist() == LENGTHS
    assert not examples.is_estimated


@pytest.mark.parametrize(
    ("text", "field"),
    [
        ("id,n_chars,sample_len\n0,9,5\n1,9,1200\n2,9,30\n", "sample_len"),
        (",0\n0,5\n1,1200\n2,30\n", "0"),
        ("count\n5\n1200\n30\n", "count"),
        (lines({"id": 3, "source": "web", "n_tok": n} for n in LENGTHS), "n_tok"),
    ],
)
def test_a_field_with_another_name_is_taken_and_named(tmp_path, text, field):
    examples = read(tmp_path, text)
    assert (examples.tokens.tolist(), examples.guess) == (LENGTHS, field)


def test_a_histogram_repeats_its_lengths(tmp_path):
    assert read(tmp_path, "tokens,count\n5,3\n30,1\n").tokens.tolist() == [5, 5, 5, 30]


def test_a_tables_answer_counts_under_any_name(tmp_path):
    text = f"id,instruction,code\n1,{'x' * 40},{'x ' * 180}\n"
    assert read(tmp_path, text).tokens.tolist() == [100]


def test_a_cell_may_hold_a_book(tmp_path):
    assert read(tmp_path, "text\n" + "x" * 400_000).tokens.tolist() == [100_000]


@pytest.mark.parametrize(
    ("record", "tokens"),
    [
        ({"text": "x" * 400}, 100),
        ({"text": "語" * 400}, 300),
        ({"instruction": "x" * 40, "input": "x" * 40, "output": "x" * 320}, 100),
        ({"prompt_tokens": 90, "completion": "x" * 40}, 100),
        ({"question": "x" * 396, "answer": 1234}, 100),
        ({"messages": [{"role": "user", "content": "x" * 184}] * 2}, 100),
        ({"conversations": [{"from": "human", "value": "x" * 384}]}, 100),
        ({"system": "x" * 200, "conversations": [{"from": "human", "value": "x" * 184}]}, 100),
        ({"instruction": "x" * 40, "code": "x " * 180, "id": "abcd"}, 100),
        ({"article": "x " * 180, "highlights": "x " * 20}, 100),
    ],
)
def test_a_text_is_estimated_from_its_bytes(tmp_path, record, tokens):
    examples = read(tmp_path, lines([record]))
    assert (examples.tokens.tolist(), examples.is_estimated) == ([tokens], True)


def test_a_pairs_prompt_counts_once(tmp_path):
    def dialogue(answer):
        return [{"content": "x" * 24}, {"content": "x" * answer}]

    apart = {"prompt": "x" * 40, "chosen": "x" * 40, "rejected": "x" * 80}
    inside = {"prompt": "x" * 24, "chosen": dialogue(24), "rejected": dialogue(64)}
    examples = read(tmp_path, lines([apart, inside]))
    assert np.array_equal([examples.tokens, examples.shorter_tokens], [[30, 30], [20, 20]])
    assert examples.prompt_tokens.tolist() == [10, 6]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "neither a count"),
        ("[]", "holds no examples"),
        ("a,b\n1,2\n", "neither a count"),
        ('{"length": 3}\n{"label": 1}\n', "line 2: has neither"),
        ('{"length": 3}\n{"length": -4}\n', "line 2: length is '-4'"),
        ('{"length": 3}\n{"length": ', "line 2"),
        ('{"prompt_tokens": null, "output_tokens": 3}', "line 1: has a completion and no prompt"),
        ("length\n3\nmany\n", "line 3: length is 'many'"),
        ("3\n4\nmany\n", "line 3: length is 'many'"),
        ("3\n4.5\n", "line 2"),
        ("3,4\n5,6\n", "neither a count"),
        ("input_ids\n[1 2 ... 9]\n", "line 2: has a list that was shortened"),
        ("length,count\n3,1000000000000\n", "has over 100,000,000 examples"),
    ],
)
def test_a_bad_file_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(InputError, match=f"data.txt.*{message}"):
        read(tmp_path, text)
