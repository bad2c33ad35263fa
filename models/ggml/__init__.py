"""What llama.cpp, and its tensor library ggml, do differently from the engines built on PyTorch.

`mixes.py` gives each matrix the type that a GGUF file stores it in. `ops.py` restates operators as
ggml runs them, and `backends.py` has the rules by which each back end picks its kernels.
"""
