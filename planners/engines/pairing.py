"""Whether a prefill replica can hand its KV cache to a decode replica."""

from ...models.serving.engine_config import EngineConfig
from .settings import gpu_family, has_plain_attention, page_tokens, running_dtype
from .table import load_table


class Pair:
    """The facts about two replicas that the rows under `pairing_refusals` test or quote."""

    def __init__(self, prefill: EngineConfig, decode: EngineConfig) -> None:
        self._prefill = prefill
        self._decode = decode
        self.version = decode.engine.version
        self.prefill_tp = prefill.parallel.attention_tp
        self.decode_tp = decode.parallel.attention_tp
        self.prefill_pp = prefill.parallel.pp
        self.decode_pp = decode.parallel.pp
        self.decode_dcp = decode.parallel.dcp
        self.tp_differs = self.prefill_tp != self.decode_tp
        self.pp_differs = self.prefill_pp != self.decode_pp
        self.decode_is_narrower = self.decode_tp < self.prefill_tp
        self.families_differ = gpu_family(prefill) != gpu_family(decode)
        self.blocks_differ = page_tokens(prefill) != page_tokens(decode)
        model = decode.architecture
        self.has_latent_attention = model.has_latent_attention
        # Sliding windows and sparse attention alike read only some of the tokens.
        self.has_windows = bool(model.knots)

    def __getitem__(self, name: str) -> object:
        return getattr(self, name)

    @property
    def has_plain_attention(self) -> bool:
        """Whether FlashInfer can run every layer."""
        return has_plain_attention(self._decode.architecture)

    @property
    def has_recurrent_state(self) -> bool:
        """Whether some layers keep a state in place of a KV cache."""
        return self._decode.stage.state.fixed_bytes > 0


def pairing_refusal(prefill: EngineConfig, decode: EngineConfig) -> str:
    """Return why the first replica cannot hand a KV cache to the second, or else "".

    `launch_refusal` has the faults that either would have beside any other.
    """
    if prefill.device.vendor != decode.device.vendor:
        return "a KV cache does not pass between the GPUs of two vendors"
    pair = Pair(prefill, decode)
    if pair.families_differ and running_dtype(prefill) != running_dtype(decode):
        return f"one GPU runs it in {running_dtype(prefill)}, the other in {running_dtype(decode)}"
    if max(pair.prefill_tp, pair.decode_tp) % min(pair.prefill_tp, pair.decode_tp):
        return f"a KV cache in {pair.prefill_tp} parts does not regroup into {pair.decode_tp}"
    table = load_table(decode.engine.name)
    return next(iter(table.texts("pairing_refusals", pair, pair.version)), "")
