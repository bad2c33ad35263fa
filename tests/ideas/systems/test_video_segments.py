import pytest

import roofcast
from roofcast.data import FOLDER
from roofcast.ideas.systems.video_segments import Setup, run

ENCODER = str(FOLDER / "studies/models/clip-vit-large-14.json")
VIDEO = {"model": "llama-2-7b", "gpu": "h100", "encoder_model": ENCODER, "frame_tokens": 144}


def test_memory_grows_by_the_encoder_alone():
    sizes = [run(Setup(**VIDEO, frames=n, segment_frames=8))["peak_bytes"] for n in (400, 800)]
    alone = [roofcast.memory(ENCODER, gpu="h100", batch=n).peak_bytes for n in (400, 800)]
    assert sizes[1] - sizes[0] == pytest.approx(alone[1] - alone[0], abs=2)
    assert sizes[0] == pytest.approx(alone[0] + 2 * 6.738e9, rel=0.001)


def test_without_segments_each_frame_also_adds_its_cache():
    cache_bytes = 144 * 32 * 2 * 4096 * 2  # tokens, layers, keys and values, their width, bytes
    assert cache_bytes < run(Setup(**VIDEO, frames=100))["frame_bytes"] < 1.5 * cache_bytes
