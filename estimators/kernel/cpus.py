"""What one kernel asks of a CPU, where that differs from a GPU."""

from .work import benchmark_work

kernel_work = benchmark_work
