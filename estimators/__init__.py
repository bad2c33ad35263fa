"""The time, power and memory of one operator or one step, given a calibration.

Nothing here knows of queues, which are the simulator's. Start with `kernel.pricer`, which turns
any operator into a time. The packages `serving`, `training` and `graphs` add operators up into
steps, `memory` covers what a count of tensors misses, and `intervals` says how sure an estimate is.
"""
