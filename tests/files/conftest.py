import pytest

import roofcast

SERVED = {"gpu": "h100"}
OWN_NAMES = (
    "arrived_at=created,input_tokens=usage.prompt_tokens,output_tokens=usage.completion_tokens"
)
INSPECTED = (
    *("trace.json", "served.csv", "bench.json", "power.csv", "dmon.txt", "dcgm.txt", "ncu.csv"),
    *("all_reduce.txt", "llama-bench.md", "startup.log", "nsys-trace.csv", "nsys-summary.csv"),
)
# Each sample, and the public call that reads it.
READERS = {
    "day.csv": lambda path: roofcast.simulate("qwen3-8b", trace=path, **SERVED),
    "mooncake.jsonl": lambda path: roofcast.simulate("qwen3-8b", trace=path, **SERVED),
    "requests.jsonl": lambda path: roofcast.simulate(
        "qwen3-8b", trace=path, trace_columns=OWN_NAMES, **SERVED
    ),
    "lengths.csv": lambda path: roofcast.train(
        "llama-3.2-1b", dataset=path, gpu="h100", gpus=1, micro_batch=1, recompute="full", zero=0
    ),
    "prices.csv": lambda path: roofcast.list_gpus(prices=path),
    "my-kernels.csv": lambda path: roofcast.predict("kernels", path),
    "my-runs.csv": lambda path: roofcast.predict("serving", path),
    "jobs.csv": lambda path: roofcast.predict("training", path) + roofcast.predict("memory", path),
    "operators.csv": lambda path: roofcast.bound(path, **SERVED),
    "config.json": lambda path: roofcast.estimate(path, input_tokens=99, output_tokens=9, **SERVED),
    "my-gpu.toml": lambda path: roofcast.estimate(
        "qwen3-8b", gpu=path, input_tokens=99, output_tokens=9
    ),
    "service.toml": lambda path: roofcast.simulate(path),
    **dict.fromkeys(INSPECTED, lambda path: roofcast.inspect(path, **SERVED)),
    "nsys-trace.csv": roofcast.inspect,  # it names its own GPU
}


def pytest_generate_tests(metafunc):
    if "sample" in metafunc.fixturenames:
        metafunc.parametrize("sample", READERS, scope="module")


@pytest.fixture(scope="module")
def answer(tmp_path_factory):
    """The document that a sample's reader gives, for this content in the sample's place."""
    folder = tmp_path_factory.mktemp("files")

    def read(sample, content):
        (path := folder / sample).write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        found = READERS[sample](path)
        assert str(found)
        return found if isinstance(found, list) else found.to_dict()

    return read
