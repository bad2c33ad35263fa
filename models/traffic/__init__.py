"""The requests that a service receives: generated, or read from a trace.

`workloads` builds the requests that a simulation runs, and `sharing` says which prefixes and
adapters they have in common. `contents` has their images, and the tasks that give no tokens.

For recorded traffic, start at `traces.read_trace`. It has `request_logs` open the file as a table
with standard column names, `arrivals` read its times, and `usage` expand rows that each sum many
requests. A published trace with new column names needs only those names, in data/traces.toml.
"""
