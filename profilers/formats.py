"""The table of other tools' file formats: how each is recognised, and what reads it.

A command looks only at the type that a reader returns. So a new format whose reader returns one
of the `Content` types works in `inspect` and `calibrate` as soon as it has a row here.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from ..models.base.errors import InputError
from ..models.files import StrPath
from ..models.files.reading import read_start
from .logs import benchmark_logs, server_logs, telemetry
from .logs.imported import Imported
from .traces import kineto, nsight
from .traces.gpu_trace import GpuTrace

Content = GpuTrace | nsight.KernelSummary | nsight.KernelCounters | telemetry.SensorLog | Imported
C = TypeVar("C", bound=Content, covariant=True)


@dataclass(frozen=True)
class Format(Generic[C]):
    """One tool's output."""

    name: str  # as `inspect` prints it
    signature: str  # a regular expression that is found in the start of such a file
    reader: Callable[[StrPath], C]

    def read(self, path: StrPath) -> C:
        """Read a file. A reader may assume that it is intact, and fail in any way if it is not."""
        try:
            return self.reader(path)
        except InputError:
            raise
        except (
            ArithmeticError,
            AttributeError,
            LookupError,
            RecursionError,
            TypeError,
            ValueError,
        ):
            raise InputError(
                f"{path}: is {self.name} output, but cut short or edited. Copy it again."
            ) from None


# Commands refer to these four by name.
KINETO = Format(
    "pytorch-profiler", r'"traceEvents"\s*:|\A\s*\[\s*\{[^\[]*"ph"\s*:', kineto.read_kineto
)
VLLM_BENCH = Format(
    "vllm-bench",
    r'= Serving Benchmark Result =|"total_output_tokens"\s*:',
    benchmark_logs.read_vllm_bench,
)
VLLM_STARTUP = Format(
    "vllm-startup",
    r"GPU KV cache size: [\d,]+ tokens|# (GPU|cuda) blocks: \d",
    server_logs.read_startup,
)
REQUEST_LOG = Format(
    "request-log", r"^(?=.*arrived.?at).*measured.?ttft.?ms", server_logs.read_request_log
)
# The first format whose signature is found wins.
FORMATS: tuple[Format[Content], ...] = (
    KINETO,
    VLLM_BENCH,
    VLLM_STARTUP,
    REQUEST_LOG,
    Format(
        "llama-bench", r'"avg_ts"\s*:|^\|.*\btest\s*\|\s*t/s\s*\|', benchmark_logs.read_llama_bench
    ),
    Format("nccl-tests", r"^#\s+size\s+count\s.*\bbusbw\b", benchmark_logs.read_nccl),
    Format("ncu", r"^(?=.*Process ID).*Kernel Name", nsight.read_counters),
    Format(
        "nsys-gpu-trace", r"^(?=.*Start \(\w+\))(?=.*Duration \(\w+\)).*Strm", nsight.read_gpu_trace
    ),
    Format(
        "nsys-kernel-summary", r"^(?=.*Total Time \(\w+\)).*Instances", nsight.read_kernel_summary
    ),
    Format("dcgm-dmon", r"^#\s*Entity\s", telemetry.read_dmon),
    Format(
        "nvidia-smi-dmon",
        r"^#\s*(date\s+)?(time\s+)?gpu\s+(pwr|sm|[mp]clk|fb|gtemp)\b",
        telemetry.read_dmon,
    ),
    Format(
        "nvidia-smi-query",
        r"\b(power\.draw|utilization\.gpu|memory\.used|clocks\.\w+)\b"
        r"|\A\W*\d{4}/\d\d/\d\d \d\d:\d\d:\d\d\.\d{3}\W*[,;\t]",
        telemetry.read_query,
    ),
)


def recognise(path: StrPath) -> Format[Content] | None:
    """Return a file's format, or None if no tool in the table wrote it."""
    start = read_start(path)
    flags = re.MULTILINE | re.IGNORECASE
    return next((each for each in FORMATS if re.search(each.signature, start, flags)), None)
