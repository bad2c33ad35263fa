"""The time of one operator on one device.

Start with `pricer`, which chains three steps: `work` counts what an operator asks of the hardware,
`constants` finds how efficiently that kind of kernel runs there, and `roofline` joins the two into
a time. `parts` splits the time into a vector that steps add up. `timer` answers for single
benchmarked kernels, with the correction of `learned`. `relatives` and `borrowing` cover GPUs that
nobody measured, and `power` finds what kernels draw, and their clock under a power limit.
`tiles` cuts a GEMM up, and says how active a kernel keeps the GPU.

A new kind of operator needs a class in `models/base/ops.py` or `models/base/sequence_ops.py`, and a
case in `work.operator_work`. `scan_work` and `latent_work` count the work of the latter's, in the
terms of `demands`.
"""
