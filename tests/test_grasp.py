"""The grasp pipeline's steps against SciPy, and the whole of it on a belt."""

import copy
import itertools

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist, directed_hausdorff

import posetorch as pt
from posetorch import functional
from posetorch.datasets import axle, belt, parts
from posetorch.geometry import perspective, rotations
from posetorch.grasp import geometry
from posetorch.render import render


@pytest.fixture(scope="module")
def views():
    return belt.belt(frames=24)


@pytest.fixture(scope="module")
def pipeline(views):
    return pt.GraspPipeline(axle.GEOMETRY).fit(views.split("train"))


def test_hough_finds_a_line(device):
    edges, steps = torch.zeros(1, 60, 60), torch.arange(-25, 25)
    edges[
        0, (30 + steps * np.sin(0.5)).round().long(), (30 + steps * np.cos(0.5)).round().long()
    ] = 1
    votes = functional.hough(edges.to(device))[0]
    assert votes.amax(dim=1).argmax().item() == pytest.approx(np.degrees(0.5), abs=1.5)
    assert (votes.sum(dim=1) == edges.sum()).all()


def test_chamfer_and_hausdorff_match_scipy(device):
    template, edges = (torch.rand(1, 11, 11) < 0.1).float(), torch.zeros(1, 40, 50)
    edges[:, 10:21, 20:31] = template
    template[0, 3:8, 3:8] = edges[0, 13:18, 23:28] = 0
    edges[0, 15, 25] = 1  # A stray, at least 3 from any of the template's points.
    ours, theirs = (x[0].nonzero().numpy() for x in (template, edges))
    costs = functional.chamfer(edges.to(device), template.to(device), limit=99)
    assert costs[0, 0, 18, 21].item() == pytest.approx(
        cdist(np.add(ours, [13, 16]), theirs).min(axis=1).mean(), abs=1e-3
    )
    distances = torch.full((40, 50), torch.inf)
    for y, x in itertools.product(range(5, 35), range(5, 45)):
        if len(within := edges[0, y - 5 : y + 6, x - 5 : x + 6].nonzero()):
            placed = np.add(ours, [y - 5, x - 5])  # Its nearest edge may be outside the sub-image.
            both = (directed_hausdorff(placed, theirs), directed_hausdorff(within, ours))
            distances[y, x] = max(distance for distance, _, _ in both)
    least = functional.hausdorff(edges.to(device), template.to(device))[0, 0].cpu()
    assert distances.min() > 1
    assert least.min().item() == pytest.approx(distances.min().item(), abs=0.02)
    assert torch.equal(least.isfinite(), distances <= least.min())
    assert functional.chamfer(torch.zeros(1, 40, 50), template).min() > 7.9  # Nothing is no match.


def test_a_meshs_height_matches_the_papers_formula():
    pitch, cylinder = torch.linspace(0, 80, 9), pt.Cylinder(160, 18)
    torch.testing.assert_close(
        geometry.height(geometry.laid_down(cylinder), pitch), geometry.height(cylinder, pitch)
    )
    assert geometry.height(cylinder, torch.tensor([30.0])).item() == pytest.approx(40 + 9 * 3**0.5)


def test_frames_of_a_belt(views, pipeline, device):
    test = views.split("test")
    got = pt.evaluate(copy.deepcopy(pipeline).to(device).predict(test), test.poses)
    assert got["found_percent"] == 100 and max(got["translation_max"], got["pitch_max"]) < 3
    limits = {"translation": 0.25, "pitch": 0.3, "yaw": 0.1, "height": 0.4}
    assert all(got[f"{name}_median"] < limit for name, limit in limits.items())


@pytest.fixture(scope="module")
def shaft():
    """A thin shaft, made smaller to save time, and a model of it over a narrow range of angles."""
    part = belt.stepped_shaft(2)
    part = part.replace(vertices=part.vertices * 0.6)
    taught = pt.render_belt_views(part, (8, 52), (-40, 40), scale=axle.SCALE)
    return part, pt.GraspPipeline(part).fit(taught)


def on_a_belt(part, pitch, yaw):
    truth = pt.Poses(pitch=pitch, yaw=yaw, x=[120.0] * len(yaw), y=[130.0] * len(yaw))
    frames = belt.with_axle(belt.empty_belts(len(yaw)), pitch, yaw, truth.x, truth.y, part)
    return belt.exposed(frames[..., :240, :240]), truth


def test_a_thin_shaft_is_recovered_from_a_start_that_slid_along_it(shaft, monkeypatch):
    frames, truth = on_a_belt(shaft[0], torch.tensor([10.0, 20, 30]), torch.tensor([-30.0, 0, 25]))
    slid = 25 * torch.stack([truth.yaw.deg2rad().cos(), truth.yaw.deg2rad().sin()], dim=1)
    start = torch.column_stack([slid + torch.tensor([120, 130]), truth.pitch + 22, truth.yaw])
    starts = torch.nn.functional.pad(start, (0, 1))[:, None].repeat(1, 6, 1)
    monkeypatch.setattr("posetorch.grasp.steps.Finder._locate", lambda *_: starts)
    got = pt.evaluate(shaft[1].predict(frames), truth)
    assert got["found_percent"] == 100 and max(got["translation_max"], got["pitch_max"]) < 1.5


def test_at_the_edge_of_the_angles_a_pose_is_right_or_says_why_not(shaft):
    pitch, yaw = torch.tensor([[25.0, 40], [8, 10], [52, -20], [25, 45], [2, 10], [58, -20]]).T
    frames, truth = on_a_belt(shaft[0], pitch, yaw)
    poses = shaft[1].predict(frames)
    assert poses.status == ["found"] * 3 + ["at the limit of the angles searched"] * 3
    assert pt.evaluate(poses[:3], truth[:3])["external_max"] < 1.5
    assert poses.score[3:].max() <= 0.25


def test_no_axle_no_pose(pipeline):
    frames = [belt.exposed(belt.empty_belts(3, washers)) for washers in (0, 14)]
    assert not pipeline.predict(torch.cat([*frames, torch.zeros_like(frames[0][:1])])).found.any()
    assert len(pipeline.detect(frames[0][:1])) == 0


def test_detect_and_a_users_own_locator(pipeline):
    truth = pt.Poses(pitch=[10, 35, 50], yaw=[-60, 5, 70], x=[150, 380, 570], y=[200, 420, 190])
    frame = belt.empty_belts(1)
    for pose in (truth[row] for row in range(3)):
        frame = belt.with_axle(frame, pose.pitch, pose.yaw, pose.x, pose.y)
    found = pipeline.detect(belt.exposed(frame))
    assert len(found) == 3 and pt.evaluate(found[found.x.argsort()], truth)["fail_percent"] == 0
    chosen = pipeline.predict(frame, locate=lambda frames: [[370, 430]])
    assert pt.evaluate(chosen, truth[1])["fail_percent"] == 0


@pytest.mark.parametrize("distance", ["chamfer", "hausdorff"])
def test_the_paper_preset_on_a_white_belt(distance, views, device):
    model = (
        pt.GraspPipeline.paper(axle.GEOMETRY, distance=distance)
        .to(device)
        .fit(views.split("train"))
    )
    truth = pt.Poses(pitch=[30, 42.5], yaw=[-35, 55], x=[201.5, 451.5], y=[301.5, 199.5])
    frames = belt.with_axle(torch.ones(2, 1, *belt.FRAME), truth.pitch, truth.yaw, truth.x, truth.y)
    assert pt.evaluate(model.predict(frames), truth)["fail_percent"] == 0
    above = perspective.transform(
        rotations.about("x", torch.tensor(180.0)), torch.tensor([0, 0, 900.0])
    )
    assert not model.grasp(
        belt.empty_belts(1), [[900, 0, 352], [0, 900, 288], [0, 0, 1]], above
    ).found.any()


@pytest.mark.parametrize("photos", [False, True])
def test_grasps_with_an_oblique_camera_on_a_moving_robot(photos):
    camera, mount = pt.Camera([[900, 0, 351.5], [0, 900, 287.5], [0, 0, 1]]), belt.mounted(30)
    taught = pt.render_belt_views(axle.axle_mesh(), (-8, 56), mount=30, camera=camera, distance=900)
    if photos:  # Nothing is known of the mount, and headings count the other way.
        kept = taught[taught.poses.pitch >= 0]
        taught = pt.Views(kept.images, pitch=kept.poses.pitch, yaw=20 - kept.poses.yaw)
    model = pt.GraspPipeline(axle.axle_mesh(), scales=(0.8, 1.25)).fit(taught)

    pitch, yaw = (
        torch.tensor([15.0, 25, 40, 20, 33, 12]),
        torch.tensor([-150.0, -80, -10, 45, 110, 170]),
    )
    centres = torch.cat(
        [torch.rand(6, 2) * 240 - 120, -geometry.height(axle.GEOMETRY, pitch)[:, None]], 1
    )
    turns, ahead = geometry.resting(pitch, yaw), torch.tensor([0, 0, 930.0])
    seen = render(
        axle.axle_mesh(),
        mount @ turns,
        centres @ mount.T + ahead,
        size=belt.FRAME,
        camera=camera,
        light=axle.LIGHTS["back"],
        shine=0.25,
        background=belt.empty_belts(6),
    )
    # The robot's z is up from the belt, and it has moved and turned between the frames.
    flip = rotations.about("z", torch.arange(6) * 50.0) @ rotations.about("x", torch.tensor(180.0))
    belt_to_robot = perspective.transform(
        flip, torch.rand(6, 3) * torch.tensor([500, 500, 0]) + 100
    )
    camera_to_robot = belt_to_robot @ perspective.transform(mount, ahead).inverse()

    grasps = model.grasp(seen.images, camera, camera_to_robot, belt=(0, 0, 1, -100))
    points = (flip @ centres[..., None])[..., 0] + belt_to_robot[:, :3, 3]
    assert (grasps.point - points).norm(dim=1).max() < 4
    assert (grasps.axis * (flip @ turns)[..., 0]).sum(dim=1).min() > np.cos(np.radians(3))
    with pytest.raises(pt.InputError, match="not rigid"):
        model.grasp(seen.images[:1], camera, camera_to_robot[0] * 1.05)


def test_camera_angles_are_refused():
    views = pt.render_views(parts.part_mesh("a"), (0, 30), (-30, 30), size=32, count=20)
    with pytest.raises(pt.InputError, match="camera angles"):
        pt.GraspPipeline(axle.GEOMETRY).fit(views)
