"""The command line, as a user types it."""

import csv
import inspect
import json
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from hydra import compose, initialize_config_module
from pytorch_lightning import Trainer

import posetorch as pt
from posetorch.app import peers, usage
from posetorch.app.data import BUILTINS
from posetorch.app.models import new_model, pick_device
from posetorch.datasets import axle, belt, parts
from posetorch.lightning import EstimatorModule, ViewsDataModule

MODELS = {
    "bilinear": pt.Bilinear(),
    "bilinear_paper": pt.Bilinear.paper(),
    "asymmetric": pt.AsymmetricBilinear(),
    "localizer": pt.Localizer(),
    "localizer_paper": pt.Localizer.paper(),
    "kernel_ridge": peers.KernelRidgePeer(),
    "nearest_view": peers.NearestViewPeer(),
    "linemod": peers.LinemodPeer(),
    "grasp": pt.GraspPipeline(axle.GEOMETRY),
    "grasp_paper": pt.GraspPipeline.paper(axle.GEOMETRY),
}


def rows(path):
    return list(csv.DictReader(Path(path).read_text("utf-8").splitlines()))


def metrics(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def composed(*overrides):
    with initialize_config_module("posetorch.conf", version_base="1.3"):
        return compose("config", ["command=eval", "out=run", *overrides])


@pytest.mark.parametrize("name", MODELS)
def test_each_models_config_matches_its_constructor(name):
    cfg = composed(f"model={name}")
    assert set(cfg.model) - {"_target_"} == set(inspect.signature(type(MODELS[name])).parameters)
    assert repr(new_model(cfg)) == repr(MODELS[name])


def test_help_does_not_load_torch():
    code = "import sys, posetorch.app.cli as c; c.main(['--help']); print('torch' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "posetorch demo" in printed and printed.endswith("False\n")


@pytest.mark.parametrize("command", usage.COMMANDS)
def test_a_commands_help_names_only_options_that_it_takes(command, cli):
    printed, cfg = cli(command, "--help")[1], composed("model=localizer")
    assert printed.startswith(f"posetorch {command}:")
    for key in re.findall(r"^  ([a-z_.]+)=", printed, re.MULTILINE):
        takers = usage.APPLIES_TO.get(key) or usage.APPLIES_TO.get(key.split(".")[0], [command])
        assert command in takers
        assert (
            key in ("channels", "experiment")
            or key in cfg
            or key.split(".")[1] in cfg[key.split(".")[0]]
        )


def test_demo(cli):
    status, printed, _ = cli("demo", "out=d", "device=cpu")
    assert status == 0 and "Localizer" in printed
    assert metrics("d")["pitch_mean"] < 0.15 and metrics("d/localizer")["fail_percent"] == 0
    assert Path("d/report.html").read_text("utf-8").count("data:image/png") > 20
    assert "5 found, of 5 instances" in printed and "Held in 60 of 60 frames" in printed
    assert "data:video/mp4" in Path("d/report.html").read_text("utf-8")


def _standin_for_auto(pick, name):
    return torch.device("standin") if name == "auto" else pick(name)


def test_fit_predict_and_eval_with_awkward_paths(cli, folder, device, monkeypatch):
    if device == "standin":  # Lightning has no such accelerator, so it only predicts there.
        monkeypatch.setattr(
            "posetorch.app.models.pick_device", partial(_standin_for_auto, pick_device)
        )
        device = "cpu"
    data = folder.rename(folder.with_name("my duck, [é]=${x}"))
    assert cli("fit", f"data.path={data}", "out=a, b.safetensors", f"device={device}")[0] == 0
    (data / "images" / "Thumbs.db").write_text("stray")
    shutil.copy(data / "images" / "000007.png", data / "images" / "=1+1<b>.PNG")
    assert (
        cli("predict", "weights=a, b.safetensors", f"input={data / 'images'}", "out=2024")[0] == 0
    )
    *_, last = table = rows("2024")
    assert len(table) == 73 and list(last) == ["image", "yaw", "score", "found"]
    assert last["image"] == "'=1+1<b>.PNG" and float(last["yaw"]) == pytest.approx(35, abs=2)

    listing = data / "poses.csv"
    listing.write_text(
        listing.read_text().replace("000007.png", "=1+1<b>.PNG").replace(",35,", ",90,")
    )
    assert (
        cli("eval", "weights=a, b.safetensors", f"data.path={data}", "out=run", f"device={device}")[
            0
        ]
        == 0
    )
    page = Path("run/report.html").read_text("utf-8")
    assert metrics("run")["count"] == 54 and "=1+1&lt;b&gt;" in page and "1<b>" not in page


def test_without_a_split_the_held_out_rows_follow_the_data_seed(cli, turntable):
    pt.Views(turntable.images, yaw=turntable.poses.yaw).write("v")
    held = []
    for option in ("seed=0", "seed=1", "data.seed=1"):
        assert "held out" in cli("eval", "data.path=v", option, f"out={option}")[1]
        held.append([row["image"] for row in rows(f"{option}/predictions.csv")])
    assert held[0] == held[1] != held[2]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("eval data.path=nowhere", "no such file"),
        ("eval data.path=duck model.k=3", "model.k"),
        ("eval data.path=duck model=bilnear", "bilnear"),
        ("eval data.path=duck model.K=-1", "K: expected"),
        ("eval data.path=duck model.K=[1", "posetorch:"),
        ("eval data.path=duck channels=gray_depth", "no depth"),
        ("eval data.path=duck out=duck", "already exists"),
        ("eval data.path=duck data.units=m", "applies to data.mesh"),
        ("fit", "needs data"),
        ("fit data.path=duck +trainer.precision=16-mixed", "float32 or float64"),
        ("eval data.path=duck out=duck/poses.csv/run", "not a folder that you can write in"),
        ("fit data.path=duck out=duck/poses.csv", "not a saved model"),
        ("fit data.path=duck out=duck/images/000000.png", "inputs"),
        ("predict weights=duck/poses.csv input=duck", "not safetensors"),
        ("fit data.path=duck data.box=[0,0,9,9]", "applies to data.image"),
        ("fit data.path=duck overlays=drawn", "applies to predict, detect, track"),
        ("train", "unknown command"),
    ],
)
def test_bad_input_is_one_line_and_leaves_nothing(words, message, cli, folder):
    before = {file: file.read_bytes() for file in folder.parent.rglob("*") if file.is_file()}
    status, _, errors = cli(*words.split())
    assert status == 2 and errors.count("\n") == 1 and message in errors
    assert {f: f.read_bytes() for f in folder.parent.rglob("*") if f.is_file()} == before


def test_from_a_mesh_to_metric_poses(cli):
    mesh = parts.part_mesh("c")
    pytest.importorskip("trimesh").Trimesh(mesh.vertices / 1000, mesh.faces).export("part.stl")
    Path("camera.json").write_text('{"fx": 400, "fy": 400, "cx": 99, "cy": 99}')
    options = "data.units=m camera=camera.json data.distance=700 data.pitch=[0,30] data.yaw=[0,30]"
    status, printed, _ = cli("fit", "data.mesh=part.stl", "data.count=80", *options.split())
    assert status == 0 and "96.0 x 67.0 x 38.0 mm" in printed
    assert cli("render", "mesh=part.stl", "data.count=5", "data.seed=1", *options.split())[0] == 0
    assert cli("predict", "weights=model.safetensors", "input=views")[0] == 0
    for got, want in zip(rows("predictions.csv"), rows("views/poses.csv"), strict=True):
        assert float(got["tz"]) == pytest.approx(float(want["z"]), abs=2) and "R33" in got
    anywhere = options.replace("data.distance=700", "data.count=60").split()
    assert cli("fit", "data.mesh=part.stl", *anywhere)[0] == 0
    status, printed, _ = cli("eval", "weights=model.safetensors", "data.path=views", "out=run")
    assert status == 0 and metrics("run")["z_max"] < 2 and metrics("run")["fail_percent"] == 0
    first = rows("run/predictions.csv")[0]
    assert first["status"] == "found" and "covariance" not in first


@pytest.fixture(scope="module")
def few_belt_views():
    """The built-in belt, with every fifth pitch to train on and two frames."""
    views = belt.belt(frames=2)
    return views[(views.poses.pitch % 12.5 == 0) | (torch.arange(len(views)) >= len(views) - 2)]


@pytest.mark.parametrize("model", ["grasp", "grasp_paper"])
def test_the_grasp_report_shows_each_step(model, cli, few_belt_views, monkeypatch):
    monkeypatch.setitem(BUILTINS, "belt", lambda seed, device: few_belt_views)
    assert "built-in belt" in cli("eval", f"model={model}", "out=g")[1]
    page = Path("g/report.html").read_text("utf-8")
    assert all(f"Step {step}" in page for step in "123") and "height_median" in metrics("g")


def test_a_fit_is_planned_once(cli, folder, monkeypatch):
    planned, plan = [], pt.Bilinear.plan
    monkeypatch.setattr(pt.Bilinear, "plan", lambda m, views: planned.append(1) or plan(m, views))
    assert cli("fit", f"data.path={folder}", "out=m", "device=cpu")[0] == 0
    assert planned == [1]


def test_a_users_own_trainer(turntable, tmp_path):
    module, data = EstimatorModule(pt.Bilinear()), ViewsDataModule(turntable, batch_size=5)
    trainer = Trainer(max_epochs=3, accelerator="cpu", default_root_dir=tmp_path)
    trainer.fit(module, data)
    want = pt.Bilinear().fit(turntable.split("train")).predict(turntable.split("test"))
    torch.testing.assert_close(pt.Poses.cat(trainer.predict(module, data)).yaw, want.yaw)
    assert trainer.test(module, data)[0]["count"] == 54


def test_two_processes_give_the_same_model_and_metrics(cli, turntable):
    turntable[2:-4].write("odd")  # 16 + 50 rows, less one of each below.
    listing = Path("odd/poses.csv")
    lines = listing.read_text().splitlines()
    listing.write_text("\n".join(lines[:2] + lines[4:]))
    words = ["eval", "data.path=odd", "device=cpu"]
    assert cli(*words, "out=one")[0] == 0
    subprocess.run(
        [sys.executable, "-m", "posetorch", *words, "trainer.devices=2", "out=two"],
        check=True,
        timeout=200,
    )
    one, two = ({k: v for k, v in metrics(f).items() if "seconds" not in k} for f in ("one", "two"))
    assert one["count"] == 49 and two == pytest.approx(one, abs=1e-3)
    first, second = (pt.load(f"{f}/model.safetensors").predict(turntable) for f in ("one", "two"))
    assert pt.evaluate(first, second)["yaw_max"] < 1e-2
