"""Reads what GPU profilers recorded.

`kineto` (the PyTorch profiler) and `nsight` both build a `gpu_trace.GpuTrace`, which `timeline`
analyses. `aten` maps PyTorch's operators to rows of a kernels table. A new profiler needs a
reader that fills a `TraceBuilder`, and a row in the table of formats.
"""
