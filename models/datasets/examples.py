"""Reads the length of each example of a training data set, in tokens."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..base.errors import InputError, error_context
from ..base.ops import Floats
from ..base.units import MOST_TOKENS
from ..files import StrPath, path_text
from .fields import Record, fields_by_part
from .records import no_lengths, records_of

BYTES_PER_TOKEN = 4  # of UTF-8 text, as is usual for English with today's tokenizers
_MESSAGE_TOKENS = 4  # that a chat template adds to a message, for its role and its two ends
_BINARY_SUFFIXES = (".parquet", ".arrow", ".npy", ".bin", ".pt", ".pkl")
_MOST_EXAMPLES = 10**8
_PAIR = {"chosen", "rejected"}


class Examples(NamedTuple):
    """The tokens of each example. A pair counts as its longer sequence, and has the other too."""

    tokens: Floats
    shorter_tokens: Floats
    prompt_tokens: Floats  # of a prompt alone; an example that names none is all prompt
    is_estimated: bool  # whether any length comes from the size of a text
    has_pairs: bool
    guess: str | None = None  # the field with an unknown name that was taken for the length


def _count(name: str, value: object) -> float:
    size = len(value) if isinstance(value, list) else value
    if isinstance(size, str) and size.strip().isdecimal():
        size = float(size)
    if isinstance(size, bool) or not isinstance(size, int | float) or not 0 <= size <= MOST_TOKENS:
        raise InputError(
            f"{name} is {str(value)[:40]!r}, which is no number of tokens from 0 to "
            f"{MOST_TOKENS:,}. Mend it."
        )
    return size


def _text_tokens(value: object) -> float:
    """Estimate the tokens of a string, or of messages with their content in any form."""
    if isinstance(value, list):
        return sum(_text_tokens(item) + _MESSAGE_TOKENS * isinstance(item, dict) for item in value)
    if isinstance(value, dict):
        return sum(_text_tokens(item) for key, item in value.items() if key not in ("role", "from"))
    return 0 if value is None else len(str(value).encode(errors="replace")) / BYTES_PER_TOKEN


def _parts(record: Record) -> tuple[dict[str, float], bool]:
    """Return the tokens of each part that a record has, and whether they are estimates."""
    keys = tuple(record)
    counts = fields_by_part(keys, "counts")
    counted = {part: _count(own[0], record[own[0]]) for part, own in counts.items()}
    if "whole" in counts or len(counts) > 1:
        return counted, False
    texts = {part: own for part, own in fields_by_part(keys, "texts").items() if part not in counts}
    parts = {
        part: sum(_text_tokens(record[key]) for key in (own if part == "prompt" else own[:1]))
        for part, own in texts.items()
    }
    if not counts and parts.keys() <= {"system", "prompt"}:  # The rest has a name of its own.
        known = [key for own in texts.values() for key in own]
        if rest := [own for key, own in record.items() if key not in known and _is_prose(own)]:
            parts["completion" if parts else "whole"] = sum(map(_text_tokens, rest))
    system = parts.pop("system", 0)
    for part in parts.keys() & {"whole", "prompt"}:
        parts[part] += system
    if system and not parts.keys() & {"whole", "prompt"}:
        parts["prompt"] = system
    chosen = record[texts["chosen"][0]] if "chosen" in texts else None
    if isinstance(chosen, list) and len(chosen) > 1:  # a whole dialogue, its prompt included
        parts |= {
            part: max(parts[part] - parts.get("prompt", 0), 0) for part in parts.keys() & _PAIR
        }
    return parts | counted, bool(parts)


def _is_prose(value: object) -> bool:
    return isinstance(value, str) and " " in value.strip()


def _sequences(parts: Mapping[str, float]) -> tuple[float, float, float]:
    """Return the tokens of an example's longer sequence, of its shorter one, and of its prompt."""
    prompt = parts.get("prompt", parts.get("whole", 0))
    if "chosen" in parts and "rejected" in parts:
        shorter, longer = sorted((parts["chosen"], parts["rejected"]))
        return prompt + longer, prompt + shorter, prompt
    tokens = parts.get("whole", prompt + parts.get("completion", parts.get("chosen", 0)))
    return tokens, tokens, prompt


def read_examples(path: StrPath) -> Examples:
    """Read JSON Lines, JSON or CSV with lengths, token ids or texts, or a bare list of lengths."""
    name = path_text(path)
    if name.lower().endswith(_BINARY_SUFFIXES):
        raise InputError(
            f"{name}: is a binary data set, which is not read. Save it as JSON Lines, as with "
            "`dataset.to_json(...)`, or save only its lengths."
        )
    rows = []  # the lengths of a record, and how many examples have them
    is_estimated = has_pairs = False
    guesses = set()
    for line, record, examples, guess in records_of(path):
        with error_context(f"{name}, line {line}"):
            parts, from_text = _parts(record)
        if not parts:
            raise no_lengths(f"{name}, line {line}")
        if parts.keys() == {"completion"}:
            raise InputError(f"{name}, line {line}: has a completion and no prompt. Give both.")
        is_estimated |= from_text
        has_pairs |= "rejected" in parts
        guesses.add(guess)
        rows.append((*map(math.ceil, _sequences(parts)), examples))
    table = np.array([each for each in rows if each[0] and each[-1]], dtype=float)
    if not table.size:
        raise InputError(f"{name}: holds no examples. Give a data set, or its lengths.")
    if table[:, -1].sum() > _MOST_EXAMPLES:
        raise InputError(f"{name}: has over {_MOST_EXAMPLES:,} examples. Give --tokens instead.")
    tokens, shorter, prompts = np.repeat(table[:, :-1], table[:, -1].astype(int), axis=0).T
    guess = min(filter(None, guesses), default=None)
    return Examples(tokens, shorter, prompts, is_estimated, has_pairs, guess)
