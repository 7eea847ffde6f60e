"""Sweeps, launchers, W&B and the experiment overlays."""

import html
import json
import struct
from importlib.metadata import version
from pathlib import Path

import pytest
import scipy.stats
from hydra import compose, initialize_config_module
from test_commands import composed, rows

import posetorch as pt
from posetorch.app import exports, peers
from posetorch.app.models import new_model
from posetorch.app.pooling import pooled
from posetorch.datasets import parts

ROOT = Path(__file__).parents[1]


def test_a_failed_job_spares_the_rest_and_resume_runs_what_is_missing(cli, folder):
    words = ["eval", "-m", "data.path=duck", "model=bilinear_paper", "out=s"]
    status, _, errors = cli(*words, "model.K=1,32")
    assert status == 2 and "1 of 2 jobs failed" in errors
    failed, done = rows("s/summary.csv")
    assert "K: expected" in failed["error"] and (done["model.K"], done["count"]) == ("32", "54")
    config = Path("s", done["folder"], "config.yaml").read_text()
    assert f"version: {pt.__version__}" in config and f"torch: {version('torch')}" in config
    assert "resume=true" in cli(*words, "model.K=32,64")[2]
    assert cli(*words, "model.K=32,64", "resume=true")[1].count("done before") == 1
    assert done in rows("s/summary.csv") and len(rows("s/summary.csv")) == 3
    assert "Against model.K" in Path("s/report.html").read_text("utf-8")


def test_each_option_changes_the_predictions(turntable):
    def yaws(option):
        cfg = composed("model=bilinear_paper", option)
        return tuple(new_model(cfg).fit(turntable.split("train")).predict(turntable).yaw.tolist())

    others = ("model.K=16", "model.beta=plain", "model.ranks=[3]", "channels=color", "seed=1")
    assert yaws("seed=0") not in map(yaws, others)


def test_a_folder_of_view_sets_is_pooled_and_exported(cli, turntable, tmp_path):
    turntable.write("sets/a&b_[1]")
    turntable[:40].write("sets/half")
    models = "model=nearest_view,kernel_ridge"
    status, printed, _ = cli("eval", "-m", f"data.path={tmp_path / 'sets'}", models, "out=s")
    jobs, (nearest, ridge) = rows("s/summary.csv"), rows("s/pooled.csv")
    assert status == 0 and len(jobs) == 4 and (ridge["jobs"], ridge["data_sets"]) == ("2", "2")
    own = [float(job["yaw_mean"]) for job in jobs if job["model"] == "kernel_ridge"]
    assert float(ridge["yaw_mean"]) == pytest.approx(sum(own) / 2) and own[0] < 2
    assert float(ridge["yaw_mean_ci_high"]) == pytest.approx(
        scipy.stats.t.interval(0.95, 1, sum(own) / 2, scipy.stats.sem(own))[1]
    )
    assert float(jobs[0]["yaw_grid_floor"]) == pytest.approx(20 / 3) and not ridge["yaw_grid_floor"]
    assert nearest["fail_percent"] and "grid's spacing" in printed
    page = Path("s/report.html").read_text("utf-8")
    assert "over 2 data sets" in page and "seed" not in page and str(tmp_path) not in page
    assert r"a\&b\_{[}1{]}" in Path("s/summary.tex").read_text("utf-8")
    assert Path("s/figures/against_model.pdf").read_bytes().startswith(b"%PDF")
    saved = f"weights=s/{jobs[2]['folder']}/model.safetensors"
    assert cli("predict", saved, "input=sets/a&b_[1]")[0] == 0
    assert rows("predictions.csv")[1] in rows(f"s/{jobs[2]['folder']}/predictions.csv")


def test_seeds_do_not_count_as_data_sets():
    jobs = [
        {"data.path": name, "seed": seed, "status": "done", "error_mean": 100 + value + seed}
        for name, value in (("a", 0), ("b", 2), ("c", 7))
        for seed in (0, 2)
    ]
    failed = {"data.path": "c", "seed": 4, "status": "failed"}
    swept, metric = ["data.path", "seed"], ["error_mean"]
    for rows_, samples in (([*jobs, failed], [101, 103, 108]), (jobs[:2], [100, 102])):
        (row,) = pooled(rows_, swept, [], metric)
        mean, freedom = sum(samples) / len(samples), len(samples) - 1
        assert (row["error_mean_ci_low"], row["error_mean_ci_high"]) == pytest.approx(
            scipy.stats.t.interval(0.95, freedom, mean, scipy.stats.sem(samples))
        )
    assert pooled(jobs[:1], swept, [], metric)[0]["error_mean_ci_low"] is None


def test_exported_cells_stay_text():
    from markdown_it import MarkdownIt

    text = r"\input{x} $a$ | *b* <i> [c](d) `e` &amp; ~~f~~ 5%"
    page = MarkdownIt("js-default").render(exports.markdown(["h"], [[text + "\n#"]]))
    assert f"<td>{html.escape(text)} #</td>" in page
    assert r"\textbackslash{}input\{x\} \$a\$ \textbar{}" in exports.latex(["h"], [[text]])


def test_linemod_finds_its_own_views_shifted(tmp_path):
    views = parts.sequence("a", 0, 2, size=128)
    peers.LinemodPeer().fit(views).save(tmp_path / "m")
    model = pt.load(tmp_path / "m", peers.PEERS)
    poses = model.predict(views.images.roll(10, 3), views.depth.roll(10, 2))
    assert poses.roll.equal(views.poses.roll) and (poses.x - 10 - views.poses.x).abs().max() < 5
    assert not model.predict(views.images[:1] * 0, views.depth[:1] * 0).found.any()


@pytest.mark.parametrize(
    "launcher",
    [["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"], ["hydra/launcher=submitit_local"]],
)
def test_launchers_share_the_rendered_views_and_give_the_same_figures(launcher, cli):
    words = ["eval", "-m", "data=axle", "data.options.size=32", "model.K=32,64", "device=cpu"]
    words += ["data.options.pitches=[10,25]", "data.options.yaws=[-30,30]"]
    assert cli(*words, "out=plain")[0] == cli(*words, *launcher, "out=launched")[0] == 0
    plain, launched = (
        [float(r["pitch_mean"]) for r in rows(f"{f}/summary.csv")] for f in ("plain", "launched")
    )
    assert launched == pytest.approx(plain, abs=1e-3)


def records(file):
    """An offline run's records. Its file is a LevelDB log after a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, held = file.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if 32768 - place % 32768 < 7:
            place += 32768 - place % 32768
        _, length, kind = struct.unpack_from("<IHB", data, place)
        held, place = held + data[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):
            yield Record.FromString(held)
            held = b""


def test_wandb_records_a_run_for_each_job(cli, folder, monkeypatch, tmp_path):
    for name in ("DATA", "CACHE", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    monkeypatch.setattr("wandb.Table.MAX_ROWS", 10)
    monkeypatch.setattr("wandb.Table.MAX_ARTIFACT_ROWS", 40)
    printed = cli("eval", "-m", "data.path=duck", "model.K=1,32", "logger=wandb", "out=group")[1]
    assert printed.count("wandb sync") == 1
    failed, done = (
        {
            r.WhichOneof("record_type"): r
            for r in records(next(Path("group", row["folder"]).rglob("*.wandb")))
        }
        for row in rows("group/summary.csv")
    )
    assert (failed["exit"].exit.exit_code, done["exit"].exit.exit_code) == (1, 0)
    config = {item.key: json.loads(item.value_json) for item in done["run"].run.config.update}
    assert done["run"].run.run_group == "group" and config["model"]["K"] == 32
    logged = {
        item.key or item.nested_key[0]: item.value_json for item in done["history"].history.item
    }
    assert (
        json.loads(logged["count"]) == 54
        and {"predictions", "plots/Error distributions"} <= logged.keys()
    )
    counts = {tuple(item.nested_key): item.value_json for item in done["history"].history.item}
    assert [counts[table, "nrows"] for table in ("predictions", "predictions_2")] == ["40", "14"]
    (table,) = Path("group").rglob("predictions_2_*.table.json")
    assert {"yaw", "true_yaw", "found"} < set(json.loads(table.read_bytes())["columns"])
    assert done["artifact"].artifact.type == "model"


def test_the_dashboard_builds():
    pytest.importorskip("wandb_workspaces")
    from posetorch.app.dashboard import workspace

    sections = workspace("someone").sections
    assert [(s.name, len(s.panels)) for s in sections] == [("K", 6), ("beta", 6), ("channels", 6)]


@pytest.mark.parametrize("name", [file.stem for file in (ROOT / "conf/experiment").glob("*.yaml")])
def test_every_job_of_an_experiment_builds_its_model(name):
    from hydra.core.override_parser.overrides_parser import OverridesParser

    with initialize_config_module("posetorch.conf", version_base="1.3"):
        swept = compose(
            "config", [f"experiment={name}"], return_hydra_config=True
        ).hydra.sweeper.params
        for key, values in swept.items():
            for value in (
                OverridesParser.create().parse_override(f"{key}={values}").sweep_string_iterator()
            ):
                assert isinstance(
                    new_model(compose("config", [f"experiment={name}", f"{key}={value}"])),
                    pt.Estimator,
                )


def test_table_1_stands_beside_the_published_figures(cli):
    small = ["data.options.size=64", "data.options.train_side=5", "data.options.test_side=7"]
    status, printed, _ = cli(
        "eval",
        "experiment=table1",
        "model=localizer_paper",
        "data=part_b",
        "data.options.lamp=table",
        "+table1=gray,color_depth1",
        *small,
        "out=t",
    )
    gray, depth = rows("t/summary.csv")
    assert status == 0 and "stand in" in printed
    assert (gray["published_fail_percent"], depth["published_success_external_mean"]) == (
        "33",
        "1.9",
    )
    assert "Figure 2: an image" in Path("t", depth["folder"], "report.html").read_text("utf-8")


def test_a_users_own_estimator_and_channel(cli, folder, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    own = ["--config-dir", ROOT / "examples/conf", "data.path=duck"]
    assert cli("eval", "-m", *own, "model=nearest,redness", "out=s")[0] == 0
    assert [float(r["yaw_median"]) < 2 for r in rows("s/summary.csv")] == [False, True]
    for model, name in (("nearest", "NearestView"), ("redness", "Redness")):
        assert cli("fit", *own, f"model={model}")[0] == 0
        predict = ["predict", "weights=model.safetensors", "input=duck"]
        assert f"classes=[{name}]" in cli(*predict)[2]
        assert cli(*predict, f"classes=[my_parts.{name}]")[0] == 0
        assert abs(float(rows("predictions.csv")[8]["yaw"]) - 40) < 1
