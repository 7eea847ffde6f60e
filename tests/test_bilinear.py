"""Ou's algorithms against independent versions, and the estimators built on them."""

import copy

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import interpolate, pad

import posetorch as pt
from posetorch import functional
from posetorch.datasets import axle, parts, scenes


def figures(model, views):
    return pt.evaluate(model.predict(views), views.poses)


def test_projection_rows_are_seeded_unit_gaussians():
    rows = functional.random_projection(64, 500, seed=3)
    torch.testing.assert_close(rows.norm(dim=1), torch.ones(64))
    assert torch.equal(rows, functional.random_projection(64, 500, seed=3))
    assert (rows**4).mean() / (rows**2).mean() ** 2 == pytest.approx(3, abs=0.15)


def test_algorithm_1_reaches_tensorlys_residual(device):
    tucker = pytest.importorskip("tensorly.decomposition").partial_tucker
    Z = torch.randn(2, 9, 11, 20, dtype=torch.float64).cumsum(1).cumsum(2)
    W, A, B = functional.fit_bilinear(Z.to(device), 3, 4)
    for index, data in enumerate(Z):
        (core, _), _ = tucker(data.numpy(), rank=[3, 4], modes=[0, 1], tol=1e-12)
        ours = functional.compose(W[index], A[index], B[index]).cpu()
        least = float(data.square().sum() - (core**2).sum())
        assert (data - ours).square().sum().item() == pytest.approx(least, rel=1e-6)
    torch.testing.assert_close(A.mT @ A, torch.eye(3).to(A).expand(2, 3, 3))
    torch.testing.assert_close(
        W[1], functional.fit_bilinear(Z[1].to(device), 3, 4)[0], atol=1e-2, rtol=0
    )


def test_full_rank_reconstructs():
    Z = torch.randn(4, 5, 7)
    torch.testing.assert_close(functional.compose(*functional.fit_bilinear(Z, 4, 5)), Z)


def test_algorithm_2_agrees_with_the_printed_loop(device):
    W, B = torch.randn(3, 4, 40, dtype=torch.float64), torch.rand(6, 4, dtype=torch.float64)
    z = torch.einsum("ijk,ni,nj->nk", W, torch.randn(6, 3).double(), B) + 0.1 * torch.randn(6, 40)
    got_a, got_b = functional.infer_factors(W.to(device), B.to(device), z.to(device))
    for row, observed in enumerate(z):
        b = B.mean(dim=0)
        for _ in range(100):
            a = torch.linalg.pinv(torch.einsum("ijk,j->ki", W, b)) @ observed
            b = torch.linalg.pinv(torch.einsum("ijk,i->kj", W, a)) @ observed
        torch.testing.assert_close((got_a[row].cpu(), got_b[row].cpu()), (a, b))


@pytest.mark.parametrize("beta", ["plain", 1.5])
def test_identification_follows_equations_9_to_13(beta, device):
    query, factors = torch.randn(8, 5), torch.randn(7, 5)
    u = [1] * 5 if beta == "plain" else [beta * 5, beta * 5, 3, 2, 1]
    want = np.array([[np.linalg.norm(u * (q - f).numpy()) for f in factors] for q in query])
    distance, row = functional.identify(query.to(device), factors.to(device), beta)
    assert row.tolist() == want.argmin(axis=1).tolist()
    np.testing.assert_allclose(distance.cpu(), want.min(axis=1), rtol=1e-5)


def test_asymmetric_functions_recover_style_and_content(device):
    Z = (torch.randn(12, 4) @ torch.randn(3, 4, 30)).to(device)
    maps, contents = functional.fit_asymmetric(Z, 4)
    torch.testing.assert_close(contents @ maps, Z, atol=1e-4, rtol=0)
    style, content = functional.infer_asymmetric(maps, contents, Z.flatten(0, 1))
    assert (style * 12 + content).tolist() == list(range(36))


def test_default_is_accurate_off_the_grid(axle_views, off_grid, bilinear, device):
    model = pt.Bilinear().to(device).fit(axle_views.split("train"))
    got = figures(model, off_grid)
    assert got["found_percent"] == 100 and max(got["pitch_mean"], got["yaw_mean"]) < 0.15
    assert pt.evaluate(model.predict(off_grid), bilinear.predict(off_grid))["external_mean"] < 0.05


def test_paper_preset_reproduces_both_findings(axle_views, device):
    test = axle_views.split("test")
    model = pt.Bilinear.paper().to(device).fit(axle_views.split("train"))
    assert figures(model, test)["yaw_within_5"] >= 98
    above, below = (
        figures(model, test[rows]) for rows in (test.poses.pitch > 20, test.poses.pitch < 20)
    )
    assert above["pitch_mean"] < min(1.25, below["pitch_mean"])
    assert set(model.predict(test).yaw.tolist()) <= set(range(-85, 90, 10))


def test_a_colour_turntable_is_periodic(turntable):
    model = pt.Bilinear().fit(turntable.split("train"))
    poses = model.predict(turntable.split("test"))
    assert poses.pitch is None and poses.yaw.min() >= 0 and poses.yaw.max() < 360
    assert figures(model, turntable.split("test"))["yaw_within_5"] >= 99


def test_scattered_and_repeated_views(off_grid):
    scattered = axle.axle_at(*axle.random_poses(400, seed=5), size=120)
    repeated = pt.Views.cat([scattered, scattered[:60]])
    assert figures(pt.Bilinear().fit(repeated), off_grid)["external_median"] < 0.25
    with pytest.raises(pt.InputError, match="every node of a grid"):
        pt.Bilinear.paper().fit(repeated)


def test_x_and_y_as_factors_come_in_the_callers_pixels():
    def shifted(places):
        shift = pad(places * 2, (0, 1), value=500.0)
        turns = torch.eye(3).repeat(len(places), 1, 1)
        seen = pt.render.render(
            parts.part_mesh("b"), turns, shift, size=96, scale=0.5, background=0.2, samples=4
        )
        return pt.Views(seen.images, x=places[:, 0] + 47.5, y=places[:, 1] + 47.5)

    model = pt.Bilinear().fit(shifted(torch.cartesian_prod(*[torch.arange(-12.0, 13, 3)] * 2)))
    test = shifted(torch.rand(20, 2) * 20 - 10)
    assert figures(model, test)["translation_max"] < 0.25
    frames = pad(test.images.repeat_interleave(2, 2).repeat_interleave(2, 3), (30, 5, 10, 7))
    poses = model.predict(frames, boxes=[[30, 10, 192, 192]] * 20)
    torch.testing.assert_close(poses.x, 2 * test.poses.x + 30.5, atol=0.5, rtol=0)
    torch.testing.assert_close(poses.y, 2 * test.poses.y + 10.5, atol=0.5, rtol=0)


def test_something_else_is_not_found(bilinear):
    others = torch.cat(
        [scenes.clutter(6, (120, 120))[:, :1], torch.full((2, 1, 120, 120), 255).byte()]
    )
    poses = bilinear.predict(others)
    assert not poses.found.any() and poses.yaw.isnan().all()
    eager = copy.deepcopy(bilinear)
    eager.min_score = 0
    guesses = eager.predict(others)
    assert guesses.found.all() and guesses.score.equal(poses.score)
    assert (guesses.yaw.abs() <= 360).all()


def wrongly_found(model, images, views):
    poses = model.predict(images)
    return (poses.found & (((poses.yaw - views.poses.yaw + 180) % 360 - 180).abs() > 9)).sum()


def test_among_clutter_neither_noise_nor_another_part_is_found():
    def crops(name, count, seed):
        torch.manual_seed(seed)
        poses = pt.Poses(pitch=torch.rand(count) * 40, yaw=torch.rand(count) * 120)
        turns = poses.replace(roll=torch.randn(count) * 10).rotation
        behind = scenes.clutter(count, (48, 48), seed)
        seen = pt.render.render(parts.part_mesh(name), turns, size=48, scale=0.4, background=behind)
        return pt.Views(seen.images, **poses.columns)

    model = pt.Bilinear().fit(crops("a", 120, 0))
    assert model.predict(crops("a", 60, 1)).found.float().mean() > 0.5
    assert model.predict(crops("b", 60, 2)).found.float().mean() <= 0.05
    assert not model.predict(torch.rand(40, 3, 48, 48)).found.any()


def test_angles_that_were_not_taught_are_not_found(turntable):
    yaw = turntable.poses.yaw
    model = pt.Bilinear().fit(turntable[(yaw <= 100) & (yaw % 20 == 0)])
    assert model.predict(turntable[yaw <= 100]).found.all()
    assert not model.predict(turntable[(yaw >= 110) & (yaw <= 350)]).found.any()


def test_a_shift_or_a_side_light_gives_the_right_pose_or_none(turntable):
    model, test = pt.Bilinear().fit(turntable.split("train")), turntable.split("test")
    relit = test.images / 255 * torch.linspace(0.5, 1.5, 64)
    assert wrongly_found(model, relit, test) == 0
    assert wrongly_found(model, test.images.roll(5, 3), test) == 0
    for images in (relit, test.images.roll(3, 3)):
        assert pt.evaluate(model.predict(images), test.poses)["yaw_within_5"] >= 97


FORMS = {
    "float64": lambda x: x.double() / 255,
    "numpy": lambda x: x.permute(0, 2, 3, 1).numpy(),
    "read-only": lambda x: np.broadcast_to(x[:, 0].numpy(), (len(x), 120, 120)),
    "strided": lambda x: x[:, 0].flip(1).numpy()[:, ::-1],
    "pillow": lambda x: [Image.fromarray(image[0].numpy()).convert("RGB") for image in x],
    "12 bits": lambda x: x[:, 0].numpy().astype(np.uint16) * 16,
    "larger": lambda x: interpolate(x / 255, scale_factor=2),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_image_gives_the_same_pose(form, bilinear, off_grid):
    images = off_grid.images[:6]
    got = pt.evaluate(bilinear.predict(FORMS[form](images)), bilinear.predict(images))
    assert got["found_percent"] == 100 and got["external_max"] < (0.3 if form == "larger" else 0.01)


def test_bgr_order(turntable):
    model = pt.Bilinear().fit(turntable.split("train"))
    swapped = model.predict(turntable.images.flip(1), bgr=True)
    assert torch.equal(swapped.yaw, model.predict(turntable).yaw)


def test_depth_is_relative_and_optional_unless_named():
    views = pt.render_views(parts.part_mesh("c"), (-20, 20), (-20, 20), size=48, count=200)
    train, test = views[torch.arange(200) % 8 > 0], views[8:-8:8]
    test = pt.Views.cat([test] * 8)  # One draw of the holes leaves the mean to a few outliers.
    model = pt.Bilinear(min_score=0).fit(train)
    far = (test.depth + 300) * test.masks * (torch.rand(test.depth.shape) > 0.1)
    assert pt.evaluate(model.predict(test.images, far), model.predict(test))["external_mean"] < 1
    blind = pt.Bilinear(min_score=0).fit(train.with_depth(None))
    torch.testing.assert_close(model.predict(test.images).yaw, blind.predict(test.images).yaw)
    with pytest.raises(pt.InputError, match="no depth was given"):
        pt.Bilinear(channels=["depth"]).fit(train).predict(test.images)


def test_adapting_to_a_new_light(device):
    views = axle.axle_lights(size=96)
    model = pt.AsymmetricBilinear().to(device).fit(views.split("train"))
    unlabelled, test = views.split("test")[:100], views.split("test")[100:]
    before = figures(model, test)
    after = figures(model.adapt(unlabelled.images), test)
    assert after["found_percent"] == 100
    assert after["external_mean"] < min(0.35, 0.8 * before["external_mean"])
    with pytest.raises(pt.InputError, match="do not look like the part"):
        model.adapt(scenes.clutter(5, (96, 96)))
    assert figures(model, test) == after


def test_bad_use_names_the_cause_and_loses_nothing(turntable):
    model = pt.Bilinear().fit(turntable)
    before = model.predict(turntable).yaw
    for call, message in (
        (lambda: model.fit(turntable[:2]), "too few views"),
        (lambda: model.predict(torch.rand(3, 64, 90)), "aspect ratio"),
        (lambda: model.predict(torch.rand(1, 64, 64)), "gray image"),
        (lambda: model.predict(turntable, camera=torch.eye(3)), "no metric pose"),
        (lambda: pt.Bilinear().predict(turntable), "not fitted"),
        (lambda: pt.Bilinear(channels=["depth"]).fit(turntable), "no depth"),
        (lambda: pt.Bilinear(beta=-1), "beta"),
    ):
        with pytest.raises(pt.InputError, match=message):
            call()
    assert torch.equal(model.predict(turntable).yaw, before)
