"""The short-lived tensors of a training step, as PyTorch's autograd keeps and frees them.

`widths` gives the bytes of each kind of value. `gemms`, `blocks` and `layers` each give what such a
part saves and what it holds while it runs, and `loss` the same for the output layer. `buffers` has
the copies of weights and gradients.
"""
