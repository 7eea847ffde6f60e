"""Pösl's model against independent versions, and the localiser on plain backgrounds."""

import copy

import numpy as np
import pytest
import torch
from scipy import ndimage, stats
from scipy.spatial.transform import Rotation

import posetorch as pt
from posetorch import functional
from posetorch.bases.directions import direction
from posetorch.datasets.varied import VariedPart
from posetorch.features.filters import gaussian_blur


def figures(model, views, **arguments):
    return pt.evaluate(model.predict(views, **arguments), views.poses)


def test_wavelet_features_match_scipy(device):
    half = np.array([0.00938715, -0.07065183, 0.06942827, 0.4899808])
    taps, images = np.r_[half, half[::-1]] / (2 * half.sum()), torch.rand(2, 3, 32, 48) + 0.2
    want = images.numpy()
    for _ in range(3):
        for axis in (2, 3):
            want = ndimage.correlate1d(want, taps, axis, mode="nearest")
            want = want.take(range(1, want.shape[axis], 2), axis)
    got = functional.wavelet_features(images.to(device))
    np.testing.assert_allclose(got.cpu(), np.log(want), atol=1e-5)


@pytest.mark.parametrize("taps", [8, 12])
def test_cell_i_is_centred_on_8i_plus_3_5(taps):
    ramp = (torch.arange(256.0) + 10).expand(1, 1, 8, 256) / 300
    cells = functional.wavelet_features(ramp, taps=taps).exp()[0, 0, 0, 8:-8] * 300 - 10
    torch.testing.assert_close(cells, 8 * torch.arange(8, 24) + 3.5, atol=1e-3, rtol=0)


def test_a_direction_is_the_last_row_of_its_rotation():
    tilts = (torch.rand(30, 2) - 0.5) * torch.tensor([180, 360])
    want = Rotation.from_euler("XY", tilts, degrees=True).as_matrix()[:, 2]
    np.testing.assert_allclose(direction(tilts), want, atol=1e-5)


@pytest.mark.parametrize(
    "options", [{}, {"left": torch.tensor([0, 0, 1, 2, 4, 4, 5, 6])}, {"rank": 2}]
)
def test_the_gaussian_is_a_normal_density(options):
    design = torch.cat([torch.ones(4000, 1), torch.randn(4000, 2)], dim=1).double()
    truth = torch.randn(3, 1, 8).double()
    features = torch.einsum("nl,lcm->ncm", design, truth) + torch.randn(4000, 1, 8).cumsum(2) / 4
    model = functional.fit_gaussian(design, features, **options)
    torch.testing.assert_close(model.coefficients, truth, atol=0.05, rtol=0)

    def density(values):
        return functional.gaussian_log_density(model, design[0], values[None])

    precision = -torch.autograd.functional.hessian(density, features[0, 0])
    normal = stats.multivariate_normal(model.mean(design[0])[0], precision.inverse())
    assert density(features[0, 0]) == pytest.approx(normal.logpdf(features[0, 0]))
    if "left" in options:
        assert not precision.triu(2).any() and precision[0, 1] != 0 and precision[3, 4] == 0


@pytest.mark.parametrize("name", "abc")
def test_colour_and_depth_never_fail(name, part, localizer):
    test = part(name).split("test")
    holed = (test.depth + 300) * test.masks * (torch.rand(test.depth.shape) > 0.1)
    walled = test.depth.where(test.masks, 1400)
    for depth, slack in (
        (test.depth, 1),
        (holed, 2),
        (holed.where(holed > 0, torch.nan), 2),
        (walled, 2),
    ):
        got = figures(localizer(name), test.with_depth(depth))
        assert got["fail_percent"] == 0
        assert max(got["translation_mean"], got["roll_mean"]) < 0.2 * slack
        assert got["external_mean"] < 0.45 * slack  # From 300 views; the full set has 768.


@pytest.mark.parametrize("seed", range(20, 25))
def test_varied_parts_under_a_sensors_noise(seed):
    part = VariedPart.of(seed)
    model, test = pt.Localizer().fit(part.train(12)), part.test(4)
    noisy, color = (
        pt.evaluate(model.predict(views), test.poses, part.symmetry)
        for views in (test, test.images)
    )
    assert noisy["fail_percent"] == 0 and noisy["translation_mean"] < 0.2
    assert noisy["external_mean"] < color["external_mean"]


def test_an_outline_looks_the_same_before_any_wall(part, localizer):
    test = part("c").split("test")[::3]
    near, far = (
        localizer("c").predict(test.images, test.depth.where(test.masks, z)) for z in (1100, 3000)
    )
    got = pt.evaluate(near, far)
    assert max(got["translation_max"], got["rotation_max"]) < 0.01


def test_a_model_with_optional_depth_does_without(part, localizer):
    test = part("b").split("test")
    got = pt.evaluate(localizer("b").predict(test.images), test.poses)
    assert got["fail_percent"] == 0 and got["external_mean"] < 1


def test_devices_agree(part, localizer, device):
    test = part("a").split("test")
    moved = copy.deepcopy(localizer("a")).to(device)
    got = pt.evaluate(moved.predict(test), localizer("a").predict(test))
    assert max(got["translation_max"], got["rotation_max"]) < 0.05
    assert (
        figures(pt.Localizer().to(device).fit(part("a").split("train")), test)["fail_percent"] == 0
    )


@pytest.mark.parametrize(("name", "channels"), [("b", ["color"]), ("c", ["color", "depth"])])
def test_the_paper_presets_channels_beat_gray(name, channels, part, device):
    train, test = part(name).split("train"), part(name).split("test")
    gray, more = (
        figures(pt.Localizer.paper(channels=listed).to(device).fit(train), test)["fail_percent"]
        for listed in (["gray"], channels)
    )
    assert more <= 22 and more <= gray - 15


@pytest.mark.parametrize(
    "model",
    [
        pt.Localizer(refine="simplex"),
        pt.Localizer(varying=True, covariance="independent", L=21),
        pt.Localizer(outliers=0),
        pt.Localizer.paper(levels=2, cell=4, taps=12, varying=True),
        pt.Localizer.paper(covariance="independent", refine="lm", L=10),
    ],
)
def test_the_parts_combine(model, part):
    got = figures(model.fit(part("a").split("train")), part("a").split("test")[::5])
    assert got["fail_percent"] == 0 and got["translation_mean"] < 1


def test_training_without_masks_and_any_image_size(part):
    train, test = part("b").split("train"), part("b").split("test")[::3]
    model = pt.Localizer().fit(pt.Views(train.images, **train.poses.columns))
    truth = test.poses.replace(x=test.poses.x - 9, y=test.poses.y - 14)
    got = pt.evaluate(model.predict(test.images[..., 14:-11, 9:-4]), truth)
    assert got["fail_percent"] == 0 and got["translation_mean"] < 0.3


def test_twelve_bit_frames(part, localizer):
    test = part("a").split("test")[::5]
    frames = test.images.permute(0, 2, 3, 1).numpy().astype(np.uint16) * 16
    assert pt.evaluate(localizer("a").predict(frames), test.poses)["fail_percent"] == 0


@pytest.mark.parametrize("paper", [False, True])
def test_log_likelihood_peaks_at_the_truth_and_is_differentiable(paper, part, localizer):
    model = pt.Localizer.paper().fit(part("a").split("train")) if paper else localizer("a")
    view = part("a").split("test")[7]
    image = view.images.double() / 255 + 1e-3 * torch.rand(view.images.shape)
    names = ("x", "y", "roll", "pitch", "yaw")
    truth = torch.stack([view.poses.column(name) for name in names]).double()
    patterns = torch.randn(3, *image.shape) / 100

    def likelihood(pose, mix):
        poses = pt.Poses(**dict(zip(names, pose, strict=True)))
        return model.log_likelihood(
            image + (mix.view(3, 1, 1, 1, 1) * patterns).sum(0), poses, view.depth
        )

    mix = torch.zeros(3, dtype=torch.float64)
    for step in 6 * torch.cat([torch.eye(5), -torch.eye(5)]):
        assert likelihood(truth + step[:, None], mix) < likelihood(truth, mix)
    inputs = ((truth + 0.3).requires_grad_(), mix.requires_grad_())
    assert torch.autograd.gradcheck(likelihood, inputs, eps=1e-7, atol=1e-3)


@pytest.mark.parametrize("with_depth", [False, True])
def test_gradients_still_flow_after_a_prediction(with_depth, part, localizer):
    model, view = copy.deepcopy(localizer("a")).float(), part("a").split("test")[7]
    depth = view.depth if with_depth else None
    poses = model.predict(view.images, depth)
    x, image = (poses.x + 2).requires_grad_(), (view.images / 255).requires_grad_()
    model.log_likelihood(image, poses.replace(x=x), depth).backward()
    step = 0.02 * image.grad / image.grad.norm()
    with torch.no_grad():
        up, down = (
            model.log_likelihood(image + s, poses.replace(x=x), depth) for s in (step, -step)
        )
    assert x.grad < 0
    assert (up - down).item() == pytest.approx(2 * (step * image.grad).sum().item(), rel=0.1)


def test_a_cpus_shortcuts_change_no_pose(part, localizer, monkeypatch):
    model, test = localizer("b"), part("b").split("test")[:6]
    want = model.predict(test)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    torch.testing.assert_close(model.predict(test).columns, want.columns, atol=0.01, rtol=0)


def test_bad_use_names_the_cause(part, localizer):
    train = part("a").split("train")
    for call, message in (
        (lambda: pt.Localizer(channels=["depth"]).fit(train.with_depth(None)), "no depth"),
        (lambda: localizer("a").predict(torch.rand(3, 40, 200)), "under half the size"),
        (lambda: pt.Localizer.paper().fit(train[:12]), "too few views for the basis"),
        (lambda: pt.Localizer.paper(rank=4), "rank: applies to"),
        (lambda: localizer("a").predict(train[:1], camera=torch.eye(3)), "cannot be metric"),
    ):
        with pytest.raises(pt.InputError, match=message):
            call()


@pytest.mark.parametrize("shape", [(2, 3, 20, 31), (2, 1, 101, 40), (2, 5, 33, 120)])
@pytest.mark.parametrize("stride", [1, 2])
def test_the_blur_matches_scipy(shape, stride, device):
    planes = torch.rand(shape)
    want = ndimage.gaussian_filter(planes, 1.5, mode="nearest", radius=4, axes=(2, 3))
    got = gaussian_blur(planes.to(device), 1.5, stride).cpu()
    np.testing.assert_allclose(got, want[..., ::stride, ::stride], atol=1e-5)


def test_work_is_cut_to_the_budget_without_changing_the_poses(part, localizer):
    model, test = copy.deepcopy(localizer("c")), part("c").split("test")[:9]
    together = model.predict(test)
    model.batch_pixels = {"cpu": 2 * 256**2}
    assert [len(frames) for frames in model.batches(test, "")] == [2, 2, 2, 2, 1]
    got = pt.evaluate(model.predict(test), together)
    assert got["found_percent"] == 100 and max(got["translation_max"], got["rotation_max"]) < 0.05
