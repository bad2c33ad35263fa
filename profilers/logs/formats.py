"""Which tool wrote a file, told from its first lines."""

import re

from ...models.files import StrPath, read_start

KINETO, NSYS_TRACE, NSYS_SUMMARY = "pytorch-profiler", "nsys-gpu-trace", "nsys-kernel-summary"
NCU, SMI_QUERY, SMI_DMON, DCGM = "ncu", "nvidia-smi-query", "nvidia-smi-dmon", "dcgm-dmon"
NCCL, VLLM_BENCH, LLAMA_BENCH = "nccl-tests", "vllm-bench", "llama-bench"
VLLM_STARTUP, REQUEST_LOG = "vllm-startup", "request-log"

_SIGNS = {
    KINETO: r'"traceEvents"\s*:|\A\s*\[\s*\{[^\[]*"ph"\s*:',
    VLLM_BENCH: r'= Serving Benchmark Result =|"total_output_tokens"\s*:',
    VLLM_STARTUP: r"GPU KV cache size: [\d,]+ tokens|# (GPU|cuda) blocks: \d",
    REQUEST_LOG: r"^(?=.*arrived.?at).*measured.?ttft.?ms",
    LLAMA_BENCH: r'"avg_ts"\s*:|^\|.*\btest\s*\|\s*t/s\s*\|',
    NCCL: r"^#\s+size\s+count\s.*\bbusbw\b",
    NCU: r"^(?=.*Process ID).*Kernel Name",
    NSYS_TRACE: r"^(?=.*Start \(\w+\))(?=.*Duration \(\w+\)).*Strm",
    NSYS_SUMMARY: r"^(?=.*Total Time \(\w+\)).*Instances",
    DCGM: r"^#\s*Entity\s",
    SMI_DMON: r"^#\s*(date\s+)?(time\s+)?gpu\s+(pwr|sm|[mp]clk|fb|gtemp)\b",
    SMI_QUERY: r"\b(power\.draw|utilization\.gpu|memory\.used|clocks\.\w+)\b"
    r"|\A\W*\d{4}/\d\d/\d\d \d\d:\d\d:\d\d\.\d{3}\W*[,;\t]",
}


def recognise(path: StrPath) -> str | None:
    start = read_start(path)
    flags = re.MULTILINE | re.IGNORECASE
    return next((name for name, sign in _SIGNS.items() if re.search(sign, start, flags)), None)
