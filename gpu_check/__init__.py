"""`make gpu-check`: measures one GPU in a few minutes, and sets roofcast's predictions beside it.

`__main__` shares the time between the stages, and runs each in a process of its own. `environment`
makes roofcast importable there with no package index, and `results` is the folder that they fill.
These three need only the standard library. `stages/` has what is measured.
"""

import sys

if sys.version_info < (3, 11):  # noqa: UP036 (Many images with PyTorch have 3.10.)
    print(
        f"{sys.executable} is older than Python 3.11. Name another with PYTHON=.", file=sys.stderr
    )
    sys.exit(2)
