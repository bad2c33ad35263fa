"""The defaults and rules of each serving engine, by version, from `data/engines.toml`."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

from ..base.errors import InputError, check_choice
from ..base.shipped import shipped_toml
from ..base.units import GIB
from ..hardware.devices import Device
from ..llm.blocks import ParallelConfig

DEFAULT_ENGINE = "vllm"
UNKNOWN_VERSION = "unknown"
# The options that mean nothing without an engine, so that giving one asks for an engine.
ENGINE_OPTIONS = (
    "engine",
    "engine_version",
    "memory_fraction",
    "max_num_seqs",
    "max_batched_tokens",
    "max_graph_tokens",
    "text_only",
)
_SPELLINGS = {"tensorrt-llm": "trtllm", "llamacpp": "llama.cpp", "llama-cpp": "llama.cpp"}
_CONDITIONS = ("gpu", "model_type", "source", "latent_heads", "layout")

Grid = Sequence[Sequence[int]]  # each row has a largest size, and the stride up to it


class SchedulerConfig(NamedTuple):
    """The most sequences and the most tokens that one step may have."""

    max_num_seqs: int
    max_batched_tokens: int


@dataclass(frozen=True)
class EngineSpec:
    """One version of one engine. The head of `data/engines.toml` explains every field."""

    name: str
    version: str
    generation: str = ""
    is_superseded: bool = False  # the engine has a later generation
    where: tuple[Mapping[str, Any], ...] = field(default=(), hash=False)

    # Scheduling
    limits: Sequence[Sequence[int]] = ()
    small_limits: tuple[str, ...] = ()
    splits_by_layer: bool = False
    pass_tokens: int = 0
    chunked: bool = False
    prefill_first: bool = False
    reserve_output: bool = False
    projects_peak: bool = False
    lookahead_steps: int = 0
    overlaps_stages: bool = True
    prefix_caching: bool = False
    prefetch_depth: int = 1
    compute_in_tier: str = "none"

    # Kernels
    eager_attention: bool = False
    ungrouped_on: tuple[str, ...] = ()
    copies_cache: bool = False
    loops_experts: bool = False
    backend: str = ""
    integer_gemms: bool = False
    fp4_gemms: bool = False
    fuses_graph: bool = False
    query_tile: int = 128
    mixed_query_tile: int = 0
    absorbed_tokens: Sequence[int] = (0, 0)
    absorbs_in_graphs: bool = False
    all_reduce_gpus: int = 8
    fused_norm_mib: Sequence[float] = ()
    fuses_quantising: bool = False
    marlin: bool = False
    triton_experts: bool = False
    triton_scan: bool = False
    overlaps_shared_experts: bool = False
    all_to_all: Sequence[Sequence[str]] = ()
    dcp_exchange: str = ""
    fp32_as: str = "fp32"
    avoids_fp16: bool = False
    state_dtype: str | None = None
    mxfp4_padding: Sequence[int] = ()
    mxfp4_workspace: bool = True
    kv_dtypes: tuple[str, ...] = ()

    # CUDA graphs
    graph_tokens: int = 0
    graphs_per_sequence: int = 0
    graph_grid: Grid = ()
    graph_prefill: bool = False
    piecewise: tuple[str, ...] = ()
    graph_prefill_images: bool = True
    prefill_graph_grid: Grid = ()
    decode_graph_grid: Grid = ()
    graph_batches: Sequence[Sequence[int]] = ()
    graphs_follow_limit: bool = False

    # Memory
    pool: str = "none"
    memory_fraction: float = 1.0  # 0 where the engine works it out
    block_tokens: int = 1
    margin_gib: float = 0
    graphs_in_pool: bool = False
    host_embedding: bool = False
    host_ngrams: bool = False
    reserves_logits: bool = False
    sorts_logits: bool = False
    expert_chunk_tokens: int = 0
    long_context_factor: float = 1
    adapter_ranks: Sequence[int] = ()
    checks_context: bool = False
    steps_in_flight: int = 0
    counts_requests: bool = False
    groups_layers: bool = False
    window_block_tokens: int = 0
    pages_unpooled: bool = False
    fp8_cache_bits: float = 0
    index_bits: float = 0
    keeps_windows: bool = False
    window_ratio: float = 0
    state_ratio: float = 0
    state_copies: int = 1
    checks_states: bool = False
    images: bool = True
    skips_tower: bool = False
    image_cache_mib: float = 0

    def adapted(self, source: str = "", **facts: Collection[object]) -> "EngineSpec":
        """The engine with the `where` tables applied that match a deployment.

        `source` is its checkpoint's path or id, and `facts` has its values for the other lists.
        """
        return _adapted(self, source, tuple((key, tuple(own)) for key, own in facts.items()))

    @cached_property
    def kernel_choices(self) -> "EngineSpec":
        """The engine with only the settings that an operator's price may depend on.

        Those are its name and version, and the fields under "Kernels". Deployments that differ only
        in their scheduling, graphs or memory so get equal ones, and can share their prices.
        """
        names = [each.name for each in fields(self)]
        kept = names[: names.index("where")]
        kept += names[names.index("eager_attention") : names.index("graph_tokens")]
        return EngineSpec(**{name: getattr(self, name) for name in kept})

    def layout(self, asked: ParallelConfig) -> ParallelConfig:
        """How the engine splits a model over the GPUs that were asked for.

        It raises an InputError for a kind of parallelism that it would have to ignore.
        """
        if not self.splits_by_layer:
            return asked
        for option, degree in (("--attention-dp", asked.attention_dp), ("--ep", asked.ep)):
            if degree > 1:
                raise InputError(
                    f"{option} does nothing in {self.name}, which gives each GPU whole layers. "
                    "Drop it, or choose another --engine."
                )
        return ParallelConfig(pp=asked.tp * asked.pp)

    def default_limits(self, device: Device, offline: bool = False) -> SchedulerConfig:
        """The limits that the engine chooses on this GPU, as a server or `offline` as a library."""
        is_small = device.id.startswith(tuple(self.small_limits))
        memory_gib = 0 if is_small else max(0, device.memory_bytes / GIB)
        _, sequences, *tokens = next(row for row in self.limits if memory_gib >= row[0])
        return SchedulerConfig(sequences, tokens[offline])


@lru_cache(maxsize=512)
def _adapted(
    engine: EngineSpec, source: str, facts: tuple[tuple[str, tuple[object, ...]], ...]
) -> EngineSpec:
    by_key = dict(facts)

    def matches(key: str, values: Sequence[Any]) -> bool:
        if key == "source":
            return any(part in source.lower() for part in values)
        return any(fact in values for fact in by_key.get(key, ()))

    settings: dict[str, Any] = {}
    for table in engine.where:
        conditions = table.keys() & _CONDITIONS
        if all(matches(key, table[key]) for key in conditions):
            settings |= {key: table[key] for key in table.keys() - conditions}
    return replace(engine, where=(), **settings)


def _with_tuples(value: Any) -> Any:
    """Turn TOML's lists into tuples at any depth, so that an engine can be the key of a cache."""
    if isinstance(value, dict):
        return {key: _with_tuples(own) for key, own in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value


@cache
def _releases() -> Mapping[str, Sequence[dict[str, Any]]]:
    return {name: _with_tuples(own) for name, own in shipped_toml("engines.toml").items()}


@lru_cache(maxsize=256)
def version_key(version: str) -> tuple[int, ...]:
    """A release's three numbers, without marks such as rc3. It is empty where there are none.

    A build's number, such as llama.cpp's b7941, comes before every release.
    """
    if build := re.fullmatch(r"b?(\d{3,9})", version):
        return 0, 0, int(build[1])
    found = re.search(r"\d{1,9}(?:\.\d{1,9}){0,2}", version)
    return (*map(int, found[0].split(".")), 0, 0)[:3] if found else ()


def engine_name(name: str) -> str | None:
    """The catalogue's spelling of an engine's name, or None for an engine that it lacks."""
    name = _SPELLINGS.get(name.lower(), name.lower())
    return name if name in _releases() else None


@cache
def load_engine(name: str = DEFAULT_ENGINE, version: str | None = None) -> EngineSpec:
    """An engine with the settings of every release up to `version`, by default the newest.

    The version "unknown" has the settings and the generation of the newest.
    """
    name = engine_name(name) or name
    check_choice("engine", name, _releases())
    wanted = version_key(version or "")
    if version and version != UNKNOWN_VERSION and not wanted:
        raise InputError(f"--engine-version {version!r} is no version. Write it like 0.11.2.")
    settings: dict[str, Any] = {"where": ()}
    for index, release in enumerate(_releases()[name]):
        if index == 0 or not wanted or version_key(release["version"]) <= wanted:
            settings |= release | {"where": (*settings["where"], *release.get("where", ()))}
    engine = EngineSpec(name, **settings)
    version = version or engine.version or UNKNOWN_VERSION
    generations = [
        release["generation"] for release in _releases()[name] if "generation" in release
    ]
    return replace(engine, version=version, is_superseded=engine.generation in generations[:-1])
