import os
from contextlib import nullcontext
from functools import cache

import pytest
import standin
import torch

import posetorch as pt
from posetorch.app.cli import main
from posetorch.datasets import axle, parts, tabletop

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
if "PYTEST_XDIST_WORKER" in os.environ:  # Each worker has one core, as have its subprocesses.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


DEVICES = ["cpu", "standin", *["cuda"] * torch.cuda.is_available()]


@pytest.fixture(params=DEVICES)
def device(request):
    """The CPU, a stand-in that is as strict as CUDA, and CUDA where there is one."""
    with standin.device() if request.param == "standin" else nullcontext():
        yield request.param


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def axle_views():
    """The paper's 24 x 35 views, at half size."""
    return axle.axle(size=120)


@pytest.fixture(scope="session")
def off_grid():
    return axle.axle_at(*axle.random_poses(120), size=120)


@pytest.fixture(scope="session")
def bilinear(axle_views):
    return pt.Bilinear().fit(axle_views.split("train"))


@pytest.fixture(scope="session")
def part():
    """A built-in part by name: 300 training views and 25 test views."""
    return cache(lambda name: parts.part(name=name, train_side=10, test_side=5))


@pytest.fixture(scope="session")
def localizer(part):
    """The default localiser of a built-in part, by name."""
    return cache(lambda name: pt.Localizer().fit(part(name).split("train")))


@pytest.fixture(scope="session")
def figurine():
    """By its seed, a smooth part's mesh, and a model that was taught its shape but no colour."""

    def taught(seed):
        mesh = tabletop.figurine(seed)
        plain = pt.Mesh(mesh.vertices, mesh.faces, closed=True)
        return mesh, pt.Localizer.from_mesh(plain, tabletop.CAMERA, distance=(400, 700), count=600)

    return cache(taught)


@pytest.fixture(scope="session")
def turntable():
    """72 colour views of part (a) from all around, 18 of them to train on."""
    yaw = torch.arange(0.0, 360, 5)
    rotation = pt.Poses(pitch=20, yaw=yaw).rotation
    seen = pt.render.render(parts.part_mesh("a"), rotation, size=64, scale=0.45, background=0.1)
    return pt.Views(seen.images, yaw=yaw, split=["test" if v % 20 else "train" for v in yaw])


@pytest.fixture
def folder(turntable, tmp_path):
    turntable.write(tmp_path / "duck")
    return tmp_path / "duck"


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Run a command in a scratch folder; gives its exit status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        status = 0
        try:
            main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run
