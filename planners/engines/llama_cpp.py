"""The launch values that follow llama.cpp's own rules, for `data/tools/llama.cpp.toml`."""

from bisect import bisect_left
from typing import Any

from ...models.base.dtypes import DTYPES
from ...models.base.units import gib, round_up
from ...models.llm.attention import Attention
from ...models.llm.blocks import SINGLE_GPU
from .checkpoints import CHECKPOINT, yarn_overrides
from .settings import Replica

ALL_LAYERS = 999  # more than any model has
_CACHE_BLOCK_VALUES = 32  # of a quantised cache, which share a scale
_GGML_NAMES = {"fp32": "f32", "fp16": "f16", "fp8": "f8_e4m3"}
_FAST_CACHE_TYPES = ("f16", "bf16", "f8_e4m3", "q8_0", "q4_0")


class LlamaCppReplica(Replica):
    """llama.cpp loads a GGUF file, and divides its cache evenly among a fixed number of slots."""

    @staticmethod
    def as_options(read: dict[str, Any]) -> dict[str, Any]:
        if slots := read.pop("slots", None):
            read["max_num_seqs"] = slots
        if tokens := read.pop("all_context", None):
            read["context"] = tokens // (slots or 1)
        if (layers := read.pop("layers_on_gpu", ALL_LAYERS)) < ALL_LAYERS:
            read["gpu_layers"] = layers
        if split := read.pop("tensor_split", None):
            read["pp"] = split.count(",") + 1
        read.pop("batch_tokens", None)  # A forward pass is limited by the micro-batch.
        keys, values = (read.pop(name) for name in ("key_type", "value_type"))
        types = {"kv_dtype": keys} if keys == values else {"k_dtype": keys, "v_dtype": values}
        dtypes = {ggml_name: dtype for dtype, ggml_name in _GGML_NAMES.items()}
        read |= {name: dtypes.get(own, own) for name, own in types.items() if own != "f16"}
        return read

    # The model and its types

    @property
    def needs_gguf(self) -> bool:
        """Whether the user must supply the file, since the plan was made from a config."""
        return self.model == CHECKPOINT

    @property
    def file_type(self) -> str:
        """The weights' type, as the names of GGUF files spell it."""
        dtype = self.config.precision.weight_dtype
        return _GGML_NAMES.get(dtype, dtype).upper()

    @property
    def key_type(self) -> str:
        """The type of the cached keys."""
        return _GGML_NAMES.get(self.config.precision.kv, self.config.precision.kv)

    @property
    def value_type(self) -> str:
        """The type of the cached values."""
        dtype = self.config.precision.v
        return _GGML_NAMES.get(dtype, dtype) if dtype else self.key_type

    @property
    def has_iq4_nl_cache(self) -> bool:
        """Whether keys or values are in the one cache type that CUDA's attention lacks."""
        return "iq4_nl" in (self.key_type, self.value_type)

    @property
    def has_slow_cache(self) -> bool:
        """Whether the usual CUDA or ROCm build converts the cache to 16 bits at every step."""
        is_usual = self.key_type == self.value_type and self.key_type in _FAST_CACHE_TYPES
        return self.vendor in ("NVIDIA", "AMD") and not is_usual

    @property
    def splits_cache_blocks(self) -> bool:
        """Whether a quantised cache's blocks would not divide a head."""
        precision = self.config.precision
        is_quantised = any(DTYPES[each].ggml for each in (precision.kv, precision.v) if each)
        return is_quantised and any(
            isinstance(block, Attention) and block.head_dim % _CACHE_BLOCK_VALUES
            for block, _ in self.architecture.blocks
        )

    # Slots and batches

    @property
    def slots(self) -> int:
        """The requests that it serves at once."""
        return self.config.limits.max_num_seqs

    @property
    def all_context(self) -> int:
        """The cached tokens of all the slots together, each of which has whole blocks."""
        return self.slots * round_up(self.config.context, self.config.engine.block_tokens)

    @property
    def hf_overrides(self) -> dict[str, Any] | None:
        """The changes to config.json that would stretch the context."""
        return yarn_overrides(self.config, "rope_scaling", has_theta=True)

    @property
    def batch_tokens(self) -> int | None:
        """A step's token budget, if it was given. It is then a single micro-batch."""
        return self.deployment.max_batched_tokens

    # Placement

    @property
    def layers_on_gpu(self) -> int:
        """The layers whose weights are on a GPU, apart from any offloaded experts."""
        layers = self.config.mechanisms.placement.gpu_layers
        return ALL_LAYERS if layers is None else layers

    @property
    def host_weights(self) -> str:
        """The size of the weights that were moved to the host, or "" if none were."""
        size_bytes = self.config.offloaded.dense_bytes + self.config.offloaded.expert_bytes
        return gib(size_bytes * self.gpus) if size_bytes else ""

    @property
    def tensor_split(self) -> str | None:
        """The layers of each GPU, the output layer among them, so that all hold equal bytes.

        By default each gets as many layers as the others, though the first layers may have left
        their experts on the host.
        """
        return ",".join(str(len(each)) for each in self._split()) if self.gpus > 1 else None

    @property
    def uneven_bytes(self) -> float:
        """Offloaded weights are sized as if the GPUs shared the rest evenly, but each has whole
        layers, and one layer's experts may be a third of a card."""
        if self.gpus == 1 or not self.host_weights:
            return 0
        sizes = list(map(sum, self._split()))
        return max(sizes) - sum(sizes) / self.gpus

    def _split(self) -> list[list[float]]:
        """Deal the layers' bytes in order, so that the fullest GPU has the fewest."""
        sizes = self._layers_bytes()

        def dealt(most_bytes: float) -> list[list[float]]:
            gpus: list[list[float]] = [[]]
            for size_bytes in sizes:
                if gpus[-1] and sum(gpus[-1]) + size_bytes > most_bytes:
                    gpus.append([])
                gpus[-1].append(size_bytes)
            return gpus

        limits = range(int(sum(sizes)) + 2)
        gpus = dealt(limits[bisect_left(limits, True, key=lambda n: len(dealt(n)) <= self.gpus)])
        return gpus + [[]] * (self.gpus - len(gpus))

    def _layers_bytes(self) -> list[float]:
        """The weights and cache that each layer keeps on its GPU, and then the output layer."""
        config = self.config
        model, precision = self.architecture, config.precision
        cache_bytes = self.slots * self.gpus * config.state.size_bytes(config.context)
        sizes = [
            cache_bytes / model.layers
            + sum(
                precision.in_layer(index).matrix_bytes(matrix)
                for block in layer
                for matrix in block.matrices(SINGLE_GPU)
                if matrix.role != "experts" or index >= config.mechanisms.placement.n_cpu_moe
            )
            for index, layer in enumerate(model.stack)
        ]
        sizes.append(precision.matrix_bytes(model.embedding.matrices(SINGLE_GPU)[0]))
        return sizes[-max(self.layers_on_gpu, 1) :]
