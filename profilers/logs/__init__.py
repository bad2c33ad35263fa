"""Reads other tools' logs.

`benchmark_logs` and `server_logs` read results as rows of measurement tables, in the form that
`imported` defines. `telemetry` reads the logs of GPU sensors.

To import a new benchmark, write a function in `benchmark_logs` that returns `checked(...)` rows,
add it to the table in profilers/formats.py, and list it in docs/profiling.md.
"""
