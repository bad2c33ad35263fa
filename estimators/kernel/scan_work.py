"""The work of a recurrent layer's kernels: its convolution, and its scan.

A scan cannot be split along a sequence, so a few long sequences leave SMs idle. The counts of
instructions here are rough. They set how a time carries from one GPU to another, and the fit then
finds its level.
"""

import numpy as np

from ...models.base.dtypes import value_bytes
from ...models.base.ops import FloatOrArray
from ...models.base.sequence_ops import CausalConv, DeltaRule, Scan
from ...models.hardware.devices import Device
from .demands import Work, in_whole_waves, padded, vector_s

_CONV_TOKEN_TILE = 8
_CONV_INSTRUCTIONS = 8  # for each output: its taps, its activation, and two casts
_STATE_INSTRUCTIONS = 12  # for each value of a state that takes in one token
_CHUNK_INSTRUCTIONS = 4  # for each value that a chunk's products leave, to decay, mask and cast it
_STATE_TILE_COLUMNS = 64  # Triton's kernel deals a head's state out to SMs in such slices.
_SERIES_LAUNCHES = 8  # They normalise, sum decays, solve each chunk, carry the state, and read it.
_SOLVING_STEPS = 12  # To invert a chunk's triangular matrix takes as long as so many state updates.


def conv_work(op: CausalConv, device: Device) -> Work:
    """A kernel may give each channel of each sequence a tile, which short sequences do not fill."""
    new = op.new if op.decode else padded(op.new, _CONV_TOKEN_TILE)
    rows = op.batch * op.channels
    return Work(
        f"{op.kind}/16bit",
        arithmetic_s=vector_s(_CONV_INSTRUCTIONS * rows * new, device),
        memory_s=op.bytes_moved / device.bytes_per_s,
        waves=0.0 if op.decode else rows / device.sms / 128,
    )


def scan_work(op: Scan, device: Device) -> Work:
    """Count the work of a decode, of a prompt in chunks, or of one that goes token by token."""
    is_serial = not op.decode and np.all(op.chunk_size == 1)
    if not (op.decode or is_serial):
        return _fused(op, device) if op.fused else _series(op, device)
    return Work(
        "elementwise/16bit" if is_serial else f"{op.kind}/16bit",
        arithmetic_s=vector_s(_STATE_INSTRUCTIONS * op.tokens * op.state_values, device),
        memory_s=op.bytes_moved / device.bytes_per_s,
    )


def _chunk_s(op: Scan, device: Device) -> FloatOrArray:
    """Return the whole GPU's seconds for one chunk of one head, on tensor and vector units."""
    widths = op.head_dim + op.state_size
    state = op.head_dim * op.state_size
    # Tokens meet the state, and each other. The delta rule does both once more, for its keys.
    products = op.state_products * state + (op.state_products - 1) * op.chunk_size * widths
    values = state + op.chunk_size * (op.chunk_size + widths)
    tensor_s = 2 * op.chunk_size * products / device.flops_per_s(op.dtype)
    return tensor_s + vector_s(_CHUNK_INSTRUCTIONS * values, device)


def _scanning_tiles(op: Scan, slices: FloatOrArray, device: Device) -> FloatOrArray:
    """Return the tiles paid for, where each takes a slice of one head through a whole sequence."""
    together = np.minimum(op.batch, op.most_together)
    return in_whole_waves(together * op.heads * slices, device) * op.batch / together


def _fused(op: Scan, device: Device) -> Work:
    """One SM keeps a head's state, and takes in its chunks one after another."""
    tiles = _scanning_tiles(op, 1, device)
    return Work(
        f"{op.kind}/fused",
        arithmetic_s=tiles * np.ceil(op.new / op.chunk_size) * _chunk_s(op, device),
        memory_s=op.bytes_moved / device.bytes_per_s,
        waves=tiles / device.sms,
    )


def _series(op: Scan, device: Device) -> Work:
    """Triton's kernels work on all chunks at once, but for the one that carries the state.

    Each leaves its results in memory for the next, and that one leaves a state for every chunk.
    """
    chunks = np.ceil(op.new / op.chunk_size)
    tiles = _scanning_tiles(op, np.ceil(op.head_dim / _STATE_TILE_COLUMNS), device)
    steps = chunks * tiles / device.sms
    if isinstance(op, DeltaRule):
        calls = np.maximum(op.batch / op.most_together, 1)
        steps = steps + calls * _SOLVING_STEPS * np.minimum(op.new / op.chunk_size, 1)
    # Each intermediate is written and read. The inputs are read again, and the first state too.
    again_bytes = op.tokens * op.token_values * value_bytes(op.dtype)
    again_bytes += op.batch * op.state_values * value_bytes(op.state_dtype)
    return Work(
        f"{op.kind}/triton",
        arithmetic_s=op.batch * op.heads * chunks * _chunk_s(op, device),
        memory_s=(op.bytes_moved + 2 * op.intermediate_bytes + again_bytes) / device.bytes_per_s,
        waves=steps,
        launches=_SERIES_LAUNCHES,
    )
