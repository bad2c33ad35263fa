"""Takes the lines that only a GPU reaches, with a fake `torch.cuda` and a fake NVML.

The rows name the models that a real GPU would get, but tiny ones stand in for them.
"""

import time
from types import SimpleNamespace
from unittest.mock import create_autospec

import pynvml
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import roofcast
from gpu_check.results import RefusedError, Results
from gpu_check.stages import kernels, machine, replay, report, serving, traces, training, workloads
from gpu_check.stages.run import Run
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.profilers.live.backend import Backend

GIB = 2**30
H100 = "NVIDIA H100 80GB HBM3", 81559
LARGEST_BATCH = 11


@pytest.fixture
def cuda(monkeypatch, fake_gpus):
    """Its functions refuse the arguments that torch's own would."""
    names = "is_available mem_get_info is_bf16_supported get_device_properties empty_cache memory_allocated reset_peak_memory_stats max_memory_allocated max_memory_reserved Stream stream CUDAGraph graph"
    fake = SimpleNamespace(
        **{name: create_autospec(getattr(torch.cuda, name)) for name in names.split()}
    )
    fake.card = H100
    fake.mem_get_info.side_effect = lambda: (
        (fake.card[1] - 1100) * 2**20,
        (fake.card[1] - 500) * 2**20,
    )
    fake.is_bf16_supported.return_value = True
    fake.get_device_properties.return_value = SimpleNamespace(is_integrated=0)
    fake.memory_allocated.return_value = 0
    fake.max_memory_allocated.return_value = 20 * GIB
    fake.max_memory_reserved.return_value = 21 * GIB
    fake.stream.return_value = fake.graph.return_value = torch.no_grad()
    private = SimpleNamespace(_cuda_clearCublasWorkspaces=lambda: None)
    monkeypatch.setattr(machine, "torch", SimpleNamespace(cuda=fake, _C=private, __version__="2"))
    monkeypatch.setattr(machine, "measured_host_speed", lambda: 1.3)
    monkeypatch.setattr(machine, "gc", SimpleNamespace(collect=lambda: None))

    def describe(backend, kind):
        backend.kind, backend.device, backend._flush_buffer = kind, torch.device("cpu"), None
        backend.name, backend.facts = fake.card[0], {"memory_mib": fake.card[1]}
        backend.facts["vendor"] = "AMD" if "AMD" in backend.name else "NVIDIA"

    monkeypatch.setattr(Backend, "__init__", describe)
    monkeypatch.setattr(Backend, "wait", lambda _: None)
    monkeypatch.setattr(
        pynvml,
        "nvmlDeviceGetEnforcedPowerLimit",
        lambda _: 500_000 if fake.card == H100 else 700_000,
    )
    monkeypatch.setattr(pynvml, "nvmlDeviceGetPowerManagementDefaultLimit", lambda _: 700_000)
    return fake


@pytest.fixture
def gpu_run(cuda, monkeypatch, tmp_path):
    for_model = transformers.AutoConfig.for_model
    tiny = workloads._CPU_SIZES | {"num_hidden_layers": 1, "vocab_size": 32}

    def short_tokens(model, batch, tokens):
        if batch * tokens > LARGEST_BATCH * 2048:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return torch.randint(32, (1, min(tokens, 4)))

    monkeypatch.setattr(
        transformers.AutoConfig, "for_model", lambda **sizes: for_model(**sizes | tiny)
    )
    for module in (workloads, serving, traces):
        monkeypatch.setattr(module, "random_tokens", short_tokens)
    for module, name in ((serving, "_TIMED_S"), (training, "_TIMED_S"), (kernels, "_HELD_S")):
        monkeypatch.setattr(module, name, 0)
    monkeypatch.setattr(kernels, "prepared", lambda case, device: lambda: None)

    def start():
        run = Run(Results(tmp_path), "cuda", time.time() + 600)
        machine.identify(run)
        return run

    return start


@pytest.mark.parametrize(
    ("card", "gpu", "served", "dtype"),
    [
        (H100, "h100-sxm", "Qwen/Qwen3-32B", "bf16"),
        (("Tesla T4", 15360), "t4", "Qwen/Qwen3-4B", "fp16"),
    ],
)
def test_a_gpus_rows_are_sized_to_it_and_all_predicted(
    cuda, gpu_run, capsys, card, gpu, served, dtype
):
    cuda.card, cuda.is_bf16_supported.return_value = card, dtype == "bf16"
    run = gpu_run()
    for stage in (
        serving.time_generation,
        training.time_steps,
        kernels.measure_power,
        report.print_report,
    ):
        stage(run)
    assert not run.failures and not run.is_partial
    rows = run.results.rows("serving")
    assert {(row["gpu"], row["weight_dtype"], row["power_limit_w"]) for row in rows} == {
        (gpu, dtype, "500" if card == H100 else "")
    }
    assert rows[-1]["model"] == served
    assert {row["host_speed"] for row in rows + run.results.rows("training")} == {"1.3"}
    assert all(row["measured_power_w"] for row in rows + run.results.rows("power"))
    assert "rehearsal" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("card", "gpu", "has_nvml"),
    [
        (("NVIDIA H100 80GB HBM3 MIG 3g.40gb", 40192), "h100-sxm:3g.40gb", True),
        (("NVIDIA GeForce RTX 4070 Laptop GPU", 7940), "kernels.toml", True),
        (("AMD Instinct MI300X", 196592), "mi300x", False),  # beside a card that NVML does find
    ],
)
def test_a_device_is_named_as_predict_takes_it(cuda, gpu_run, card, gpu, has_nvml):
    cuda.card = card
    found = gpu_run().results.findings("machine")
    assert (found["gpu"], found["has_nvml"]) == (gpu, has_nvml)


def test_the_ladder_ends_at_the_first_batch_that_runs_out_of_memory(gpu_run, monkeypatch, capsys):
    monkeypatch.setattr(training, "JOBS", training.JOBS[:1])
    training.find_peaks(run := gpu_run())
    rows = {int(row["micro_batch"]): row for row in run.results.rows("memory")}
    assert max(batch for batch in rows if rows[batch]["measured_oom"] == "0") == LARGEST_BATCH
    assert (rows[12]["measured_oom"], rows[12]["measured_peak_reserved_gib"]) == ("1", "")
    levels = ("allocated", "reserved", "device")
    assert [rows[1][f"measured_peak_{level}_gib"] for level in levels] == ["20", "21", "1"]
    report.print_report(run)
    assert not run.failures and "ran out / " in capsys.readouterr().out


@pytest.mark.parametrize("is_integrated", [True, False])
def test_memory_that_others_use_too_is_never_filled(cuda, gpu_run, monkeypatch, is_integrated):
    monkeypatch.setattr(training, "JOBS", training.JOBS[:1])
    cuda.get_device_properties.return_value.is_integrated = is_integrated
    cuda.mem_get_info.side_effect = lambda: ((79 if is_integrated else 60) * GIB, 80 * GIB)
    training.find_peaks(run := gpu_run())
    rows = run.results.rows("memory")
    assert [(row["micro_batch"], row["measured_peak_device_gib"]) for row in rows] == [
        ("1", ""),
        ("2", ""),
    ]


def test_a_peak_that_includes_an_earlier_cases_tensors_is_not_saved(cuda, gpu_run):
    cuda.memory_allocated.return_value = GIB
    training.find_peaks(run := gpu_run())
    assert run.failures and not run.results.rows("memory")


@pytest.mark.filterwarnings("ignore:CUDA is not available")
def test_a_graph_is_timed_and_a_trace_without_kernels_is_a_failure(cuda, gpu_run):
    traces.record(run := gpu_run())
    traces.record_graphs(run)
    assert set(run.results.findings("step_us")) == {"decode", *replay.WHAT_IFS}
    assert cuda.CUDAGraph.return_value.replay.call_count > 0
    assert [failure.split(",")[0] for failure in run.failures] == [*run.results.traces()]
    assert len(run.failures) == 4


def test_the_what_if_is_set_beside_the_real_graph(gpu_run, root, capsys):
    run, trace = gpu_run(), root / "tests" / "samples" / "trace.json"
    run.results.add_trace("decode", trace.read_bytes())
    step_us = roofcast.inspect(trace, cuda_graphs=True).replay.span_us / replay.TRACED_STEPS
    run.results.save("step_us", graph=step_us / 1.25)
    replay.use_traces(run)
    report.print_report(run)
    line, _ = [each for each in capsys.readouterr().out.split("\n") if "--cuda-graphs" in each]
    assert line.endswith("+25.0%") and not run.failures


def test_another_devices_folder_and_a_missing_gpu_are_refused(cuda, gpu_run):
    gpu_run()
    cuda.card = "NVIDIA H200", 143771
    with pytest.raises(RefusedError, match="has the results of NVIDIA H100"):
        gpu_run()
    cuda.is_available.return_value = False
    with pytest.raises(RefusedError, match="DEVICE=cpu"):
        gpu_run()


def test_each_model_that_is_built_is_the_one_that_its_rows_name():
    gpu = SimpleNamespace(is_gpu=True, has_bf16=True, device=torch.device("meta"))
    groups = [*serving._MODELS, traces._MODELS, *(job.models for job in training.JOBS)]
    for name in {name for group in groups for name in group}:
        shape = workloads.largest_shape(gpu, [name], 1e12)
        model = workloads.build_model(gpu, shape, "bf16")
        assert model.num_parameters() == load_model(shape.model).parameters, name
        assert {(p.dtype, p.device.type) for p in model.parameters()} == {(torch.bfloat16, "meta")}


@pytest.mark.parametrize("has_bf16", [True, False])
@pytest.mark.parametrize("name", traces._MODELS)
def test_a_decode_step_has_nothing_that_a_cuda_graph_cannot_capture(monkeypatch, name, has_bf16):
    """A capture fails at a value read by the host, or a tensor made from one, and keeps addresses."""
    called = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            called.add(function.overloadpacket.__name__)
            return function(*args, **kwargs or {})

    def addresses():
        layers = decoder._cache.layers
        return [
            t.data_ptr()
            for each in layers
            for t in (each.keys, each.values, each.cumulative_length)
        ]

    cpu = SimpleNamespace(is_gpu=False, has_bf16=has_bf16, device=torch.device("cpu"), free_bytes=0)
    monkeypatch.setattr(traces, "_MODELS", [name])
    decoder = traces._decoder(cpu, 2)
    decoder.prefill()
    before = addresses()
    with Watch():
        decoder.step()
    decoder.prefill()
    assert addresses() == before and decoder._cache.get_seq_length() == 16
    assert "index_copy_" in called
    assert not called & {
        "_local_scalar_dense",
        "item",
        "is_nonzero",
        "nonzero",
        "equal",
        "lift_fresh",
    }
