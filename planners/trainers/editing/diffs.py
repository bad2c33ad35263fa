"""A change of options as a diff against the files that the job was read from."""

import codecs
import difflib
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ....models.base.errors import InputError, flag
from ....models.base.settings import declared_options
from ....models.base.units import plural
from ....models.files import StrPath, open_binary, path_text
from ....models.scenarios.training import as_arguments, as_fields
from ....models.training.defaults import model_ranks, ranks_within
from ....models.training.job import Training, offload_tiers
from ....models.training.rollout import Rollout
from ..reading.applying import job_options, parsed_options
from ..reading.files import BESIDE
from ..reading.jobs import read_job
from ..reading.results import JobRead
from .keys import edited_texts

Options = Mapping[str, Any]

_DEFAULTS = as_arguments(vars(Training()))
_IN_FILES = {*_DEFAULTS, *declared_options(Rollout)}
_COUNTS = ("gpus", "dp")
_BATCHES = ("global_batch", "accumulation_steps")
_SHARDING = ("zero", "offload", "tp", "pp", "cp", "ep")
_SECRET = re.compile(
    r"(?i)(key|secret|passw(or)?d|credentials?|auth|(?<!per.)token)(?![a-z]|[-_](len|disp|loss))"
    r"|\bhf_[a-z0-9]{20}|://[^\s/]+@"
)


class Edit(NamedTuple):
    """What to change in a job's files, and the job that they then give."""

    diff: str | None  # None where no file changes, or where the lines may hold a secret
    note: str | None  # what else to do
    options: dict[str, Any]  # all of that job's, as arguments of the command
    changed: dict[str, Any]  # those of them that differ from the question's, by `train`'s names


class Editor:
    """Writes changes for the job that --config read. `given` are the user's own options."""

    def __init__(
        self, command: str, paths: Sequence[StrPath], given: Options, taken: Collection[str]
    ) -> None:
        self._command, self._paths, self._taken = command, list(map(path_text, paths)), taken
        self._given = as_arguments({k: own for k, own in given.items() if own is not None})
        self._readings: dict[str, tuple[JobRead, dict[str, Any]]] = {}
        self._edits: dict[str, Edit | None] = {}

    @property
    def overrides(self) -> dict[str, Any]:
        """The user's own options that describe the job, and not its machine or its length."""
        return {key: own for key, own in parsed_options(self._given).items() if key in _IN_FILES}

    def _read(self, given: Options, texts: Mapping[str, str]) -> tuple[JobRead, dict[str, Any]]:
        """Return the job of these texts, with its options as the command takes them."""
        key = repr((given, texts))
        if key not in self._readings:
            job = read_job(self._paths, parsed_options(given), texts)
            if self._command == "memory":
                given = as_fields(given)
            self._readings[key] = job, job_options(job, self._command, given, self._taken)[0]
        return self._readings[key]

    def edit(self, change: Options) -> Edit | None:
        """Return how to make a change, or None if the tool has no keys for it.

        The global batch stays, unless more GPUs cannot share it. A key may bring other options with
        it, so the caller must answer the edit's `options`, and not the change.
        """
        if (known := repr(change)) not in self._edits:
            try:
                edit = self._edit(as_arguments(change))
            except InputError:  # The edited files describe no job.
                edit = None
            self._edits[known] = edit
        return self._edits[known]

    def _edit(self, change: dict[str, Any]) -> Edit | None:
        stated = self._read(self._given, {})[1]
        asked = _whole(stated)
        keeps_batch = not {*stated, *change}.isdisjoint(_BATCHES)
        wanted = _changed(asked, parsed_options(change), keeps_batch)
        if wanted is None:
            return None
        # What the file is to say is no longer overridden. The machine is in no file.
        keys = [key for key in change if key in _IN_FILES and key not in _COUNTS]
        moved = {*keys, *(key for key in _BATCHES if wanted[key] != asked[key])}
        given = {key: value for key, value in self._given.items() if key not in moved}
        job, options = self._read(given, {})
        texts, settings, notes = edited_texts(job, _whole(options), wanted)
        given |= {key: change[key] for key in change.keys() - _IN_FILES - {*_COUNTS, *_BATCHES}}
        if any(wanted[key] != asked[key] for key in _COUNTS):
            given = {key: value for key, value in given.items() if key not in _COUNTS}
            gpus = wanted["gpus"] + wanted.get("rollout_gpus", 0)
            if self._read(given, texts)[0].options.get("gpus") != gpus:
                given["gpus"] = gpus
                count = plural(wanted["gpus"], "GPU")
                notes.append(f"Ask the launcher for {count}, and roofcast for --gpus {gpus}.")
        if job.tool in BESIDE:  # The trainer's own arguments are in no file here.
            got = _whole(self._read(given, texts)[1])
            batch = "global_batch" if "global_batch" in {*self._given, *change} else _BATCHES[1]
            own = (key for key in (*keys, batch) if key not in _SHARDING)
            if left := {key: wanted[key] for key in own if not _agrees(key, got, wanted)}:
                given |= left
                notes.append(f"Set {', '.join(map(flag, left))} in the trainer's own arguments.")
        edited, options = self._read(given, texts)
        got = _whole(options)
        # A key by which the files seem to be another tool's would bring that tool's defaults.
        if edited.tool != job.tool or not all(
            _agrees(key, got, wanted) for key in (*keys, "dp", "global_batch")
        ):
            return None

        if got["global_batch"] != asked["global_batch"] and not stated.keys().isdisjoint(_BATCHES):
            notes.append(f"The global batch becomes {got['global_batch']:,}.")
        if dropped := sorted(moved & self._given.keys() - given.keys()):
            notes.append(f"The file then stands for {' and '.join(map(flag, dropped))}.")
        texts = {f.path: texts[f.path] for f in job.files if texts.get(f.path, f.text) != f.text}
        diff = ""
        for file in (file for file in job.files if file.path in texts):
            path = file.path
            if path not in self._paths:
                path = os.path.relpath(path)
                notes.append(f"This changes another file, {path}, which the job names.")
            diff += _diff(path, file.text, texts[file.path])
        if any(map(_SECRET.search, changed_lines(diff))):
            told = ", ".join(f"{key} to {own}" for key, own in settings.items())
            diff = ""
            notes.insert(0, f"Set {told}. The lines may hold a secret, and so are not shown.")
        changed = {
            key: value
            for key, value in got.items()
            if key in {*_IN_FILES, *_BATCHES, *_COUNTS} and value not in (None, asked.get(key))
        }
        if not keeps_batch:
            changed.pop("global_batch", None)
        changed |= {"dp": got["dp"]} if "gpus" in changed else {}
        return Edit(diff or None, " ".join(notes) or None, options, changed)


def _whole(options: Options) -> dict[str, Any]:
    """Return a job's options with their defaults, and with each measure of its GPUs and batch."""
    own = parsed_options(options)
    whole = _DEFAULTS | own
    if "gpus" in own and "dp" not in own:
        whole["dp"] = ranks_within(whole)
    sequences = whole["dp"] * whole["micro_batch"]
    steps = own.get("accumulation_steps") or max((whole["global_batch"] or 0) // sequences, 1)
    return whole | {
        "seq_len": own.get("seq_len"),
        "gpus": whole["dp"] * model_ranks(whole),  # those that train
        "accumulation_steps": steps,
        "global_batch": whole["global_batch"] or steps * sequences,
    }


def _changed(job: Options, change: Options, keeps_batch: bool) -> dict[str, Any] | None:
    """Return the changed job, with the accumulation that keeps its global batch, if any does."""
    new = {**job, **change}
    if "gpus" in change and "dp" not in change:
        new["dp"] = ranks_within(new)
    sequences = new["dp"] * new["micro_batch"]
    if not keeps_batch:
        new["global_batch"] = sequences
    if new["global_batch"] % sequences and new["dp"] > job["dp"]:
        new["global_batch"] = -(-new["global_batch"] // sequences) * sequences
    steps, spare = divmod(new["global_batch"], sequences)
    if spare and new["micro_batch"] != job["micro_batch"]:
        return None
    return new | {"gpus": new["dp"] * model_ranks(new), "accumulation_steps": max(steps, 1)}


def _agrees(key: str, got: Options, wanted: Options) -> bool:
    """A tool may offload more than was asked, and have another loss that holds few logits."""
    if key == "offload":
        return offload_tiers(wanted[key]).items() <= offload_tiers(got[key]).items()
    is_lean = key == "loss" and (got[key], wanted[key]) == ("chunked", "fused_linear")
    return is_lean or bool(got.get(key) == wanted[key])


def _diff(path: str, old: str, new: str) -> str:
    """Return a unified diff with the file's own line ends, and no context, which may be secret."""
    with open_binary(path) as (file, _):
        data = file.read()
    start = "\N{BYTE ORDER MARK}" * data.startswith(codecs.BOM_UTF8)
    end = "\r\n" if b"\r\n" in data else "\n"
    sides = (re.findall(r".*\n|.+", start + text.replace("\n", end)) for text in (old, new))
    lines = difflib.unified_diff(next(sides), next(sides), f"{path}\t", f"{path}\t", n=0)
    return "".join(line + "\n\\ No newline at end of file\n" * (line[-1] != "\n") for line in lines)


def changed_lines(diff: str) -> list[str]:
    """Return the lines that a diff takes away or adds."""
    return [line for line in diff.splitlines() if re.match(r"[-+]", line) and line[-1] != "\t"]
