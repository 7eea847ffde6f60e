"""Several parts and instances in one frame, and following them through a film."""

import copy
import gc

import pytest
import torch

import posetorch as pt
from posetorch.datasets import parts, scenes, tabletop
from posetorch.datasets.tabletop import CAMERA, Conditions
from posetorch.geometry import perspective, rotations
from posetorch.localizer.instances import Instances
from posetorch.localizer.watch import Watch
from posetorch.render import render
from posetorch.render.shapes import lathe


def placed(*rows):
    """(n, 4, 4) from rows of a rotation vector and a position."""
    rows = torch.tensor(rows).float()
    return perspective.transform(rotations.from_vector(rows[:, :3]), rows[:, 3:])


def near(poses, truths, mm=25):
    """(m, n) whether each pose is each of the `truths`."""
    turns = rotations.geodesic(poses.matrix[:, None, :3, :3], truths[:, :3, :3])
    return (turns < 8) & (torch.cdist(poses.matrix[:, :3, 3], truths[:, :3, 3]) < mm)


@pytest.fixture(scope="module")
def table(figurine):
    """Two parts, and a frame with two of the first, which touch, and one of the second."""
    (first, one), (second, other) = figurine(1), figurine(2)
    truths = placed((20, 40, 0, -95, -25, 540), (90, 0, 60, -40, 20, 500), (0, 70, 30, 105, 0, 520))
    frame = tabletop.photograph([first, first, second], truths, Conditions(clutter=0.3), 0)
    return pt.PartSet({"one": one, "other": other}), truths, frame


def test_each_instance_is_found_once_as_its_own_part(table, device):
    both, truths, frame = table
    poses = copy.deepcopy(both).to(device).detect(*frame).to("cpu")
    matches = near(poses, truths, 5)
    assert matches.sum(dim=0).tolist() == [1, 1, 1] and len(poses) == 3
    assert [both.names[poses.part[row]] for row in matches.T.nonzero()[:, 1]] == [
        "one",
        "one",
        "other",
    ]


def test_counts_and_one_object_under_two_names(table, figurine):
    both, truths, frame = table
    assert both.detect(*frame, counts={"one": 1, "other": 0}).part.tolist() == [0]
    twins = pt.PartSet({"a": both["other"], "b": both["other"]})
    assert near(twins.detect(*frame, counts=1), truths).tolist() == [[False, False, True]]
    guessing = copy.deepcopy(both["other"])
    guessing.min_score = 0
    assert len(guessing.detect(*frame, counts=3)) == 3
    with pytest.raises(pt.InputError, match="third"):
        both.detect(*frame, counts={"third": 1})


def test_one_file_holds_the_set_and_a_part_is_added_alone(table, localizer, tmp_path):
    both, _, (image, _) = table
    both.save(tmp_path / "set")
    loaded = pt.load(tmp_path / "set")
    want = both.detect(image, counts=1)
    assert len(want) == 2 and torch.equal(loaded.detect(image, counts=1).matrix, want.matrix)
    loaded.add("a/b.c", localizer("a"))
    assert loaded.names == ["one", "other", "a/b.c"]
    for name, model in (("one", localizer("a")), ("blank", pt.Localizer())):
        with pytest.raises(pt.InputError, match=name):
            loaded.add(name, model)


def film(meshes, truths, clutter=0.4):
    """Frames (n, 3, H, W) before one background, of `meshes` at `truths` (n, m, 4, 4)."""
    frames = (scenes.clutter(1, (240, 320)) * clutter / 255 + 0.3).expand(len(truths), -1, -1, -1)
    for mesh, poses in zip(meshes, truths.unbind(dim=1), strict=True):
        looks = {"size": (240, 320), "camera": CAMERA, "background": frames}
        frames = render(mesh, poses[:, :3, :3], poses[:, :3, 3], **looks).images / 255
    return frames


def test_a_part_is_followed_lost_and_found_again(figurine, device):
    mesh, model = figurine(1)
    away = range(6, 8)
    rows = [(20 + 3 * t, 4 * t, 0, -60 + 12 * t + 900 * (t in away), 0, 520) for t in range(10)]
    truths, tracker = placed(*rows), pt.Tracker(copy.deepcopy(model).to(device), counts=1)
    for index, frame in enumerate(film([mesh], truths[:, None])):
        poses = tracker.step(frame).to("cpu")
        assert poses.track_id.tolist() == [0] and poses.found.tolist() == [index not in away]
        assert near(poses, truths[index, None]).item() == (index not in away)


def test_a_new_part_gets_a_new_id_and_a_still_scene_is_not_searched(table, figurine, monkeypatch):
    rows = [
        [(20, 40, 2 * t, -80, 3 * t, 540), (0, 70, 30, 90 + 900 * (t < 6), 0, 520)]
        for t in range(9)
    ]
    truths, tracker = torch.stack([placed(*row) for row in rows]), pt.Tracker(table[0])
    searches, search = [], tracker._search
    monkeypatch.setattr(tracker, "_search", lambda *given: searches.append(search(*given)))
    for index, frame in enumerate(film([figurine(1)[0], figurine(2)[0]], truths, 0)):
        poses, count = tracker.step(frame), 1 + (index >= 6)
        assert poses.track_id.tolist() == poses.part.tolist() == list(range(count))
        assert near(poses, truths[index]).diag().all() and len(searches) == count


def test_a_doubtful_track_gives_way_to_the_part(figurine):
    (mesh, model), other = figurine(1), figurine(2)[0]
    truths = torch.stack(
        [placed((0, 70, 30, 90, 0, 520), (20, 40, 0, -80, 6 * t, 540)) for t in range(2)]
    )
    frames, model = film([other, mesh], truths, 0), copy.deepcopy(model)
    model.min_score = 1e-4
    tracker = pt.Tracker(model, counts=1)
    assert tracker.step(film([other], truths[:1, :1], 0)).found.all()
    poses = [tracker.step(frame) for frame in frames][-1]
    assert near(poses, truths[1]).tolist() == [[False, True]]


def test_a_look_alike_in_the_scenery_does_not_take_the_place_of_a_part_that_left(figurine):
    (mesh, model), other = figurine(1), figurine(2)[0]
    rows = [[(0, 70, 30, 90, 0, 520), (20, 40, 0, -80 - 900 * (t > 1), 0, 540)] for t in range(3)]
    frames = film([other, mesh], torch.stack([placed(*row) for row in rows]), 0)
    model = copy.deepcopy(model)
    model.min_score = 0
    model.min_score = float(model.predict(frames[2]).score) / 2
    assert pt.Tracker(model, counts=1).step(frames[2]).found.all()
    tracker = pt.Tracker(model, counts=1)
    assert [tracker.step(frame).found.item() for frame in frames] == [True, True, False]


def test_a_printed_can_is_followed_as_it_spins_in_place():
    profile = [(-40, 0), *((x, 30) for x in range(-40, 41, 4)), (40, 0)]
    mesh = lathe(profile, 0.7, 64)
    waves = torch.tensor([[0.11, 0.02, -0.07], [0.09, -0.13, 0.05], [0.03, 0.1, 0.14]])
    mesh = mesh.replace(colors=0.5 + 0.4 * (mesh.vertices @ waves).sin())
    model = pt.Localizer.from_mesh(mesh, CAMERA, distance=520, count=500)
    truths = placed(*[(0, 30, 20, 0, 0, 520)] * 14)
    truths[:, :3, :3] @= rotations.about("x", 12 * (torch.arange(14) / 2.5).cos())
    tracker, errors = pt.Tracker(model, counts=1), []
    tracker.start(pt.Poses(matrix=truths[:1]))
    for frame, truth in zip(film([mesh], truths[:, None]), truths, strict=True):
        errors.append(rotations.geodesic(tracker.step(frame).matrix[0, :3, :3], truth[:3, :3]))
    assert model.state.shape.spins is not None and max(errors) < 2


def test_only_what_changed_is_searched_again_but_not_for_ever():
    before = scenes.clutter(1, (240, 320)) / 255
    watch, nothing = Watch(), Instances((240, 320), 0.5, [1])
    after = before.clone()
    after[..., 40:60, 200:230] = 1 - after[..., 40:60, 200:230].round()
    before, after = (next(pt.Views(image).batches()) for image in (before, after))
    watch.searched(before, nothing, False)
    assert watch.still(before, nothing) is None
    nothing.skip(watch.still(after, nothing))
    closed = nothing.closed(0.5)  # In blocks of 2 pixels.
    assert not closed[20:30, 100:115].any() and closed.mean() > 0.9
    assert [watch.still(after, nothing) is None for _ in range(3)] == [False, False, True]


def test_a_symmetric_part_does_not_jump():
    mesh = lathe([(-40, 0), (-40, 30), (-10, 30), (-10, 14), (40, 14), (40, 0)], 0.9, 48)
    model = pt.Localizer.from_mesh(mesh, CAMERA, distance=(450, 600), count=500)
    truths = placed(*[(50, 20, 3 * t, 10 * t + 900 * (t == 4), 0, 520) for t in range(7)])
    tracker = pt.Tracker(model)
    tracker.start(pt.Poses(matrix=truths[:1]))
    for index, frame in enumerate(film([mesh], truths[:, None], 0)):  # A disc would be its end.
        assert near(tracker.step(frame), truths[index, None]).tolist() == [[index != 4]]


def test_without_a_camera_and_with_flat_memory(localizer):
    view, tracker = parts.sequence("a", 3, 2)[1], pt.Tracker(localizer("a"))

    def tensors_after(frames):
        for shift in range(frames):
            poses = tracker.step(view.images.roll(shift % 7, dims=3))
            assert (poses.x - view.poses.x).item() == pytest.approx(shift % 7, abs=0.3)
        gc.collect()
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    assert tensors_after(14) >= tensors_after(28)
    with pytest.raises(pt.InputError, match="one frame at a time"):
        tracker.step(view.images.repeat(2, 1, 1, 1))
