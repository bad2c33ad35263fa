"""Profiles this machine, calibrates, and predicts forward passes that were never timed.

    python benchmarks/closed_loop.py [cpu|cuda|mps]

It needs torch and transformers. The models have random weights, and nothing is downloaded. A shared
machine has slow spells of many seconds, so each real time is the median of rounds over all passes.
"""

import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers

import roofcast
from roofcast.profilers.live.backend import Backend

BATCHES = (1, 4, 8)
ROUNDS = 3


def models() -> dict:
    """Each with a function from a batch size to its input."""

    def images(batch: int) -> torch.Tensor:
        return torch.rand(batch, 3, 224, 224)

    return {
        "GPT-2": (
            transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)),
            lambda batch: torch.randint(50_000, (batch, 128)),
        ),
        "ViT-B/16": (transformers.ViTModel(transformers.ViTConfig()), images),
        "ResNet-50": (transformers.ResNetModel(transformers.ResNetConfig()), images),
    }


def main(device: str) -> None:
    passes, predicted_s, errors, backend = {}, {}, [], Backend(device)
    torch.backends.cudnn.allow_tf32 = False
    with tempfile.TemporaryDirectory() as folder:
        table, calibration = Path(folder, "kernels.csv"), Path(folder, "calibration.json")
        gpu = roofcast.profile(out=table, device=device).gpu
        roofcast.calibrate(table, out=calibration)
        for name, (model, make_input) in models().items():
            model.eval().to(device)
            for batch in BATCHES:
                label, given = f"{name:10} batch {batch}", make_input(batch).to(device)
                found = roofcast.bound(model, given, gpu=gpu, calibration=calibration)
                passes[label], predicted_s[label] = partial(model, given), found.estimated_us / 1e6
    with torch.inference_mode():
        rounds = [[backend.time_s(call) for call in passes.values()] for _ in range(ROUNDS)]
    for label, times_s in zip(passes, zip(*rounds, strict=True), strict=True):
        real_s = statistics.median(times_s)
        errors.append(predicted_s[label] / real_s - 1)
        print(
            f"{label}: {real_s * 1e3:7.1f} ms, predicted {errors[-1]:+4.0%}; "
            f"rounds took {min(times_s) * 1e3:,.0f} to {max(times_s) * 1e3:,.0f} ms"
        )
    print(f"median error {statistics.median(map(abs, errors)):.1%}")


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "cpu")
