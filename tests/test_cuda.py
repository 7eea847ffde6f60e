"""CUDA graphs, which only a GPU can replay."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from test_cad import shots
from test_devices import assert_near
from test_picture import scene, taught

import posetorch as pt
from posetorch.core import constants
from posetorch.core.graphs import REPLAY_ONLY, Graphs
from posetorch.datasets import parts, scenes, tabletop

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def twins(model):
    """Two copies on the GPU: an eager one, and one that replays."""
    eager, replaying = (copy.deepcopy(model).to("cuda") for _ in range(2))
    replaying.compile(**REPLAY_ONLY)
    return eager, replaying


def assert_replayed(model, calls):
    """Each of the `calls`, twice over, gives what it does eagerly, and no result changes later."""
    eager, replaying = twins(model)
    results = [call(replaying) for call in 2 * calls]
    for got, call in zip(results, 2 * calls, strict=True):
        want = call(eager)
        assert want.found.any() and torch.equal(got.found, want.found)
        assert_near(got[got.found].to("cpu"), want[want.found].to("cpu"))


def test_a_replay_runs_no_python_and_outlives_the_cache_of_constants():
    graphs, calls = Graphs(REPLAY_ONLY), []

    def scaled(x):
        calls.append(x)
        return {"y": x * constants.like(x, 2, 3)}

    results = [graphs(scaled, torch.full((2,), n, device="cuda"))["y"] for n in (1.0, 2.0)]
    calls.clear(), constants._held.cache_clear(), gc.collect()
    litter = [torch.full((2,), 9.0, device="cuda") for _ in range(4096)]
    results.append(graphs(scaled, litter[0])["y"])
    assert [result.tolist() for result in results] == [[2, 3], [4, 6], [18, 27]] and not calls


def test_plain_hidden_and_boxed_frames(part, localizer):
    plain = part("a").split("test")[:3]
    views = parts.sequence("a", 3, 3, background=scenes.clutter(9, (256, 256)))[:6]
    hidden = scenes.occluded(views, scenes.clutter(6, (256, 256), seed=1), 0.2)
    boxes = torch.stack([plain.poses.x - 60, plain.poses.y - 60, *[torch.full((3,), 120)] * 2]).T
    calls = [lambda m, v=v: m.predict(v) for v in (plain[0], plain[1], hidden[:3], hidden[3:])]
    calls += [lambda m: m.predict(plain, boxes=boxes), lambda m: m.detect(hidden[0])]
    assert_replayed(localizer("a"), calls)


@pytest.mark.parametrize("ranged", [False, True])
def test_a_mesh(figurine, ranged):
    (mesh, model), truths = figurine(1), tabletop.random_transforms(3, (430, 650), 0)
    images, depth = shots(mesh, truths, clutter=0.3)
    frames = [(image, z if ranged else None) for image, z in zip(images, depth, strict=True)]
    calls = [lambda m, f=f: m.predict(*f) for f in frames]
    calls += [lambda m: m.detect(*frames[0])]
    calls += [lambda m: m.refine_poses(frames[0][0], pt.Poses(matrix=truths[:1]), frames[0][1])]
    assert_replayed(model, calls)
    trackers = [pt.Tracker(one, counts=1) for one in twins(model)]
    for _ in range(5):
        assert_near(*(tracker.step(*frames[0]).to("cpu") for tracker in trackers))


def test_one_picture():
    shown, model = taught("stamping", masked=True)
    assert_replayed(model, [lambda m: m.detect(scene(shown))])


def test_crops(bilinear, off_grid):
    assert_replayed(bilinear, [lambda m, i=i: m.predict(off_grid[i : i + 4]) for i in (0, 4, 8)])


@pytest.mark.parametrize("streams", [False, True])
def test_threads_get_their_own_frames_poses(part, localizer, streams):
    (eager, replaying), views = twins(localizer("a")), part("a").split("test")

    def predict(rows):
        with torch.cuda.stream(torch.cuda.Stream() if streams else None):
            return [replaying.predict(views[row]).to("cpu") for row in rows]

    with ThreadPoolExecutor(3) as pool:
        runs = pool.map(predict, [range(start, start + 8) for start in (0, 8, 16)])
    got = pt.Poses.cat([poses for run in runs for poses in run])
    assert_near(got, eager.predict(views[:24]).to("cpu"))


def test_memory_is_shared_between_graphs_and_given_back(part, localizer):
    def reserved():
        gc.collect(), torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    def replaying():
        model = twins(localizer("a"))[1]
        for _ in range(3):
            model.predict(part("a").split("test")[:8])
        return model

    replaying()  # The libraries keep what they set up.
    before, models = reserved(), [replaying()]
    one = reserved() - before
    models += [replaying() for _ in range(3)]
    assert reserved() - before < 3 * one
    models.clear()
    assert reserved() - before < one / 4
