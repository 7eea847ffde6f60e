"""What a GPU is asked to do, compiled graphs, and callers who lower the precision."""

import copy
from dataclasses import replace

import pytest
import standin
import torch

import posetorch as pt
from posetorch.datasets import parts, scenes, tabletop
from posetorch.datasets.varied import VariedPart

real_devices = pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])


def assert_near(got, want, within=0.05):
    errors = pt.evaluate(got, want)
    assert errors["found_percent"] == 100
    assert max(errors.get("translation_max", 0), errors["rotation_max"]) < within


@pytest.fixture(scope="module")
def hidden():
    views = parts.sequence("a", 3, 3, background=scenes.clutter(9, (256, 256)))[:8]
    return scenes.occluded(views, scenes.clutter(8, (256, 256), seed=1), 0.3)


def counted(model, views):
    """The launches and the waits of a prediction after the first, whose poses are the CPU's."""
    with standin.device() as count:
        moved = copy.deepcopy(model).to("standin")
        given = (views.images.to("standin"), views.depth.to("standin"))
        moved.predict(*given)
        count.reset()
        poses = moved.predict(*given)
        counts = count.launches, count.waits
        assert_near(poses.to("cpu"), model.predict(views))
    return counts


def test_launches_and_waits(part, localizer, hidden):
    for views, most in ((part("a").split("test")[7], 500), (hidden[:1], 2000), (hidden, 2400)):
        launches, waits = counted(localizer("a"), views)
        assert launches <= most and waits <= 4


def test_noise_and_highlights_cost_no_more_launches():
    part = VariedPart.of(24)
    launches, waits = counted(pt.Localizer().fit(part.train(12)), part.test(2)[:1])
    assert launches <= 500 and waits <= 4


def test_each_schedule_is_one_graph_that_serves_other_frames(localizer, hidden):
    graphs = []

    def recording(graph, _):
        graphs.append(graph)
        return graph.forward

    model = copy.deepcopy(localizer("a"))
    model.compile(backend=recording)
    for row in range(3):
        assert_near(model.predict(hidden[row]), localizer("a").predict(hidden[row]), 1e-3)
    assert len(graphs) == 3  # The pyramid, the quick schedule and the thorough one.
    assert_near(model.detect(hidden[0]), localizer("a").detect(hidden[0]), 1e-3)
    assert len(graphs) == 4


def test_a_compiled_model_follows_a_new_fit_and_survives_a_copy(part, localizer):
    model, view = copy.deepcopy(localizer("a")), part("b").split("test")[3]
    model.compile(backend="eager")
    model.predict(part("a").split("test")[3])
    model.load_state_dict(localizer("b").state_dict())
    assert_near(copy.deepcopy(model).predict(view), localizer("b").predict(view), 1e-3)
    assert_near(model.predict(view), localizer("b").predict(view), 1e-3)


@real_devices
def test_compiled_kernels_give_the_eager_poses(part, localizer, device):
    model, test = copy.deepcopy(localizer("a")).to(device), part("a").split("test")
    model.compile()
    results = [model.predict(test[row]) for row in range(4)]
    assert_near(pt.Poses.cat(results).to("cpu"), localizer("a").predict(test[:4]), 0.01)


@real_devices
def test_a_compiled_bilinear_gives_the_eager_poses(bilinear, off_grid, device):
    model = copy.deepcopy(bilinear).to(device)
    model.compile(mode="reduce-overhead")
    torch.set_float32_matmul_precision("medium")
    try:
        results = [model.predict(off_grid[start : start + 8]) for start in (0, 8, 16)]
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_near(pt.Poses.cat(results).to("cpu"), bilinear.predict(off_grid[:24]), 0.01)


@real_devices
@pytest.mark.parametrize("make", [pt.Localizer, pt.Bilinear])
def test_autocast_and_low_matmul_precision_change_nothing(make, part, turntable, device):
    views = part("a") if make is pt.Localizer else turntable
    train, test = views.split("train"), views.split("test")[:4]
    want = make().to(device).fit(train).predict(test)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device, dtype=torch.bfloat16):
            got = make().to(device).fit(train).predict(test)
            rotation = got.rotation
            assert torch.is_autocast_enabled(device)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(got.columns, want.columns, atol=1e-4, rtol=0)
    torch.testing.assert_close(rotation, want.rotation)


@pytest.mark.parametrize("lower", ["half", "bfloat16"])
def test_half_precision_is_refused_and_nothing_is_lost(lower, part, localizer):
    model, view = copy.deepcopy(localizer("a")), part("a").split("test")[3]
    with pytest.raises(pt.InputError, match="float32 or float64"):
        getattr(model, lower)()
    assert torch.equal(model.predict(view).x, localizer("a").predict(view).x)


def test_a_compiled_mesh_model_tracks_as_an_eager_one(figurine):
    (mesh, eager), truth = figurine(1), tabletop.random_transforms(1, (500, 520), 0)
    frame = tabletop.photograph([mesh], truth, tabletop.Conditions(clutter=0.05), 0)
    model = copy.deepcopy(eager)
    tuning = model.state.tuning
    brief = replace(model.state, tuning=replace(tuning, given=tuning.meshed_followed))
    model.remember(brief)
    trackers = [pt.Tracker(one, counts=1) for one in (model, copy.deepcopy(model))]
    model.compile(backend=lambda graph, _: graph.forward)
    for tracker in trackers:
        tracker.start(pt.Poses(matrix=truth))
    assert_near(*(tracker.step(*frame) for tracker in trackers), 1e-2)
