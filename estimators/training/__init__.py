"""The memory and the cost of a training step on one rank of each pipeline stage.

For memory, start at `memory.py`, which adds the model state to what `activations.py` counts. For
time, start at `step_plan.py`: it describes a step as tasks with no order yet, which `sim/training`
then schedules. `step_builder.py` makes that plan from a job, `offload.py` times its copies, and
`tasks.py` prices its kernels and collectives. `campaign.py` extends a step to a whole run.
"""
