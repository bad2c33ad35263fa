"""What one kernel asks of a CPU, where that differs from a GPU."""

from ...models.base.dtypes import value_bytes
from ...models.base.ops import Conv, Counts, Gemm, Op, Rowwise
from ...models.base.units import MIB
from ...models.hardware.devices import Device
from .work import Work, operator_work

# torch caches no memory on a CPU, and glibc returns every block from this size on to the system.
FRESH_BLOCK_BYTES = 32 * MIB


def kernel_work(op: Op, device: Device) -> Work:
    """A CPU convolves without Winograd's method, and faults in each page of a large new block."""
    demand = operator_work(op, device)
    if not device.is_cpu:
        return demand
    if isinstance(op, Conv):
        demand = demand._replace(tensor_s=operator_work(op.as_gemm, device).tensor_s)
    fresh_bytes = sum(size * (size >= FRESH_BLOCK_BYTES) for size in _allocated_bytes(op))
    return demand._replace(side_s=demand.side_s + fresh_bytes / device.bytes_per_s)


def _allocated_bytes(op: Op) -> list[Counts]:
    match op:
        case Conv():  # it works on copies of its input and output, in a layout of its own
            images = op.batch * op.image_size**2 * op.inputs
            return [images * value_bytes(op.dtype), *2 * _allocated_bytes(op.as_gemm)]
        case Gemm():
            return [op.batch * op.m * op.n * max(value_bytes(op.dtype), 2)]
        case Rowwise():
            return [op.m * op.n * value_bytes(op.dtype)]
    return []
