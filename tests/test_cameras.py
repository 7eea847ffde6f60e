"""Calibration files, as each tool spells them."""

import json

import pytest
import torch

import posetorch as pt
from posetorch.geometry import perspective
from posetorch.render.shapes import box

K, TERMS = [[600, 0, 320], [0, 610, 240], [0, 0, 1]], [-0.3, 0.1, 0.01, 0.02, 0.05]
FLAT = [n for row in K for n in row]
PINHOLE = {"fx": 600, "fy": 610, "cx": 320, "cy": 240}
NAMED = dict(zip(("k1", "k2", "p1", "p2", "k3"), TERMS, strict=True))
REALSENSE = {"fx": 600, "fy": 610, "ppx": 320, "ppy": 240, "coeffs": TERMS}
FILES = {
    "named.json": json.dumps(PINHOLE | NAMED),
    "nested.json": json.dumps({"intrinsics": PINHOLE, "distortion": NAMED, "distance": 500}),
    "realsense.json": json.dumps(REALSENSE | {"model": "distortion.brown_conrady"}),
    "tutorial.yaml": f"camera_matrix: {K}\ndist_coeff: [{TERMS}]\nroi: [0, 0, 0, 480]",
    "slam.yaml": "%YAML:1.0\n"
    + "".join(f"Camera.{k}: {v}\n" for k, v in (PINHOLE | NAMED).items()),
    "kalibr.yaml": "cam0:\n  camera_model: pinhole\n  intrinsics: [600, 610, 320, 240]\n"
    f"  distortion_model: radtan\n  distortion_coeffs: {TERMS}",
    "ros.yaml": f"camera_matrix: {{rows: 3, data: {FLAT}}}\ndistortion_model: plumb_bob\n"
    f"distortion_coefficients: {{data: {TERMS}}}\n"
    "projection_matrix: {data: [500, 0, 0.5, 0, 0, 500, 240, 0, 0, 0, 1, 0]}",
    "opencv5.yml": f"%YAML 1.2\n---\ncamera_matrix: !!opencv-matrix\n  dt: d\n  data: {FLAT}\n"
    f"distortion_coefficients: !!opencv-nd-matrix\n  sizes: [5]\n  data: {TERMS}\nfisheye_model: 0",
    "opencv5.json": f'{{\n// flags: +fix_k4\n"cameraMatrix": {{"data": {FLAT}}},\n'
    f'"distCoeffs": {{"data": {TERMS}}} }}',
    "opencv.xml": '<?xml version="1.0"?><opencv_storage><fisheye_model>0</fisheye_model>'
    f"<K><data>{' '.join(map(str, FLAT))}</data></K><D><data>{' '.join(map(str, TERMS))}</data></D>"
    "</opencv_storage>",
}


@pytest.mark.parametrize("name", FILES)
def test_the_lens_is_read_in_the_usual_spellings(name, tmp_path):
    (tmp_path / name).write_text(FILES[name])
    assert pt.Camera.read(tmp_path / name) == pt.Camera(K, TERMS)


@pytest.mark.parametrize(
    "text", ["6.0e+02 0 320\n0 610 240\n0 0 1\n", "# K\r\n600,0,320\r\n0,610,240\r\n0,0,1", str(K)]
)
def test_a_bare_matrix(text, tmp_path):
    (tmp_path / "cam_K.txt").write_text(text, encoding="utf-16")
    assert pt.Camera.read(tmp_path / "cam_K.txt") == pt.Camera(K)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (PINHOLE | {"lens_polynomial": TERMS}, "lens_polynomial looks like lens terms"),
        (PINHOLE | {"verzeichnung": TERMS}, "verzeichnung looks like lens terms"),
        (PINHOLE | NAMED | {"s1": 0.01}, "s1 looks like lens terms"),
        (PINHOLE | {"distortion": {"a": 0.1}}, "distortion.a looks like lens terms"),
        (PINHOLE | {"model": "fisheye", "D": TERMS[:4]}, "fisheye"),
        (PINHOLE | {"camera_model": "OPENCV_FISHEYE"}, "fisheye"),
        (PINHOLE | {"fisheye_model": 1}, "fisheye"),
        (REALSENSE | {"model": "inverse_brown_conrady"}, "lens model"),
        ({"color": PINHOLE, "depth": PINHOLE | {"fx": 380}}, "color.fx and depth.fx differ"),
        ([600, 610, 320], "3 x 3"),
    ],
)
def test_what_is_not_understood_is_refused(fields, message, tmp_path):
    (tmp_path / "c.json").write_text(json.dumps(fields))
    with pytest.raises(pt.InputError, match=message):
        pt.Camera.read(tmp_path / "c.json")


def test_a_lens_model_without_terms_is_a_pinhole(tmp_path):
    fields = {"model": "inverse_brown_conrady", "coeffs": [0] * 5, "width": 640, "height": 480}
    (tmp_path / "c.json").write_text(json.dumps(REALSENSE | fields))
    assert pt.Camera.read(tmp_path / "c.json") == pt.Camera(K, size=(640, 480))


def test_a_resized_image_is_answered_with_a_warning_unless_the_size_is_declared():
    part = box((60, 40, 20), 0.9)
    matrix = [[300, 0, 80], [0, 300, 60], [0, 0, 1]]
    views = pt.render_views(part, (10, 40), (10, 40), camera=matrix, distance=600, count=40)
    model, half = pt.Localizer().fit(views), views.images[:1]
    with pytest.warns(UserWarning, match="resized"):
        assert len(model.predict(half, camera=matrix)) == 1
    with pytest.raises(pt.InputError, match="not the camera's size"):
        model.predict(half, camera=pt.Camera(matrix, size=(160, 120)))


@pytest.mark.parametrize("distortion", [(), (-0.2, 0.05, 0.001, 0.002)])
def test_magnification_is_the_root_of_the_pixels_in_a_steradian(distortion):
    camera = pt.Camera([[500, 3, 320], [0, 450, 240], [0, 0, 1]], distortion)
    ray = torch.nn.functional.normalize(torch.tensor([0.5, -0.3, 1]).double(), dim=0)
    frame = perspective.facing(ray)
    torch.testing.assert_close(frame.T @ frame, torch.eye(3).double())
    torch.testing.assert_close(frame[:, 2], ray)
    slopes = torch.autograd.functional.jacobian(camera.project, ray) @ frame[:, :2]
    got = perspective.magnification(camera, 700 * ray)
    torch.testing.assert_close(got, slopes.det().sqrt(), rtol=1e-3, atol=0)
