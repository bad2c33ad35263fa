"""The stages of the check. Each is a function that takes a `Run`, in a process of its own.

`machine` has every call that only a GPU can answer, so a run on the CPU goes through all other
lines. `workloads` builds the models. `gpu_tests`, `serving`, `training`, `kernels` and `traces`
measure, and `replay` and `report` set roofcast's answers beside what they saved.
"""
