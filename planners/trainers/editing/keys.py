"""Finds the keys that a change sets, and the files that hold them. See `data/tools/edits.toml`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ....models.checkpoints.catalogue import load_model
from ....models.scenarios.training import as_fields
from ....models.training.defaults import training_job
from ....models.training.job import offload_tiers
from ...engines.table import load_table
from ..launch import trainer_for
from ..reading.files import BESIDE, TrainerFile, literal
from ..reading.results import JobRead
from .texts import Settings, edit_script, edit_toml, edit_yaml, has_argument

_NODE_GPUS = 8


class _Values(dict[str, Any]):
    """A job's options and facts, as the rows name them. Any other name is None."""

    def __init__(self, options: Mapping[str, Any], files: Sequence[TrainerFile]) -> None:
        super().__init__(options)
        self._files = files
        node_gpus = min(self["gpus"], self.get("gpus_per_node", _NODE_GPUS))
        self |= {f"offloads.{part}": True for part in offload_tiers(self["offload"])}
        self |= {
            "accumulates": self["accumulation_steps"] > 1,
            "rank_batch": self["global_batch"] // self["dp"],
            "nodes": -(-self["gpus"] // node_gpus),
            "node_gpus": node_gpus,
            "shards": (self["shard_group"] or self["dp"] * self["cp"]) // self["cp"],
            "sharder": self._sharder(),
            "defaults_to_eager": load_model(self["model"]).defaults_to_eager,
        }
        is_plain = (self["objective"], self["optimizer"], self["zero"]) == ("sft", "adamw", 3)
        is_new = not (self["sharder"] or self["offloads.optimizer"] or self["offloads.weights"])
        self["shards_adapters"] = is_plain and is_new and self["method"] != "full"
        if self["seq_len"]:
            self["micro_batch_tokens"] = self["micro_batch"] * self["seq_len"] // self["cp"]
            self["prompt_tokens"] = self["seq_len"] - (self["completion_tokens"] or 0)
        if (builder := self._stated("model._component_")) and self["method"] != "full":
            self["builder"] = re.sub(r"\.(?!q?lora_)(\w+)$", r".lora_\1", str(builder))

    def _stated(self, key: str) -> object:
        return next((file.settings[key] for file in self._files if key in file.settings), None)

    def _sharder(self) -> str | None:
        kind = str(self._stated("distributed_type")).lower()
        if kind == "deepspeed" or self["has.deepspeed"] or self["has.zero_optimization"]:
            return "deepspeed"
        is_fsdp = kind == "fsdp" or (kind == "none" and self["has.fsdp"])
        return "fsdp" if is_fsdp or self._stated("fsdp_reshard_after_forward") is False else None

    def __missing__(self, name: str) -> object:
        kind, _, key = name.partition(".")
        if kind not in ("has", "deepspeed_has"):
            return None
        files = (file for file in self._files if kind == "has" or file.tool == "deepspeed")
        self[name] = any(_is_on(file, key) for file in files)
        return self[name]


def _is_on(file: TrainerFile, key: str) -> bool:
    if not file.settings:
        return bool(_spelling(file, key, is_on=True))
    starts = (f"{key}.", f"{key}_config")
    own = (value for name, value in file.settings.items() if name == key or name.startswith(starts))
    return any(literal(value) not in (None, False, "", [], "auto", -1) for value in own)


def _spelling(file: TrainerFile, key: str, is_on: bool = False) -> str | None:
    """Return a key as the file writes it, if it does."""
    if file.settings:
        return key if key in file.settings else None
    return next((name for name in (key, f"--{key}") if has_argument(file.text, name, is_on)), None)


def edited_texts(
    job: JobRead, before: Mapping[str, Any], after: Mapping[str, Any]
) -> tuple[dict[str, str], Settings, list[str]]:
    """Return the files' texts for the job `after`, the keys that were set, and what else to do."""
    table = load_table("edits")
    old, new = _Values(before, job.files), _Values(after, job.files)
    edits: dict[str, dict[str, Any]] = defaultdict(dict)
    notes: list[str] = []
    anchors = ["--micro-batch-size", "--seq-length"]
    for section, files in _sections(job):
        known, wanted = table.write(section, old), table.write(section, new)
        if section == "megatron":
            flags, new_flags = _megatron_flags(before), _megatron_flags(after)
            known |= flags
            wanted |= dict.fromkeys(flags, "") | new_flags
        rows = [row for row in table.rows(section) if row.name]
        if section != "launchers":  # A new argument is the program's, and not its launcher's.
            anchors += [_as_argument(job.tool, row.name) for row in rows]
        aliases = {row.name: row.aliases for row in rows}
        for key, value in wanted.items():
            if key and known.get(key) != value and (place := _place(job, files, key, aliases)):
                edits[place[0]][place[1]] = None if value == "" else value
        said = table.texts(section, old)
        notes += [text for text in table.texts(section, new) if text and text not in said]
    anchors += ["actor_rollout_ref.model.path", "--model_name_or_path", "--output_dir"]
    texts = {f.path: _edited(f, edits[f.path], anchors) for f in job.files if f.path in edits}
    return texts, {key: own for each in edits.values() for key, own in each.items()}, notes


def _sections(job: JobRead) -> Iterator[tuple[str, list[TrainerFile]]]:
    """Yield each section that applies, with its files. The last of them overrides the others."""
    scripts = [file for file in job.files if not file.settings]
    own = [file for file in job.files if file.settings and file.tool not in BESIDE]
    if job.tool == "verl":  # The files that a config starts from were opened after it.
        own.reverse()
    yield "launchers", scripts
    for section in load_table("edits").facts["sections"].get(job.tool, [job.tool]):
        yield section, [*own, *scripts]
    for tool in BESIDE:
        if files := [file for file in job.files if file.tool == tool]:
            yield tool, files


def _place(
    job: JobRead, files: Sequence[TrainerFile], key: str, aliases: Mapping[str, Sequence[str]]
) -> tuple[str, str] | None:
    """Return the file in which a key counts, and its name there. A new one goes in a config."""
    for file in files[::-1]:
        for name in (key, *aliases.get(key, ())):
            if spelled := _spelling(file, name):
                return file.path, spelled
    configs = [file for file in files if file.settings]
    if configs:
        return configs[-1].path, key
    return (files[0].path, _as_argument(job.tool, key)) if files else None


def _as_argument(tool: str, key: str) -> str:
    return key if tool in ("verl", "torchtune") or key.startswith("--") else f"--{key}"


def _edited(file: TrainerFile, settings: Settings, anchors: Sequence[str]) -> str:
    if not file.settings:
        after_programs = re.findall(r"\.py[\s\\]+(--[\w.-]+)", file.text)
        return edit_script(file.text, settings, [*anchors, *after_programs[-1:]])
    return (edit_toml if file.tool == "torchtitan" else edit_yaml)(file.text, settings)


def _megatron_flags(options: Mapping[str, Any]) -> dict[str, Any]:
    named = as_fields(options)
    job = training_job(named | {"framework": "megatron"})
    flags = load_table("megatron").write("settings", trainer_for(load_model(options["model"]), job))
    if not job.stage_layers:  # Megatron then cuts the layers itself.
        flags.pop("--pipeline-model-parallel-layout", None)
    return flags
