"""The memory that images take on a GPU, beside the weights of their tower."""

from ...models.base.dtypes import value_bytes
from ...models.llm.image_tower import image_tower
from ...models.serving.engine_config import EngineConfig


def with_images_bytes(config: EngineConfig, model_bytes: float, batch: int | None = None) -> float:
    """The peak of activations, given that of the language model. The tower runs before it, and
    its outputs stay in the encoder cache.

    With no `batch`, it is the peak that vLLM profiles at start-up, whatever the traffic: a token
    budget's worth of the largest images that the processor allows, and at least one.
    """
    model = config.architecture
    given = config.mechanisms.vision.taken_by(model)
    if not (config.takes_images and (tower := image_tower(model))):
        return model_bytes
    if batch is None:
        image = tower.processor.largest
        images = max(config.limits.max_batched_tokens // image.tokens, 1)
    elif given:
        image, images = given.each, batch * given.images
    else:
        return model_bytes
    each_bytes = images * value_bytes(config.precision.base)
    tower_bytes = each_bytes * image.patches * tower.live_values(config.parallel)
    cache_bytes = each_bytes * image.tokens * tower.outputs * tower.hidden
    return max(tower_bytes, model_bytes + cache_bytes)
