"""Flat parts that are taught by one picture."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image

import posetorch as pt
from posetorch.datasets import flat
from posetorch.geometry.rotations import in_plane, wrap
from posetorch.localizer.search import Search

SIZE = (64, 80)
POSES = [(70.3, 75.6, 31.0), (200.7, 80.2, -112.5), (130.1, 190.9, 178.0)]


@cache
def taught(kind, masked=False, **options):
    shown = flat.part(kind, SIZE)
    return shown, pt.Localizer.from_image(flat.template(shown, masked), **options)


def scene(shown, poses=POSES, size=(260, 280), clutter=0, **photo):
    table = flat.backdrop(size, 3, clutter)
    for pose in poses:
        table = flat.laid(table, shown, *pose)
    return flat.photographed(table, 7, **photo)


def assert_at(poses, true, pixels=0.05, degrees=0.05):
    """Each of the `true` poses has one row, and there is no other."""
    true = torch.tensor(true)
    assert len(poses) == len(true) and poses.found.all()
    away, row = (torch.stack([poses.x, poses.y], dim=1) - true[:, None, :2]).norm(dim=2).min(dim=1)
    assert away.max() < pixels
    assert wrap(poses.roll[row] - true[:, 2]).abs().max() < degrees
    return poses[row]


@pytest.mark.parametrize("kind", ["stamping", "label", "texture", "board"])
def test_rotations_are_found_to_a_twentieth_of_a_pixel_and_a_degree(kind):
    shown, model = taught(kind)
    assert_at(model.detect(scene(shown)), POSES)
    assert_at(model.predict(scene(shown, POSES[1:2])), POSES[1:2])


@pytest.mark.parametrize(
    ("wear", "photo"),
    [
        ({}, {"blur": 1.5}),
        ({}, {"contrast": 0.2}),
        ({}, {"noise": 0.05}),
        ({"hidden": 0.25}, {}),
        ({"stained": 0.3}, {}),
    ],
)
def test_troubles_in_clutter(wear, photo):
    shown, model = taught("board")
    image = scene(flat.Wear(**wear).of(shown, 0), clutter=40, **photo)
    assert_at(model.detect(image), POSES, 0.5, 0.5)


def test_inverted_contrast_is_found_only_if_asked_for():
    shown, model = taught("board")
    assert len(model.detect(scene(shown, contrast=-1))) == 0
    for contrast in (1, -1):
        assert_at(taught("board", inverted=True)[1].detect(scene(shown, contrast=contrast)), POSES)


@pytest.mark.parametrize("kind", ["stamping", "label", "texture"])
def test_absent_mirrored_and_other_parts_are_not_found(kind):
    shown, model = taught(kind)
    others = [scene(other) for other in (shown.flip(2), flat.part(kind, SIZE, 1))]
    images = torch.stack([*others, scene(shown, [], clutter=60), torch.zeros_like(others[0])])
    assert len(model.detect(images)) == 0
    assert model.predict(images).status == ["low score"] * 4


def test_a_masked_part_is_found_before_any_backdrop():
    shown, model = taught("stamping", masked=True)
    for gray in (0.0, 0.5, 1.0):
        image = flat.laid(torch.full((1, 160, 160), gray), shown, *POSES[0])
        assert_at(model.detect(flat.photographed(image)), POSES[:1], 0.1, 0.1)


def test_what_a_mask_hides_is_not_learnt():
    shown, mask = flat.part("texture", SIZE), flat.part("stamping", SIZE)[1] > 0.5
    models = [pt.Localizer.from_image(shown[0].where(mask, gray), mask=mask) for gray in (0, 1)]
    first, second = (model.detect(scene(shown)) for model in models)
    torch.testing.assert_close(first.x, second.x, atol=0.01, rtol=0)
    assert_at(first, POSES, 0.3, 0.3)


def test_a_gear_is_told_by_its_keyway():
    shown = flat.part("gear", (80, 80))
    assert_at(pt.Localizer.from_image(flat.template(shown)).detect(scene(shown)), POSES)


def test_a_box_and_an_origin_are_in_the_pictures_pixels():
    shown = flat.part("board", SIZE)
    photo, box = scene(shown, [(139.5, 91.5, 0)], clutter=40), (100, 60, 80, 64)
    assert_at(pt.Localizer.from_image(photo, box=box).detect(scene(shown)), POSES)
    model = pt.Localizer().teach_image(photo, None, box, (109.5, 101.5))
    arms = in_plane(torch.tensor(POSES)[:, 2]) @ torch.tensor([-30.0, 10.0])
    moved = torch.tensor(POSES) + torch.nn.functional.pad(arms, (0, 1))
    assert_at(model.detect(scene(shown)), moved.tolist())


def test_a_single_view_is_fitted_with_its_labels():
    shown = flat.part("stamping", SIZE)
    views = pt.Views(scene(shown, [(90, 120, 40, 1.25)]), x=90, y=120, roll=40, scale=1.25)
    assert_at(pt.Localizer().fit(views).detect(scene(shown)), POSES, 0.1, 0.1)


def test_scales_are_searched_and_reported():
    shown, model = taught("board", scales=(0.7, 1.4))
    true = [(*pose, scale) for pose, scale in zip(POSES, (0.75, 1.12, 1.3), strict=True)]
    poses = assert_at(model.detect(scene(shown, true)), true, 0.1, 0.1)
    torch.testing.assert_close(poses.scale, torch.tensor(true)[:, 3], atol=0.005, rtol=0)


@pytest.mark.parametrize(
    ("size", "pixels", "degrees"),
    [((14, 16), 0.2, 1), ((16, 240), 0.1, 0.05), ((700, 900), 0.05, 0.05)],
)
def test_tiny_long_and_large_parts(size, pixels, degrees):
    shown, side = flat.part("texture", size), int(np.hypot(*size)) + 40
    true = [(side / 2 + 3.3, side / 2 - 1.6, 57.0)]
    model = pt.Localizer.from_image(flat.template(shown))
    assert_at(model.detect(scene(shown, true, (side, side))), true, pixels, degrees)


def test_a_long_tapered_part_is_placed_along_its_length():
    shown, true = flat.part("stamping", (30, 300), 1000), [(184.0, 185.5, 82.7)]
    model = pt.Localizer.from_image(flat.template(shown))
    assert_at(model.detect(scene(shown, true, (370, 370))), true, 0.1)


def test_sixteen_bits_and_colour(tmp_path):
    shown = flat.part("board", SIZE, color=True)
    gray = (0.299 * shown[0] + 0.587 * shown[1] + 0.114 * shown[2])[None]
    grays = scene(torch.cat([gray, shown[3:]]))
    Image.fromarray((4095 * gray[0].numpy()).astype(np.uint16)).save(tmp_path / "dim.png")
    assert_at(pt.Localizer.from_image(tmp_path / "dim.png").detect(grays), POSES)
    model = pt.Localizer.from_image(flat.template(shown))
    assert_at(model.detect(scene(shown)), POSES)
    assert_at(model.detect(grays), POSES)
    assert_at(model.detect(grays / (16 * 255)), POSES)  # 12 bits in a 16-bit file.


def test_every_one_of_many_instances_is_found_or_as_many_as_counts():
    shown = flat.part("board", (32, 40), 2)
    true = [(30.2 + 55 * (i % 12), 30.7 + 55 * (i // 12), 37.0 * i % 360) for i in range(120)]
    model, image = pt.Localizer.from_image(flat.template(shown)), scene(shown, true, (560, 670))
    assert_at(model.detect(image), true, 0.2, 0.5)
    assert len(model.detect(image, counts=17)) == 17


def test_a_round_that_reaches_the_clutter_is_the_last(monkeypatch):
    (shown, model), rounds, attempt = taught("board"), [], Search.attempt
    monkeypatch.setattr(Search, "attempt", lambda *given: rounds.append(1) or attempt(*given))
    assert_at(model.detect(scene(shown, POSES[:1], clutter=30)), POSES[:1], 0.2, 0.2)
    assert len(rounds) == 1


def test_overlap_decides_whether_a_covered_instance_is_reported():
    shown, model = taught("texture")
    true = [(100.0, 100.0, 0.0), (160.0, 103.0, 0.0)]
    assert_at(model.detect(scene(shown, true)), true, 0.3, 0.3)
    assert_at(model.detect(scene(shown, true), overlap=0.1), true[1:], 0.3, 0.3)


def test_narrow_rolls_find_only_those_and_correlate_less():
    shown, wide = taught("texture")
    model = copy.deepcopy(wide)
    model.rolls = (20, 40)
    assert_at(model.detect(scene(shown)), POSES[:1])
    assert len(model.state.templates.kernels) <= len(wide.state.templates.kernels) / 2


def test_a_saved_model_gives_the_same_poses_on_each_device(device, tmp_path):
    shown, model = taught("stamping", masked=True)
    model.save(tmp_path / "part.safetensors")
    got = pt.load(tmp_path / "part.safetensors").to(device).detect(scene(shown).to(device))
    want = model.detect(scene(shown))
    assert_at(got.to("cpu"), torch.stack([want.x, want.y, want.roll], dim=1).tolist(), 0.01, 0.01)


def test_boxed_refined_and_tracked_poses_are_the_same():
    shown, model = taught("board")
    image, (x, y, roll) = scene(shown), POSES[0]
    assert_at(model.predict(image, boxes=[[x - 50, y - 50, 100, 100]]), POSES[:1])
    assert_at(model.refine_poses(image, pt.Poses(x=x + 3, y=y - 2, roll=roll + 4)), POSES[:1])
    tracker = pt.Tracker(model)
    for frame in range(3):
        true = [(x + 3 * frame, y, roll + 2 * frame)]
        assert_at(tracker.step(scene(shown, true)), true)


def test_the_likelihood_peaks_at_the_pose():
    shown, model = taught("board")
    x = torch.tensor([-1.0, 0, 1], requires_grad=True)
    poses = pt.Poses(x=POSES[0][0] + x, y=POSES[0][1], roll=POSES[0][2])
    values = model.log_likelihood(scene(shown).expand(3, -1, -1, -1), poses)
    values.sum().backward()
    assert values.argmax() == 1 and x.grad[0] > 0 > x.grad[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image": torch.full(SIZE, 0.4)}, "blank"),
        ({"image": torch.full((4, *SIZE), 1.0)}, "blank"),
        ({"image": flat.photographed(torch.full(SIZE, 0.4))}, "blank but for noise"),
        ({"image": torch.rand(4, 4)}, "at least 36 pixels"),
        ({"image": torch.rand(2, 1, *SIZE)}, "one picture, got 2"),
        ({"mask": torch.zeros(SIZE)}, "check the picture, and its mask"),
        ({"mask": torch.ones(9, 9)}, "its mask is 9 x 9"),
        ({"box": (50, 0, 40, 40)}, "reach beyond"),
        ({"origin": (1, 2, 3)}, "origin: expected"),
        ({"channels": "edges"}, "either gray or color"),
        ({"L": 21}, "L: applies to several views"),
        ({"cell": 40}, "do not suit"),
    ],
)
def test_bad_pictures_and_options_are_refused(options, message):
    with pytest.raises(pt.InputError, match=message):
        pt.Localizer.from_image(**{"image": flat.part("board", SIZE)[0]} | options)
