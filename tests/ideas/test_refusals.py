import pytest

from roofcast import InputError
from roofcast._studies import run_command
from roofcast.models.scenarios.study import read_study, study_path


@pytest.mark.parametrize(
    ("study", "changes", "message"),
    [
        ("auglocal", {"model": "vgg16"}, "no residual network"),
        ("datastates", {"pp": 1, "tp": 1}, "Raise pp"),
        ("gpu-to-grid", {"tpot_ms": 0.1}, "misses tpot_ms"),
        ("lsm-gnn", {"cache_gib": 100}, "cache_gib exceeds"),
        ("lumamba", {"model": "qwen3-30b-a3b"}, "has experts"),
        ("memory-pipeline", {"model": "deepseek-v3"}, "no keys for each head"),
        ("moe-movement", {"model": "llama-3.1-8b"}, "has no experts"),
        ("scalerl", {"gpu": "t4"}, "to start the engine"),
        ("tempi", {"block_bytes": 2048}, "block_bytes exceeds"),
        ("tesla", {"steps": 10**400}, "steps is"),
    ],
)
def test_an_idea_refuses_a_setup_that_it_cannot_model(study, changes, message):
    experiment = read_study(study_path(study)).experiment
    variant, _ = experiment.runs()[0]
    with pytest.raises(InputError, match=message):
        run_command(experiment.command, variant | changes)
