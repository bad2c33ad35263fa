"""The process that imports torch. It reads a config as JSON, and prints its trace or a refusal."""

import json
import sys
from contextlib import redirect_stdout

from .steps import ANSWER, UnexplainedError

# `kernels` loads code from the Hub or its cache. The others replace Transformers' reference
# kernels with ones that need a GPU.
_UNWANTED = ("kernels", "flash_attn", "fla", "mamba_ssm", "causal_conv1d")


def _stay_offline(event: str, arguments: object) -> None:
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise OSError("a model must be built without the network")


def main() -> None:
    """Answer for the config on the standard input."""
    document = json.load(sys.stdin)
    sys.addaudithook(_stay_offline)
    sys.modules.update(dict.fromkeys(_UNWANTED))  # type: ignore[arg-type]
    with redirect_stdout(sys.stderr):
        from .tracing import trace_config

        try:
            answer = ANSWER.dump_json(trace_config(document))
        except UnexplainedError as error:
            answer = ANSWER.dump_json(str(error))
    sys.stdout.buffer.write(b"\n" + answer)  # a line of its own, whatever a library has printed


if __name__ == "__main__":
    main()
