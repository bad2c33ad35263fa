import pytest

import roofcast

COMPOSE = """services:
  llama:
    image: llama.cpp:server-cuda
    command: llama-server -m model.gguf {flags}
    deploy: {{resources: {{reservations: {{devices: [{{count: 4, capabilities: [gpu]}}]}}}}}}
"""


@pytest.mark.parametrize(
    ("flags", "gpus"), [("", 4), ("--split-mode none", 1), ("--device CUDA0,CUDA1", 2)]
)
def test_llama_cpp_uses_the_gpus_that_it_is_told_of_those_reserved(tmp_path, flags, gpus):
    (path := tmp_path / "compose.yaml").write_text(COMPOSE.format(flags=flags))
    assert roofcast.memory("llama-3.1-8b", config=path, gpu="l4").config.read["pp"] == gpus
