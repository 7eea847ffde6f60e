"""The pieces of the localiser's search, against oracles and their own laws."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation

import posetorch as pt
from posetorch.datasets import parts, scenes
from posetorch.features.pyramid import Atlas, Raster, homogeneous
from posetorch.localizer import windows
from posetorch.localizer.features.pyramid import ladder
from posetorch.localizer.hypotheses import Hypotheses
from posetorch.localizer.model.charts import Charts
from posetorch.localizer.model.gaussian import gaussian_log_density
from posetorch.localizer.propose.sliding import Slider
from posetorch.localizer.rank import selection
from posetorch.localizer.scene import Scene

NAMES = ("x", "y", "roll", "pitch", "yaw")


def search_of(model, views):
    return model.search_of(next(views.batches()), None)


def laid(model, view, offset=0.0):
    """The finest likelihood, a scene of the `view`, and its true pose moved by `offset`."""
    pipeline = search_of(model, view).pipeline
    scene = Scene(pipeline.pyramid(view.images, view.depth, None, (1.0,)))
    pose = model.state.placement.inward(view.poses).to(model.dtype)[:, None] + offset
    return pipeline.likelihoods[-1], scene, model.state.hypotheses(pose)


@pytest.mark.parametrize("size", [(50, 101), (39, 39), (39, 23), (3, 5)])
@pytest.mark.parametrize("side", [3, 19])
def test_tiled_correlation_matches_a_convolution(size, side, device):
    kernels, planes = torch.randn(6, 3, side, side) / side, torch.randn(2, 3, *size)
    want = torch.nn.functional.conv2d(planes, kernels, padding=side // 2).movedim(1, 3)
    got = Slider(kernels.to(device))(planes.to(device), 4).cpu()
    torch.testing.assert_close(got, want[..., :4], atol=1e-4, rtol=0)


@pytest.mark.parametrize("frames", [1, 2])
def test_an_atlas_reads_each_layer_as_scipy_does(frames, device):
    rasters = (Raster((20, 30), (0.5, 1.0), (2.0, 2.1)), Raster((11, 15), (1.5, 1.5), (4.0, 3.9)))
    layers = [torch.rand(frames, 1, *raster.shape) for raster in rasters]
    atlas = Atlas.of([(planes.to(device), r) for planes, r in zip(layers, rasters, strict=True)])
    affine, points = (
        torch.randn(frames, 2, 2, 3) + torch.tensor([0, 0, 20]),
        homogeneous(20 * torch.randn(2, 40)),
    )
    got = atlas.read(affine.to(device), points.to(device), torch.arange(2, device=device)).cpu()
    for index, (planes, raster) in enumerate(zip(layers, rasters, strict=True)):
        at = ((affine[-1, index] @ points).T - torch.tensor(raster.origin)) / torch.tensor(
            raster.step
        )
        want = ndimage.map_coordinates(planes[-1, 0], at.T.flip(0), order=1, mode="nearest")
        np.testing.assert_allclose(got[-1, index, 0], want, atol=1e-4)


def test_the_ladder_is_shared_and_reaches_every_scale():
    for low, high in (torch.rand(50, 2) * 4 - 2).exp().sort().values.tolist():
        rungs = ladder(low, high)
        assert set(rungs) <= set(ladder(0.1, 10))
        assert all(
            min(abs(math.log(s / rung)) for rung in rungs) < 0.14 for s in np.geomspace(low, high)
        )


def test_the_background_is_a_density(part):
    model = pt.Localizer(channels=["gray", "edges"]).fit(part("a").split("train")[::4])
    _, scene, _ = laid(model, part("a")[:1])
    background = search_of(model, part("a")[:1]).pipeline.judges[-1].background
    everywhere = torch.cartesian_prod(*[torch.arange(-48.0, 48, 2)] * 3).T[None, None]
    terms = background.terms(scene.pyramid.levels[-1])
    logs = background.log_density(terms, everywhere, torch.ones_like(everywhere))
    assert float(logs.exp().sum()) * 2**3 == pytest.approx((2 * np.pi) ** 1.5, rel=0.01)


@pytest.mark.parametrize(
    "options", [{}, {"covariance": "rows"}, {"covariance": "independent", "varying": True}]
)
def test_without_outliers_the_likelihood_is_the_normal_density(options, part):
    model = pt.Localizer(channels=["color", "edges"], outliers=0, **options)
    model, view = model.fit(part("a").split("train")[::2]).double(), part("a").split("test")[7]
    likelihood, scene, truth = laid(model, view)
    features = likelihood.lay(scene, truth).reading.features[0, 0, 0]
    level = model.state.levels[-1]
    want = gaussian_log_density(level.density, level.basis(truth.pose[0, 0, 3:5]), features)
    assert float(model.log_likelihood(view.images, view.poses)) == pytest.approx(
        float(want), rel=1e-5
    )


@pytest.mark.parametrize("options", [{}, {"outliers": 0}, {"varying": True}])
def test_the_normal_equations_have_the_likelihoods_gradient(options, part):
    model = pt.Localizer(**options).fit(part("a").split("train")[::2]).double()
    model.state.tuning = replace(
        model.state.tuning,
        refining=replace(model.state.tuning.refining, nudge=1e-7, tilt_nudge=1e-6),
    )
    offset = torch.tensor([1.5, -1.5, 2, 3, -3, 0.02])
    likelihood, scene, start = laid(model, part("a").split("test")[7], offset)
    match = likelihood.lay(scene, start, [True] * 6)
    pose = start.pose.clone().requires_grad_()
    likelihood.log_likelihood(likelihood.moved(match.around, pose)).backward()
    torch.testing.assert_close(
        likelihood.linearize(match).system[..., 0], -pose.grad, rtol=1e-3, atol=1e-2
    )


@pytest.mark.parametrize("options", [{}, {"outliers": 0}, {"outliers": 0, "refine": "simplex"}])
def test_predict_maximises_the_public_likelihood(options, part):
    model, test = (
        pt.Localizer(**options).fit(part("b").split("train")),
        part("b").split("test")[::6],
    )
    poses = model.predict(test)
    best = model.log_likelihood(test, poses)
    for name, step in zip(NAMES, (0.1, 0.1, 0.15, 0.4, 0.4), strict=True):
        for side in (step, -step):
            moved = poses.replace(**{name: poses.column(name) + side})
            assert (model.log_likelihood(test, moved) < best).all()


def test_the_likelihood_tells_the_part_from_its_absence(part, localizer, device):
    model, test = copy.deepcopy(localizer("a")).to(device), part("a").split("test")[::6]
    there = model.log_likelihood(test.images, test.poses).cpu()
    absent = model.log_likelihood(torch.full_like(test.images, 115), test.poses).cpu()
    torch.testing.assert_close(
        there, localizer("a").log_likelihood(test.images, test.poses), rtol=1e-3, atol=0.1
    )
    assert (there > 0).all() and (there > absent + 500).all()


def test_duplicates_are_told_by_rotation_across_charts_and_wraps(localizer):
    angles = torch.tensor([[179.0, 60, 10], [-179, 60, 10], [179, 60, 10], [179, 60, 50]])
    sphere = torch.cartesian_prod(
        torch.zeros(1), torch.linspace(-90, 90, 7), torch.linspace(-180, 150, 12)
    )
    part = replace(localizer("a").state, charts=Charts.over(sphere, polar=True))
    chart = torch.tensor([0, 0, 1, 0])
    inside = part.charts.inside(angles, chart)
    want = Rotation.from_euler("ZXY", angles, degrees=True).as_matrix()
    np.testing.assert_allclose(part.charts.rotation(inside, chart), want, atol=1e-5)
    hypotheses = Hypotheses.of(torch.nn.functional.pad(inside, (2, 1))[None], chart[None])
    assert selection.best(part, hypotheses, torch.tensor([[4.0, 3, 2, 1]]), 2, 4).tolist() == [
        [0, 3]
    ]


def test_a_longer_search_keeps_a_better_pose(localizer):
    """Every frame is left in doubt, and gets a thorough schedule that spoils its pose."""
    views, model = parts.sequence("a", 3, 2), copy.deepcopy(localizer("a"))
    tuning, search = model.state.tuning, search_of(model, views)
    poor = replace(
        tuning.thorough, stages=(replace(tuning.quick.stages[-1], steps=1, peaks=1),), places=1
    )
    (some,) = search.windows(range(len(views)), search.scales)
    quick, alone = (
        search.attempt(schedule, search.observe(some), some).verdict.ranking
        for schedule in (tuning.quick, poor)
    )
    doubting = replace(tuning.ranking, certain=2.0, plain=(2.0, 0.0))
    model.remember(replace(model.state, tuning=replace(tuning, ranking=doubting, thorough=poor)))
    (longer,) = search_of(model, views).findings()
    assert (alone < quick - 1).any()
    assert (longer.verdict.ranking >= quick - tuning.ranking.jitter).all()


def test_tiles_hold_the_whole_part_within_the_budget(localizer):
    part = localizer("a").state
    for size, scales in (
        ((3000, 4000), (0.5, 2)),
        ((3000, 4000), (0.1, 10)),
        ((300, 60000), (1, 1)),
    ):
        whole = windows.Window(0, (0, 0), windows.Form(size, ladder(*scales)))
        pieces = windows.within_memory(part, whole)
        assert max(piece.form.bytes(part) for piece in pieces) <= 1.05 * windows.WINDOW_BYTES
        for scale in whole.form.scales:
            able = [piece for piece in pieces if scale in piece.form.scales]
            low = torch.tensor([piece.corner for piece in able])
            high = low + torch.tensor([piece.form.size[::-1] for piece in able])
            reach, ends = part.radius * scale, torch.tensor(size[::-1])
            middles = torch.rand(200, 1, 2) * ends
            inside = (low <= (middles - reach).clamp_min(0)) & (
                high >= (middles + reach).minimum(ends)
            )
            assert inside.all(dim=2).any(dim=1).all() and (high <= ends).all()


def test_tiles_find_what_the_whole_frame_does(localizer, monkeypatch):
    views = parts.sequence("a", 3, 2)
    frame = torch.cat([*views.images], dim=2)
    truth = views.poses.replace(x=views.poses.x + 256 * torch.arange(4))
    alone = torch.full_like(frame, 115)
    alone[..., 512:768] = views.images[2]
    monkeypatch.setattr(windows, "WINDOW_BYTES", 2**24)
    search = search_of(localizer("a"), pt.Views(frame))
    assert sum(map(len, search.windows([0], search.scales))) > 2
    found = localizer("a").detect(frame)
    assert pt.evaluate(found[found.x.argsort()], truth)["translation_max"] < 0.5
    assert pt.evaluate(localizer("a").predict(alone), truth[2])["translation_max"] < 0.5


def test_boxes_of_any_size_give_in_a_batch_what_they_give_alone(localizer):
    views = parts.sequence("a", 3, 2, background=scenes.clutter(4, (256, 256)))
    sides = torch.tensor([110.0, 140, 112, 138])
    boxes = torch.stack([views.poses.x - sides / 2, views.poses.y - sides / 2, sides, sides], dim=1)
    together = localizer("a").predict(views.images, boxes=boxes)
    alone = [
        localizer("a").predict(*pair[:1], boxes=pair[1])
        for pair in zip(views.images, boxes, strict=True)
    ]
    assert pt.evaluate(together, pt.Poses.cat(alone))["rotation_max"] < 0.05
    assert pt.evaluate(together, views.poses)["fail_percent"] == 0
