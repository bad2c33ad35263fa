import importlib.util
import re

import pytest

import roofcast
from roofcast.models.graphs.builder import GraphBuilder
from roofcast.models.graphs.catalogue import graph_catalogue, load_graph, record_blocks
from roofcast.models.graphs.job import GraphJob
from roofcast.models.graphs.passes import activation_peak_bytes, saved_bytes, training_passes


def on_l40s(name, **options):
    return roofcast.graph(name, gpu="l40s", **options)


def test_parameters_and_flops_are_those_that_timm_reports(shared_rows):
    rows = {
        row["model"]: row for row in shared_rows("measured/vision.csv") if "gmacs" in row["notes"]
    }
    assert len(rows) == 15
    for name, row in rows.items():
        notes = dict(re.findall(r"(\w+)=([^;]+)", row["notes"]))
        run = on_l40s(name, image_size=row["image_size"])
        assert run.parameters / 1e6 == pytest.approx(float(notes["params_m"]), abs=0.006)
        # timm also counts the norms' arithmetic.
        assert run.flops / 2e9 == pytest.approx(float(notes["gmacs"]), rel=0.04)


@pytest.mark.parametrize(("name", "published"), [("dit_xl_2", 675e6), ("qwen_image", 20.43e9)])
def test_a_diffusion_transformer_has_its_published_size(name, published):
    assert on_l40s(name, train=True).parameters == pytest.approx(published, rel=0.01)


def test_training_saves_and_computes_what_torch_does():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from torch.utils.flop_counter import FlopCounterMode

    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    weights, saved = {each.data_ptr() for each in model.parameters()}, {}

    def note(tensor):
        if tensor.data_ptr() not in weights:
            saved[tensor.data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with FlopCounterMode(display=False) as counter:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            logits = model(torch.randn(2, 3, 96, 96)).logits
        logits.sum().backward()
    options = {"batch": 2, "dtype": "fp32", "train": True, "image_size": 96}
    run, blocks = (
        on_l40s("resnet50", **options),
        record_blocks(load_graph("resnet50"), GraphJob(**options)),
    )
    assert run.parameters == sum(each.numel() for each in model.parameters())
    assert run.flops == pytest.approx(counter.get_total_flops(), rel=1e-3)
    assert sum(saved_bytes(blocks).values()) == pytest.approx(sum(saved.values()), rel=0.02)


def test_a_chain_holds_n_tensors_and_with_checkpoints_twice_the_root():
    builder = GraphBuilder(GraphJob(1, "fp32", train=True))
    x = builder.input(1, 250)
    for _ in range(400):
        builder.block()
        x = x.linear(250)
    plain, lean, offloaded = (
        activation_peak_bytes(training_passes(builder.blocks, recompute), offload) / 1000
        for recompute, offload in ((False, False), (True, False), (False, True))
    )
    assert (plain, lean, offloaded) == pytest.approx((400, 2 * 20, 2), abs=2)


def test_a_sort_moves_its_keys_twelve_times_or_fused_nine():
    for is_fused, passes in ((False, 12), (True, 9)):
        run = on_l40s("radix_sort32", batch=10**9, compile=is_fused)
        assert run.bound_s == pytest.approx(passes * 4e9 / 864e9)
        assert run.peak_bytes == pytest.approx(8e9)


def test_a_search_multiplies_every_query_by_every_vector():
    assert on_l40s("knn_sift1m", batch=3000).flops == pytest.approx(2 * 3000 * 1e6 * 128)


def test_offload_takes_at_least_the_time_on_the_link():
    blocks = record_blocks(load_graph("resnet50"), GraphJob(64, train=True))
    wire_s = 2 * sum(saved_bytes(blocks).values()) / 32e9
    plain, run = (on_l40s("resnet50", batch=64, train=True, offload=on) for on in (False, True))
    assert max(wire_s, plain.step_s) < run.step_s < wire_s / 0.8 + plain.step_s
    assert run.bound_by == "offload" and "offloaded activations" in run.certainty.unchecked


def test_gradients_take_at_least_the_time_on_a_slow_network(tmp_path):
    (gpu := tmp_path / "slow.toml").write_text('format = 1\nlike = "h100"\nnetwork_gb_s = 0.01')
    run = roofcast.graph("resnet50", gpu=gpu, batch=32, dtype="fp32", train=True, gpus=64)
    wire_s = 2 * 4 * 25.56e6 * 63 / 64 / (8 * 0.01e9)
    assert wire_s < run.step_s < 2.5 * wire_s and run.bound_by == "link"


@pytest.mark.parametrize("name", graph_catalogue())
def test_operators_add_up_and_fusion_saves_time(name):
    run, compiled = (on_l40s(name, batch=8, compile=on) for on in (False, True))
    assert run.to_frame().time_ms.sum() == pytest.approx(1e3 * run.step_s)
    low_s, high_s = run.intervals["step_s"]
    assert run.bound_s <= run.step_s and low_s <= run.step_s <= high_s
    assert compiled.step_s < run.step_s and compiled.flops == pytest.approx(run.flops)
    assert 0 < run.power_w <= 350 and name in str(run)


@pytest.mark.parametrize("name", ["resnet18", "regnety_008", "convnext_tiny", "vgg16", "dit_xl_2"])
@pytest.mark.parametrize("sizes", [(1, 0.1, 32), (2**36, 16, 8192)])
def test_the_ends_of_the_ranges_have_answers(name, sizes):
    batch, width, image_size = sizes
    run = on_l40s(name, batch=batch, width=width, depth=0.1, image_size=image_size, train=True)
    assert run.step_s > 0 and run.fits == (batch == 1)


def test_measured_steps_stay_as_near_as_the_manual_says(root, shared):
    spec = importlib.util.spec_from_file_location("vision", root / "benchmarks" / "vision.py")
    spec.loader.exec_module(vision := importlib.util.module_from_spec(spec))
    rows = vision.scores(shared / "measured" / "vision.csv")
    assert rows.error.abs().median() < 0.13 and 0.85 <= rows.inside.mean() <= 0.95


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("resnet50 --batch 8", 0, "conv 3x3"),
        ("resnet50 --batch 100k --json", 1, "does not fit"),
        ("llama-3.1-8b", 2, "roofcast estimate"),
        ("resnet50 --batch 0", 2, "out of range"),
        ("resnet50 --recompute", 2, "without --train"),
        ("resnet50 --steps 4", 2, "does not apply"),
        ("radix_sort32 --train", 2, "does not apply"),
    ],
)
def test_the_command_answers_or_says_why_not(run, words, status, message):
    done = run(f"graph {words} --gpu l4")
    assert done.status == status and message in done.out + done.err
