"""Rotations, spans, cameras and metrics, against SciPy and OpenCV."""

import math

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import posetorch as pt
from posetorch.geometry import perspective, rotations
from posetorch.geometry.spans import Span

K = [[600.0, 0, 320], [0, 610, 240], [0, 0, 1]]
DISTORTION = [-0.2, 0.05, 0.001, -0.002, 0.01]


def test_rotations_match_scipy(device):
    angles = (torch.rand(50, 3, dtype=torch.float64) - 0.5) * torch.tensor([360, 178, 360])
    want = Rotation.from_euler("ZXY", angles, degrees=True)
    roll, pitch, yaw = angles.to(device).T
    got = pt.Poses(pitch=pitch, yaw=yaw, roll=roll).rotation
    np.testing.assert_allclose(got.cpu(), want.as_matrix(), atol=1e-12)
    torch.testing.assert_close(rotations.to_angles(got), (pitch, yaw, roll))
    apart = np.degrees((want[:-1].inv() * want[1:]).magnitude())
    np.testing.assert_allclose(rotations.geodesic(got[:-1], got[1:]).cpu(), apart, atol=1e-8)


def test_angles_at_a_pole_give_the_same_rotation():
    rotation = pt.Poses(pitch=[90, -90], yaw=[30, 70], roll=[15, -100]).rotation
    torch.testing.assert_close(rotations.from_angles(*rotations.to_angles(rotation)), rotation)


@pytest.mark.parametrize(
    ("labels", "periodic", "reported"),
    [
        (range(0, 360, 20), True, 359),
        (range(-180, 190, 5), True, -1),
        (range(0, 280, 10), False, -1),
        ([340, 350, 0, 10, 20], False, 359),
    ],
)
def test_an_angle_is_periodic_without_a_real_gap(labels, periodic, reported):
    span = Span.of("yaw", torch.tensor(list(labels)).float())
    assert span.periodic == periodic
    assert span.report(span.unwrap(torch.tensor(-1.0))) == pytest.approx(reported)


def test_camera_matches_opencv():
    cv2 = pytest.importorskip("cv2")
    points = torch.rand(20, 3, dtype=torch.float64) - torch.tensor([0.5, 0.5, -1.2])
    camera = pt.Camera(K, DISTORTION)
    want, _ = cv2.projectPoints(
        points.numpy(), np.zeros(3), np.zeros(3), np.array(K), np.array(DISTORTION)
    )
    np.testing.assert_allclose(camera.project(points), want[:, 0], atol=1e-8)
    torch.testing.assert_close(camera.rays(camera.project(points)), points / points[:, 2:])


@pytest.mark.parametrize("suffix", [".yaml", ".xml", ".json"])
def test_camera_reads_what_opencv_writes(suffix, tmp_path):
    cv2 = pytest.importorskip("cv2")
    storage = cv2.FileStorage(str(tmp_path / f"c{suffix}"), cv2.FILE_STORAGE_WRITE)
    fields = {"image_width": 640, "image_height": 480, "camera_matrix": np.array(K)}
    for key, value in (fields | {"distortion_coefficients": np.array([DISTORTION])}).items():
        storage.write(key, value)
    storage.release()
    camera = pt.Camera.read(tmp_path / f"c{suffix}")
    assert (camera.matrix.tolist(), camera.size) == (K, (640, 480))
    assert camera.distortion == pytest.approx(DISTORTION)


def test_camera_reads_ros_and_refuses_a_fisheye(tmp_path):
    file = tmp_path / "ost.yaml"
    text = (
        f"image_width: 640\nimage_height: 480\ncamera_matrix:\n  data: {np.ravel(K).tolist()}\n"
        f"distortion_coefficients:\n  data: {DISTORTION}\ndistortion_model: "
    )
    file.write_text(text + "plumb_bob")
    assert pt.Camera.read(file).distortion == tuple(DISTORTION)
    file.write_text(text + "equidistant")
    with pytest.raises(pt.InputError, match="fisheye"):
        pt.Camera.read(file)


def test_apparent_and_metric_poses_are_inverses():
    rotation = torch.tensor(Rotation.random(20, rng=0).as_matrix())
    translation = (torch.rand(20, 3) * 300 + torch.tensor([-150, -150, 500])).double()
    camera = pt.Camera(K, DISTORTION)
    back = perspective.metric(perspective.apparent(rotation, translation, camera), camera)
    torch.testing.assert_close(back, (rotation, translation))
    assert (perspective.upright("z") @ torch.tensor([1.0, 2, 3])).tolist() == [1, -3, 2]


def test_ground_truth_scores_perfectly():
    truth = pt.Poses(pitch=[0, 89], yaw=[10, 350], roll=[5, -170], x=[1, 2], y=[3, 4])
    figures = pt.evaluate(truth, truth)
    assert (figures["found_percent"], figures["fail_percent"]) == (100, 0)
    assert max(value for name, value in figures.items() if name.endswith("_max")) < 1e-9


def test_metrics_by_hand():
    truth = pt.Poses(pitch=[0, 0, 0, 0], yaw=[359, 10, 10, 10], x=0, y=0)
    guess = pt.Poses(
        pitch=[3, 0, 0, math.nan], yaw=[3, 30, 10, 10], x=[0, 0, 9, 0], y=[0, 0, 12, 0]
    )
    figures = pt.evaluate(guess, truth)
    wanted = {"count": 4, "found_percent": 75, "fail_percent": 75, "yaw_mean": 8, "yaw_median": 4}
    wanted |= {"yaw_within_5": 50, "translation_max": 15, "success_external_mean": 5}
    assert {name: figures[name] for name in wanted} == pytest.approx(wanted)


def test_near_a_pole_only_the_rotation_counts():
    truth, guess = (
        pt.Poses(pitch=[89], yaw=[0], roll=[40]),
        pt.Poses(pitch=[89], yaw=[40], roll=[0]),
    )
    assert pt.evaluate(guess, truth)["fail_percent"] == 0


@pytest.mark.parametrize("declared", ["y:2", "y:inf", [np.diag([-1.0, 1, -1])]])
def test_a_symmetric_flip_is_no_error(declared):
    truth, guess = (
        pt.Poses(pitch=[20], yaw=[30], roll=[5]),
        pt.Poses(pitch=[20], yaw=[210], roll=[5]),
    )
    assert pt.evaluate(guess, truth)["fail_percent"] == 100
    assert pt.evaluate(guess, truth, declared)["rotation_max"] < 1e-3
