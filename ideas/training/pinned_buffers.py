"""MemAscend (study `memascend`): the host memory of a trainer whose state lies on drives.

What stays on the host is a flat buffer of 32-bit gradients, a pool for weights in transit, buffers
for the state being updated, and the layers' inputs. The pool follows DeepSpeed's parameter swapper.
"""

import roofcast

from ...estimators.training.activations import RESIDENT_LAYERS
from ...models.base.units import GIB
from .. import Count, Figures, ModelSetup, bottleneck

_PROCESS_BYTES = 4 * GIB  # as `train` assumes for a rank that offloads
_TENSORS_PER_LAYER = 7  # attention's four matrices, and the MLP's three
_STATE_BUFFERS = 4  # a tensor's master weights, two moments and gradient
_CHECK_BYTES = 4 + 1  # a search for infinities makes each gradient's absolute value, and a mask


class Setup(ModelSetup):
    """The last three keys are MemAscend's savings, and its baseline has them all off."""

    seq_len: Count
    batch: Count
    layers_in_transit: Count = 1
    fitted_pool: bool = True  # or each slot is as large as the largest tensor
    exact_pinning: bool = True  # or each pinned buffer is rounded up to a power of two
    fused_check: bool = True  # or the overflow check makes temporaries


def run(setup: Setup) -> Figures:
    """Return the host memory, in all and by part."""

    def pinned(size_bytes: int) -> int:
        return size_bytes if setup.exact_pinning else 1 << (size_bytes - 1).bit_length()

    model = setup.architecture
    # These count parameters.
    table = model.embedding.vocabulary * model.embedding.hidden
    layer = max(sum(block.parameters for block in own) for own in set(model.stack))
    largest = max(table, layer // _TENSORS_PER_LAYER)
    slots = 2 + setup.layers_in_transit * _TENSORS_PER_LAYER  # two for the embedding and head
    pooled = 2 * table + setup.layers_in_transit * layer if setup.fitted_pool else slots * largest
    inputs_bytes = roofcast.memory(
        train="full",
        seq_len=setup.seq_len,
        batch=setup.batch,
        recompute="full",
        offload="activations",
        **setup.options,
    ).to_dict()["offloaded_bytes"]
    input_bytes = inputs_bytes // max(model.layers - RESIDENT_LAYERS, 1)  # here all are offloaded
    parts = {
        "gradients": pinned(4 * model.parameters),
        "weight_pool": pinned(2 * pooled),
        "state_buffers": _STATE_BUFFERS * pinned(4 * largest),
        "layer_inputs": model.layers * pinned(input_bytes),
        "overflow_check": _CHECK_BYTES * model.parameters * (not setup.fused_check),
        "process": _PROCESS_BYTES,
    }
    return {
        "host_bytes": sum(parts.values()),
        "part_bytes": parts,
        "bound_by": bottleneck(parts),
    }
