"""The kernels of recurrent layers, latent and sparse attention, against their measurements."""

import csv
import gzip
import json
from dataclasses import replace

import numpy as np
import pytest

import roofcast
from roofcast.estimators.kernel.pricer import Pricer
from roofcast.estimators.serving.step import StepCosts
from roofcast.fitting.commands.refit import models_beside
from roofcast.fitting.fits.kernels import fit_kernels, read_timed_benchmarks
from roofcast.models.base.sequence_ops import SparseAttention
from roofcast.models.base.settings import build
from roofcast.models.records.calibration import LATER_KERNELS, Calibration, load_calibration
from roofcast.models.records.measurements import read_cases
from roofcast.models.scenarios.options import parse_options
from roofcast.models.serving import operators
from roofcast.models.serving.deployment import Deployment
from roofcast.models.serving.resolve import resolve

TABLE = "measured/layers-2026.csv.gz"
SCAN_ROWS = "op,gpu,dtype,kv_dtype,batch,heads,head_dim,measured_time_us\n"


def without_layer_kernels():
    shipped = load_calibration()
    older = {key: own for key, own in shipped.kernels.items() if not key.startswith(LATER_KERNELS)}
    return replace(shipped, kernels=older)


def served(shared, model, **options):
    architecture = models_beside(shared / "measured")(model)
    return resolve(architecture, build(Deployment, parse_options(options)))


def test_the_physics_alone_predicts_a_gpu_that_the_fit_did_not_see(shared):
    rows = [row for row in read_cases(shared / TABLE, "kernels") if "expert" not in row.text("op")]
    seen, unseen = (
        read_timed_benchmarks(
            [row for row in rows if row.text("gpu") == gpu], models_beside(shared / "measured")
        )
        for gpu in ("h100-sxm", "h200-sxm")
    )
    fitted = fit_kernels(seen, Calibration(kernels=without_layer_kernels().kernels))
    errors = {}
    for _, device, library, op, warm, measured_s in unseen:
        ratios = Pricer(device, fitted, library).roofline_s(op, warm) / measured_s
        errors.setdefault(op.kind, []).extend(abs(ratios - 1))
    assert len(errors) == 9
    assert {kind for kind, own in errors.items() if np.median(own) > 0.2} == set()


def test_predict_answers_every_kind_of_row(shared, tmp_path):
    with gzip.open(shared / TABLE, "rt") as file:
        rows = list({row["op"]: row for row in csv.DictReader(file)}.values())
    for row in filter(lambda row: row["model"], rows):
        row["model"] = shared / "models" / row["model"].replace("/", "--")
    with (tmp_path / "cases.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    for row, answer in zip(rows, roofcast.predict("kernels", tmp_path / "cases.csv"), strict=True):
        assert answer["time_us_low"] < answer["time_us"] < answer["time_us_high"]
        assert answer["time_us"] == pytest.approx(float(row["measured_time_us"]), rel=0.5)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("sparse_layer_decode,,", "needs model"),
        ("sparse_layer_decode,llama-3.1-8b,", "no latent attention with an indexer"),
        ("delta_rule_prefill,,cutlass", "kernel"),
        ("mamba2_prefill,,", "needs state_size"),
    ],
)
def test_a_faulty_row_is_told_its_fault(write, cells, message):
    table = f"op,model,kernel,gpu,dtype,seq_len,heads,head_dim\n{cells},h100,bf16,64,8,128"
    (answer,) = roofcast.predict("kernels", write("cases.csv", table))
    assert message in answer["error"]


def test_calibrate_follows_a_users_slower_scan(write, tmp_path):
    """Each head's state of 64 KiB is read and written at 1 TB/s, a third of an H100's speed."""
    lines = [
        f"delta_rule_decode,h100,bf16,fp32,{batch},32,128,{4 + batch * 32 * 2 * 0.065536}"
        for batch in range(64, 1024, 96)
    ]
    table = write("own.csv", SCAN_ROWS + "\n".join(lines))
    (error,) = roofcast.calibrate(table, out=tmp_path / "own.json").errors
    assert error.before > 0.5 and error.after < 0.05


def test_a_calibration_from_before_these_kernels_gets_the_shipped_ones(write, tmp_path):
    without_layer_kernels().save(path := tmp_path / "older.json")
    table = write("cases.csv", SCAN_ROWS + "delta_rule_decode,b200,bf16,fp32,8,32,128,")
    assert roofcast.predict("kernels", table, calibration=path) == roofcast.predict(
        "kernels", table
    )
    path.write_text(json.dumps(json.loads(path.read_text()) | {"left_out": ["kernels.gpu=b200"]}))
    assert "delta_rule_decode/16bit" not in load_calibration(path).kernels


@pytest.mark.parametrize("pooling", [1, 4])
def test_sparse_pairs_are_those_counted_token_by_token(pooling):
    shape = (False, 1, 900, 300, 1, 1, 512, 512, 128)
    op = SparseAttention("", "bf16", "bf16", *shape, tokens_per_entry=pooling, recent=64)
    assert op.pairs == sum(min(n / pooling, 128) + min(n, 64) for n in range(301, 1201))


def test_a_served_decode_grows_with_its_context_as_a_measured_layer_does(shared):
    """On an H100, GLM-5's layer of 32 heads took 488 and 2,451 µs for 256 sequences of 4 and of
    131,072 tokens."""
    config = served(shared, "zai-org/GLM-5", gpu="h100", tp=2, kv_dtype="fp8")
    costs = StepCosts(config, load_calibration())
    short_ps, long_ps = (
        costs.decode_attention_ps(256, 256 * length, [(256 * min(length, 2048), 0)])[0]
        for length in (4, 131072)
    )
    assert (long_ps - short_ps) / 1e6 / 78 == pytest.approx(2451 - 488, rel=0.2)


def test_only_a_prompt_longer_than_the_selection_attends_sparsely(shared):
    config = served(shared, "zai-org/GLM-5", gpu="h200", tp=8)
    ops = operators.attention_operators(config, 1, np.array([2048.0, 2049.0]), 0)
    batches = {op.kind: list(op.batch) for op, _ in ops if op.name == "attention"}
    assert batches == {"latent_attention_prefill": [1, 0], "sparse_attention": [0, 1]}
