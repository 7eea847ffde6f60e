"""Channels with weights, and training them through the likelihood."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from pytorch_lightning import Trainer
from test_commands import rows
from test_sweeps import records

import posetorch as pt
from posetorch.datasets import parts
from posetorch.features.channels import Learned
from posetorch.learning import ChannelModule

TINY = [
    *("model=localizer", "data=part_a", "data.options.size=64", "data.options.train_side=4"),
    *("data.options.test_side=2", "depth=none", "channels=color_learned", "device=cpu"),
]


class Mix(torch.nn.Module, pt.Channel):
    def __init__(self, planes=2):
        super().__init__()
        self.planes = planes
        self.layers = torch.nn.Sequential(torch.nn.Conv2d(3, planes, 1), torch.nn.Dropout())

    def forward(self, images, depth):
        return self.layers(images - 0.45)


@pytest.fixture(scope="module")
def views():
    return parts.part(name="a", size=64, train_side=4, test_side=2).with_depth(None)


@pytest.mark.parametrize("kind", [Mix, Learned])
def test_a_channels_weights_are_part_of_the_model(kind, views, tmp_path):
    channel, test = kind(), views.split("test")
    model = pt.Localizer(channels=["gray", channel]).fit(views.split("train"))
    assert list(model.parameters()) == list(channel.parameters())
    model.log_likelihood(test.images.double() / 255, test.poses).sum().backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in channel.parameters())

    before = model.log_likelihood(test, test.poses)
    with torch.no_grad():
        next(channel.parameters()).mul_(-1)
    assert not model.log_likelihood(test, test.poses).equal(before)
    want = model.fit(views.split("train")).predict(test)
    pt.PartSet({"a": model}).save(tmp_path / "set")
    model.save(tmp_path / "one")
    blank = pt.Localizer(channels=["gray", kind()])
    blank.load_state_dict(model.state_dict())
    for copy in (pt.load(tmp_path / "set", [Mix])["a"], pt.load(tmp_path / "one", [Mix]), blank):
        assert copy.predict(test).score.equal(want.score) and want.found.any()


def test_the_weights_move_with_the_model(turntable, device, tmp_path):
    model = pt.Bilinear(channels=[Mix()]).fit(turntable.split("train"))
    model.save(tmp_path / "m")
    moved = pt.load(tmp_path / "m", [Mix]).to(device)
    assert pt.evaluate(moved.predict(turntable), model.predict(turntable))["yaw_max"] < 0.01
    assert model.double().predict(turntable[:1]).yaw.dtype == torch.float64
    changed = type("Mix", (Mix,), {"__init__": lambda self, planes: Mix.__init__(self, 5)})
    with pytest.raises(pt.InputError, match="do not fit"):
        pt.load(tmp_path / "m", [changed])


def test_training_raises_the_truth_under_a_light_that_it_never_saw(views):
    test, quiet = views.split("test"), {"logger": False, "enable_checkpointing": False}
    model = pt.Localizer(channels=[Learned()])

    def margin():
        aside = test.poses.replace(x=test.poses.x + 0.5, roll=test.poses.roll + 2)
        return (model.log_likelihood(test, test.poses) - model.log_likelihood(test, aside)).mean()

    model.fit(views.split("train"))
    before, module = margin(), ChannelModule(model, views)
    Trainer(max_epochs=3, accelerator="cpu", enable_progress_bar=False, **quiet).fit(module)
    assert margin() > 1.5 * before > 0
    assert [{module.views.labels["light"][row] for row in fold} for fold in module.folds] == [
        *map(set, "012")
    ]


def test_resuming_and_two_processes_give_the_same_weights(cli, monkeypatch, tmp_path):
    for name in ("DATA", "CACHE", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    words = ["eval", *TINY, "learn.batch_size=16", "learn.checkpoints=kept"]
    assert cli(*words[:-1], "learn.epochs=2", "logger=wandb", "out=whole")[0] == 0
    logged = [r.history.item for r in records(next(Path("whole").rglob("*.wandb")))]
    losses = [float(i.value_json) for step in logged for i in step if "learn/loss" in str(i)]
    assert losses == pytest.approx([float(row["loss"]) for row in rows("whole/learning.csv")])
    assert len(losses) == 2 and Path("whole/figures/learning.pdf").exists()

    assert cli(*words, "learn.epochs=1", "out=half")[0] == 0
    (first,) = Path("kept").glob("*/*.ckpt")
    written = first.stat().st_mtime_ns
    assert cli(*words, "learn.epochs=2", "out=resumed")[0] == 0
    assert first.stat().st_mtime_ns == written
    assert rows("resumed/learning.csv") == rows("whole/learning.csv")

    shared = ["fit", *TINY, "learn.batch_size=8", "learn.epochs=2", "trainer.devices=2"]
    subprocess.run([sys.executable, "-m", "posetorch", *shared], check=True, timeout=300)
    whole, half, resumed, two = (
        torch.nn.utils.parameters_to_vector(pt.load(f"{folder}/model.safetensors").parameters())
        for folder in ("whole", "half", "resumed", ".")
    )
    assert resumed.equal(whole)
    assert (two - whole).norm() < (half - whole).norm() / 20


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("data.path=duck channels=color_learned", "model=localizer"),
        ("data.path=duck learn.epochs=3", "no channel has weights"),
        ("data.image=duck/images/000000.png channels=color_learned", "trained on views"),
    ],
)
def test_what_cannot_be_trained_is_refused(words, message, cli, folder):
    status, _, errors = cli("fit", *words.split())
    assert status == 2 and message in errors
