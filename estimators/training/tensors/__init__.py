"""The short-lived tensors of a training step, as PyTorch's autograd keeps and frees them.

`widths` gives the bytes of each kind of value, `layers` what a layer saves and holds while it
runs, `loss` the same for the output layer, and `buffers` the copies of weights and gradients.
"""
