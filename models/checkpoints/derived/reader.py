"""Reads a config of an unknown family by tracing its model, or says why that cannot be done."""

import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...base.errors import InputError
from ...llm.architecture import Architecture
from ...llm.blocks import Tower
from ..config import Config, as_table
from ..hf_reader import assemble
from ..towers import read_towers
from .keys import check_sizes, listed, unknown_keys
from .stack import read_parts
from .steps import ANSWER, Trace, UnexplainedError

_TIMEOUT_S = 180  # the largest models take a few seconds, once torch is imported
_OLDEST_TRANSFORMERS = (5, 27)  # as in pyproject.toml; earlier ones have other caches
_OFFLINE = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "CUDA_VISIBLE_DEVICES": ""}
_INSTALL = "With `pip install 'roofcast[torch]'`, roofcast derives a model that Transformers knows."
_RESTATE = (
    "Try a later Transformers, or give the sizes under the model_type of a family that it "
    "resembles, such as llama or qwen3_moe."
)


def derive_model(document: Mapping[str, Any], name: str, source: str) -> Architecture:
    """The model that Transformers builds from a parsed config.json, with a caveat that says so."""
    check_sizes(document)
    with _refusing(document, _INSTALL):
        if missing := [each for each in ("torch", "transformers") if not find_spec(each)]:
            raise UnexplainedError(f"this Python has no {' and no '.join(missing)}")
    with _refusing(document, _RESTATE):
        _check_transformers(str(document.get("model_type")))
        if isinstance(trace := _trace(json.dumps(document)), str):
            raise UnexplainedError(trace)
        return from_trace(trace, document, name, source)


def from_trace(trace: Trace, document: Mapping[str, Any], name: str, source: str) -> Architecture:
    """The model of a config whose trace is at hand."""
    embedding, stack, outer, modules = read_parts(trace)
    family = {
        "hidden_size": embedding.hidden,
        "max_position_embeddings": trace.context,
        "Positions": embedding.positions > 0,
        "Modules": modules,
        **({} if trace.is_decoder else {"Encoder": ""}),
    }
    config = Config(document, family)
    stated = config.hidden, config.optional("num_hidden_layers") or len(stack)
    if stated != (embedding.hidden, len(stack)):
        raise UnexplainedError(
            f"Transformers builds {len(stack)} layers of width {embedding.hidden}, and its config "
            f"has {stated[1]} of width {stated[0]}"
        )
    # A new language model may come with an image tower that is known, and so can be timed.
    if tower := read_towers(config, document).get("vision tower"):
        outer = [tower if each == Tower(tower.hidden, tower.values) else each for each in outer]
    caveat = (
        f"roofcast does not know the architecture {config.model_type[:40]!r}, so {name} is derived "
        f"from {trace.origin}. Its parameters and state are that class's; no measurement checks "
        "its speed, and an engine may not load it."
    )
    if trace.ignored_keys:
        caveat += f" That class ignores these keys of its config: {listed(trace.ignored_keys)}."
    return replace(
        assemble(config, document, name, source, embedding, stack, outer), caveats=(caveat,)
    )


@contextmanager
def _refusing(document: Mapping[str, Any], fix: str) -> Iterator[None]:
    try:
        yield
    except UnexplainedError as error:
        model_type = {**document, **as_table(document.get("text_config"))}["model_type"]
        keys = unknown_keys(document)
        raise InputError(
            f"roofcast does not understand the architecture {model_type[:40]!r}"
            f"{f', nor these keys: {listed(keys)}' if keys else ''}. It cannot derive the model, "
            f"because {error}, and will not guess at it. {fix}"
        ) from None


def _check_transformers(model_type: str) -> None:
    """Look for the type in Transformers' own lists of them, which is quicker than to import it."""
    package = distribution("transformers")
    if tuple(map(int, re.findall(r"\d+", package.version)[:2])) < _OLDEST_TRANSFORMERS:
        raise UnexplainedError(f"Transformers {package.version} is too old to be traced")
    lists = list(Path(str(package.locate_file("transformers/models/auto"))).glob("*.py"))
    if lists and not any(f'"{model_type}"' in each.read_text("utf-8") for each in lists):
        raise UnexplainedError(f"Transformers {package.version} does not know it either")


@lru_cache(maxsize=64)
def _trace(config_json: str) -> Trace | str:
    """Trace a model in a process of its own, which is offline, silent, and can be stopped.

    It starts in an empty folder, so that it cannot import a file that lies beside a model. A
    failure's cause is returned, so that it is cached too.
    """
    paths = os.pathsep.join(path for path in sys.path if path not in ("", ".", os.getcwd()))
    try:
        with tempfile.TemporaryDirectory() as folder:
            ended = subprocess.run(
                [sys.executable, "-P", "-m", str(__package__)],
                input=config_json.encode(),
                capture_output=True,
                cwd=folder,
                env={**os.environ, **_OFFLINE, "PYTHONPATH": paths},
                timeout=_TIMEOUT_S,
            )
    except subprocess.TimeoutExpired:
        return f"Transformers took over {_TIMEOUT_S} s to build and run it"
    if ended.returncode:
        lines = ended.stderr.decode(errors="replace").strip().splitlines()
        cause = lines[-1][:200] if lines else f"status {ended.returncode}"
        return f"torch or Transformers failed ({cause})"
    return ANSWER.validate_json(ended.stdout.splitlines()[-1])
