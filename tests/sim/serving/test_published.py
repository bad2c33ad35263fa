"""Three published findings, from first principles. No constant is fitted on them."""

import pytest

import roofcast

GIB = 2**30


def test_headinfer_keeps_one_of_128_gib_of_cache_on_the_gpu():
    question = {"model": "llama-3-8b", "gpu": "rtx-4090", "context": 2**20}
    whole = roofcast.memory(**question)
    by_head = roofcast.memory(**question, kv_offload_share=1, offload_unit="head")
    assert (whole.kv_bytes, whole.fits) == (128 * GIB, False)
    assert (by_head.kv_bytes, by_head.offloaded_bytes, by_head.fits) == (GIB, 128 * GIB, True)
    assert by_head.peak_bytes == pytest.approx(17 * GIB, rel=0.1)


class TestLongContext:
    """A 34B model on one A100, at 50,000 tokens against 4,000."""

    TOKEN_BYTES, WEIGHTS_BYTES = 60 * 2 * 8 * 128 * 2, 68.8e9

    @pytest.fixture
    def setup(self, shared_model):
        return {"model": shared_model("01-ai/Yi-34B"), "gpu": "a100-sxm-80gb", "context": 51_000}

    @pytest.fixture
    def alone(self, setup):
        return [
            roofcast.simulate(**setup, input_tokens=n, output_tokens=250, requests=1)
            for n in (4000, 50_000)
        ]

    def test_prefill_grows_faster_than_the_prompt(self, alone):
        for run, tokens in zip(alone, (4000, 50_000), strict=True):
            flops = tokens * (self.WEIGHTS_BYTES + 2 * 60 * 7168 * tokens)
            assert 1 < run.ttft_ms["mean"] / 1e3 / (flops / 312e12) < 1.8
        assert alone[1].ttft_ms["mean"] > 1.3 * 12.5 * alone[0].ttft_ms["mean"]

    def test_the_cache_leaves_room_for_one_user(self, setup):
        short, long = (
            roofcast.memory(**setup | {"context": n}, engine="vllm") for n in (4000, 50_000)
        )
        assert long.kv_bytes == 50_000 * self.TOKEN_BYTES
        assert long.max_concurrency == 1 and short.max_concurrency >= 12

    def test_decoding_slows_by_the_time_to_read_the_cache(self, alone):
        extra_s = (alone[1].tpot_ms["mean"] - alone[0].tpot_ms["mean"]) / 1e3
        assert 1 <= extra_s / (46_000 * self.TOKEN_BYTES / 2039e9) < 1.6

    def test_switching_users_moves_a_whole_cache_over_pcie(self, setup):
        lengths = {"input_tokens": 50_000, "output_tokens": 10, "shared_prefix_tokens": 49_990}
        users = {"prefix_groups": 2, "concurrency": 1, "requests": 20, "kv_offload_gib": 100}
        waits_s = roofcast.simulate(**setup, **lengths, **users).per_request().fetch_s
        assert 0.8 < waits_s.max() / (50_000 * self.TOKEN_BYTES / 32e9) < 1.3


def test_bca_throughput_levels_off_while_memory_still_binds(shared_model):
    def serve(clients):
        lengths = {"input_tokens": 161, "output_tokens": 338, "requests": 2 * clients}
        model = shared_model("facebook/opt-1.3b")
        return roofcast.simulate(model, gpu="h100", concurrency=clients, **lengths)

    runs = {clients: serve(clients) for clients in (1, 8, 256, 512)}
    rates = {clients: run.output_tokens_per_s for clients, run in runs.items()}
    assert rates[8] > 6 * rates[1] and rates[512] < 1.25 * rates[256]
    assert runs[512].bound_by == "memory" and runs[512].preemptions == 0
