"""The time and memory of an operator graph, such as a vision or a diffusion network.

Start with `estimate`, the answer of `roofcast graph`. It runs the graph's passes with `step`, whose
kernels `kernels` prices.
"""
