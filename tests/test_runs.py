"""What may go wrong around a run: changed inputs, W&B, SLURM, the disk and Ctrl-C."""

import errno
import os
import shutil
import signal
from pathlib import Path
from unittest.mock import Mock

import pytest
import trimesh
import wandb
from test_commands import composed, rows

import posetorch as pt
from posetorch.app.cache import cached
from posetorch.app.data import Data
from posetorch.app.provenance import fingerprints
from posetorch.app.tracking import choose_mode, log_run
from posetorch.datasets import parts
from posetorch.io.atomic import staged_folder


def test_resume_refuses_images_that_have_changed(cli, folder):
    data = folder.rename(folder.with_name("${duck}"))
    words = ["eval", "-m", f"data.path={data}", "model=bilinear_paper", "out=s"]
    assert cli(*words)[0] == 0
    summary = Path("s/summary.csv").read_bytes()
    shutil.copy(data / "images/000004.png", data / "images/000000.png")
    status, _, errors = cli(*words, "model.K=64", "resume=true")
    assert status == 2 and "${duck} has changed" in errors
    assert Path("s/summary.csv").read_bytes() == summary


def test_a_changed_mesh_is_rendered_again_and_the_cache_keeps_it(tmp_path):
    file = tmp_path / "part.stl"
    cfg = composed(f"data.mesh={file}", "data.count=2", "data.size=16")
    for length in (40, 90):
        trimesh.creation.box((length, 30, 20)).export(file)
        for _ in range(2):
            views = Data(cfg, "cpu", tmp_path, fingerprints(cfg)).rendered()
            assert views.mesh.vertices.max() == length / 2
    assert len(list(tmp_path.glob("*.safetensors"))) == 2


def test_cached_views_are_built_once(tmp_path):
    build = Mock(return_value=parts.sequence("a", 0, 2, size=16))
    first, second = (cached(tmp_path, "key", build) for _ in range(2))
    assert build.call_count == 1 and second.images.equal(first.images)


@pytest.fixture
def wandb_init(monkeypatch, tmp_path):
    """A mock of `wandb.init`, in a folder of its own with no W&B settings or login."""
    monkeypatch.setattr(wandb, "init", Mock())
    monkeypatch.chdir(tmp_path)
    for name in ("WANDB_MODE", "WANDB_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    wandb.teardown()  # It reads its settings once.
    yield wandb.init
    wandb.teardown()


@pytest.mark.parametrize(("mode", "started"), [("offline", ["offline"]), ("disabled", [])])
def test_the_users_wandb_mode_is_kept(mode, started, wandb_init, monkeypatch):
    monkeypatch.setattr("posetorch.app.tracking._can_log_in", lambda _: True)
    Path("wandb").mkdir()
    Path("wandb/settings").write_text(f"[default]\nmode = {mode}\n")
    log_run(composed("logger=wandb"), Path("run"), None, None)
    assert [call.kwargs["mode"] for call in wandb_init.call_args_list] == started


def test_wandb_goes_online_only_with_a_login(wandb_init):
    assert choose_mode() == "offline"
    Path("NETRC").write_text("machine api.wandb.ai login user password none")
    assert choose_mode() == "online"


def test_a_wandb_error_spares_the_sweep(cli, folder, wandb_init):
    wandb_init.side_effect = RuntimeError("the service died")
    status, printed, _ = cli("eval", "-m", "data.path=duck", "logger=wandb", "out=s")
    assert status == 0 and "the service died" in printed
    assert [row["status"] for row in rows("s/summary.csv")] == ["done"]


def test_an_independent_slurm_task_saves(cli, folder, monkeypatch):
    for name, value in (("PROCID", "3"), ("NTASKS", "4"), ("LOCALID", "3"), ("JOB_NAME", "j")):
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert "saved as" in cli("fit", "data.path=duck")[1]
    assert pt.load("model.safetensors").is_fitted


def test_an_empty_folder_is_filled_in_place(tmp_path):
    """A mount point cannot be replaced, nor can a file be renamed into it."""
    (tmp_path / "lost+found").mkdir()
    inode = tmp_path.stat().st_ino
    with pytest.raises(ZeroDivisionError), staged_folder(tmp_path) as draft:
        (draft / "half").write_text(f"{1 / 0}")
    with staged_folder(tmp_path) as draft:
        assert draft.parent == tmp_path
        (draft / "whole").touch()
    assert tmp_path.stat().st_ino == inode
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["lost+found", "whole"]


def test_ctrl_c_during_a_fit(cli, folder, monkeypatch):
    monkeypatch.setattr(pt.Bilinear, "reduce", Mock(side_effect=KeyboardInterrupt))
    handler = signal.getsignal(signal.SIGINT)
    status, _, errors = cli("fit", "data.path=duck")
    assert (status, errors) == (130, "posetorch: interrupted\n")
    assert signal.getsignal(signal.SIGINT) == handler


@pytest.mark.parametrize(
    ("words", "writer"),
    [("fit", "pathlib.Path.write_bytes"), ("eval -m", "omegaconf.OmegaConf.save")],
)
def test_a_full_disk_is_one_line(words, writer, cli, folder, monkeypatch):
    monkeypatch.setattr(writer, Mock(side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))))
    status, _, errors = cli(*words.split(), "data.path=duck", "out=full")
    assert status == 2 and errors.count("\n") == 1 and os.strerror(errno.ENOSPC) in errors
