"""Reads other tools' logs, and tells which tool wrote a file.

`formats` is the table of all formats. `benchmark_logs` and `server_logs` read results as rows of
measurement tables, `telemetry` reads GPU sensors, and `importers` gathers several files into the
tables that `calibrate` fits.

To import a new benchmark, write a function in `benchmark_logs` that returns `checked(...)` rows,
add it to `formats.FORMATS`, and list it in docs/profiling.md.
"""
