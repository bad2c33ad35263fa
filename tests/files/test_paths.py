"""What is written or stored shows no more than it should, and is never out of date."""

import json
import os
import stat
import tomllib
from pathlib import Path

import pytest

import roofcast
from roofcast.models import files
from roofcast.models.checkpoints.catalogue import load_model
from roofcast.models.scenarios.paths import rebase_paths, write_scenario
from roofcast.models.scenarios.serving import read_scenario
from roofcast.planners.sweeps.points import SweptScenario
from roofcast.planners.sweeps.store import Store

TRACE = "arrived_at,input_tokens,output_tokens\n0,10,10\n1,10,10\n"
SCENARIO = 'model = "m"\ngpu = "gpu.toml"\ntrace = "t.csv"\n'


@pytest.fixture
def project(write, tmp_path, monkeypatch, sample_text):
    """A scenario and all that it reads in the folder `in`, below the working folder."""
    monkeypatch.chdir(tmp_path)
    write("in/m/config.json", sample_text("config.json"))
    write("in/gpu.toml", 'like = "h100"')
    write("in/t.csv", TRACE)
    write("in/prices.csv", "gpu,usd_per_hour\ngpu,10")
    write("in/s.toml", SCENARIO)
    (tmp_path / "out").mkdir()


@pytest.mark.parametrize(
    "command",
    [
        "plan in/m --trace in/t.csv --tp 1 --ttft 5s --no-disaggregate --prices in/prices.csv",
        "train in/m --gpus 8 --tp 8 --seq-len 512 --global-batch 1 --recompute full --top 1",
    ],
)
def test_a_saved_scenario_moves_with_its_inputs(project, run, tmp_path, command):
    done = run(command, "--gpu in/gpu.toml --json --save out/p.toml --report out/p.html")
    saved = Path("out/p.toml").read_text()
    assert str(tmp_path) not in done.out + saved + Path("out/p.html").read_text()
    assert tomllib.loads(saved)["model"] == "../in/m"
    for name in ("in", "out"):
        os.renames(name, f"moved/{name}")
    again = run(command.split()[0].replace("plan", "simulate"), "moved/out/p.toml --json")
    assert again.status == 0 and str(tmp_path) not in again.out


def test_only_a_typed_path_outside_the_folder_stays_absolute(project, tmp_path):
    text = f'trace = "{tmp_path}/in/t.csv"\n[record]\ncalibration = "shipped"'
    for folder, expected in (("in", "t.csv"), ("out", f"{tmp_path}/in/t.csv")):
        write_scenario(f"{folder}/p.toml", text)
        saved = files.read_toml(f"{folder}/p.toml")
        assert saved == {"trace": expected, "record": {"calibration": "shipped"}}


def test_labels_do_not_show_the_scenarios_own_folder(project, tmp_path):
    write_scenario("p.toml", f'[price]\nsource = "{tmp_path}/in/prices.csv"')
    assert files.read_toml("p.toml") == {"price": {"source": "in/prices.csv"}}


def test_a_step_up_from_a_link_leaves_its_target(project, write):
    os.symlink("in/m", "link")
    write("t.csv", "Another trace.")
    write("typed.toml", SCENARIO.replace("t.csv", "link/../t.csv"))
    write_scenario("saved.toml", 'trace = "link/../t.csv"')
    assert files.read_toml("saved.toml") == {"trace": "in/t.csv"}
    assert rebase_paths(files.read_toml("typed.toml"), Path())["trace"] == "in/t.csv"


@pytest.mark.parametrize("target", ["link", "nowhere/file"])
def test_a_link_that_leads_nowhere_is_refused_before_any_work(project, target):
    os.symlink(target, "link")
    with pytest.raises(roofcast.InputError, match="link: cannot be written"):
        files.check_writable("link")


def test_a_model_that_was_read_before_is_not_written_over(project):
    load_model("in/m")
    with pytest.raises(roofcast.InputError, match="both read and to be written"):
        roofcast.simulate("in/s.toml", per_request="in/m/config.json")


def test_the_default_store_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    Store(None)
    assert stat.S_IMODE((tmp_path / "roofcast" / "sweeps").stat().st_mode) == 0o700


def test_a_folder_named_as_a_built_in_model_stays_a_folder(project):
    os.rename("in/m", "in/qwen3-8b")
    write_scenario("in/p.toml", 'model = "in/qwen3-8b"\ngpu = "h100"\ntrace = "in/t.csv"')
    assert load_model(read_scenario("in/p.toml", {}).model).source == "./in/qwen3-8b"


def test_no_exported_study_shows_where_roofcast_is_installed(root, tmp_path):
    studies = [p for p in (root / "data/studies").glob("*.toml") if '"devices/' in p.read_text()]
    for study in studies:
        roofcast.study(study.stem, export=tmp_path / study.name)
        assert str(root) not in (tmp_path / study.name).read_text()
    setups = files.read_toml(tmp_path / studies[0].name)
    assert "roofcast:studies/devices/" in json.dumps(setups)
    assert roofcast.estimate(
        "qwen3-8b", gpu="roofcast:studies/devices/l20.toml", input_tokens=9, output_tokens=9
    )


def edit_unseen(path, old, new):
    """Its size and its time of modification stay the same."""
    before = os.stat(path)
    text = Path(path).read_text()
    assert old in text and len(old) == len(new)
    Path(path).write_text(text.replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def point_name():
    return Store("store").name(SweptScenario("in/s.toml", "in/prices.csv").point({"tp": 1}))


def write_weights(dtype):
    header = json.dumps({"w": {"dtype": dtype, "shape": [1], "data_offsets": [0, 4]}}).encode()
    Path("in/m/model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + b"1234")


def test_a_points_name_follows_the_content_of_all_that_it_reads(project):
    names = [point_name()]
    os.utime("in/t.csv", (0, 0))
    Path("in/m/README.md").write_text("Nothing reads this.")
    assert point_name() == names[0]
    for change in (
        lambda: edit_unseen("in/t.csv", "1,10", "1,20"),
        lambda: edit_unseen("in/gpu.toml", "h100", "h200"),
        lambda: edit_unseen("in/prices.csv", "10", "20"),
        lambda: edit_unseen("in/m/config.json", ": ", " :"),
        lambda: write_weights("F32"),
        lambda: write_weights("F16"),
        lambda: Path("in/m/hf_quant_config.json").write_text(
            '{"quantization": {"quant_algo": "FP8"}}'
        ),
    ):
        change()
        names.append(point_name())
    assert len(set(names)) == len(names)


def test_an_answer_is_not_kept_if_a_file_changed_during_the_sweep(project):
    store = Store("store")
    name = store.name(SweptScenario("in/s.toml", None).point({}))
    Path("in/t.csv").write_text(TRACE + "2,10,10\n")
    store.write(name, {"format": 1})
    assert store.read(name) is None


def test_a_table_finds_a_device_file_beside_it(project, write):
    write("in/k.csv", "gpu,op,dtype,m,n\ngpu.toml,add,bf16,64,64")
    assert roofcast.predict("kernels", "in/k.csv")[0]["time_us"] > 0
