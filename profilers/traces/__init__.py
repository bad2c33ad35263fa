"""Reads what GPU profilers recorded.

`kineto` (the PyTorch profiler) and `nsight` both build a `gpu_trace.GpuTrace`, which `timeline`
analyses. `ranks` reads the traces of one run. A new profiler needs a reader that fills a
`TraceBuilder`, and a row in the table of formats.

`kineto` streams a file into `events`, and `links` joins its kernels, calls and operators. `kinds`
sorts their names, `aten` and `tensors` give operators their shapes and bytes, and `collectives`
and `steps` find what they are named for.
"""
