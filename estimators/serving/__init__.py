"""The time and power of a serving step.

Start with `point`, which answers for one batch. `static` prices that operator by operator with
`pricing`, and adds the host's time with `step_time`. The simulator needs the same answer for
millions of steps, so `tables` prices the operators once at a range of sizes, and `step` turns those
into integer lookups. `streaming`, `sm_partition` and `power` cover offload, shared SMs and running
power. `constants` gathers a deployment's fitted constants, and `confidence` says how sure a time
made of them is.
"""
