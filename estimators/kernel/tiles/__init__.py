"""How a kernel's work is dealt out to the SMs.

`gemm` cuts a GEMM into tiles and waves. `activity` says what share of a kernel's time the SMs, the
DRAM and the tensor cores are active, as DCGM counts it.
"""
