"""The settings with which an operator graph is run."""

from ..base.dtypes import value_bytes
from ..base.settings import OptionGroup, chosen, ranged, toggle
from ..base.units import count, number

_DTYPES = ("fp16", "bf16", "tf32", "fp32")


class GraphJob(OptionGroup):
    """How an operator graph is sized and run."""

    title = "Network and step"
    batch: int = ranged(1, count, "N", 1, 2**36, "Images, queries or keys on each GPU.")
    dtype: str = chosen("fp16", _DTYPES, "Compute in fp16 (the default), bf16, tf32 or fp32.")
    autocast: bool = toggle(False, "Keep weights and layer norms in fp32, as torch.autocast does.")
    compile: bool = toggle(False, "Fuse the kernels between GEMMs, as torch.compile does.")
    channels_last: bool = toggle(False, "Store images as NHWC.")
    image_size: int | None = ranged(None, count, "N", 32, 8192, "Pixels along an image's side.")
    width: float = ranged(1, number, "X", 0.1, 16, "Multiply the channels by this.")
    depth: float = ranged(1, number, "X", 0.1, 16, "Multiply each stage's blocks by this.")
    steps: int = ranged(1, count, "N", 1, 10_000, "Denoising steps of a diffusion transformer.")
    train: bool = toggle(False, "Estimate a step of SGD with momentum, in place of inference.")
    recompute: bool = toggle(False, "Keep about sqrt(n) checkpoints, and recompute between them.")
    offload: bool = toggle(False, "Keep saved activations in host memory.")
    gpus: int = ranged(1, count, "N", 1, 2**16, "Data-parallel GPUs.")

    def check(self) -> None:
        self.require(("train",), "recompute", "offload", "gpus")
        self.exclude("recompute", "offload")
        self.exclude("train", "steps")

    @property
    def weight_bytes(self) -> float:
        """The size of one stored weight, which autocast keeps in fp32."""
        return value_bytes("fp32" if self.autocast else self.dtype)
