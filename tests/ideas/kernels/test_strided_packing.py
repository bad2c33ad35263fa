import pytest

from roofcast.ideas.kernels.strided_packing import Setup, run


def test_packing_into_the_host_is_bound_by_the_link():
    setup = Setup(gpu="a100", message_bytes=256 * 10**6, block_bytes=256, pitch_bytes=1024)
    found = run(setup)
    least_s = 512e6 / setup.device.bytes_per_s
    assert least_s < found["on_gpu_s"] < found["zero_copy_s"] < found["staged_s"]
    assert found["zero_copy_s"] == pytest.approx(256e6 / (0.8 * 32e9), rel=0.01)
