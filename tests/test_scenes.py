"""The localiser in clutter, from CAD files, and with a camera."""

import copy
import json

import pytest
import torch
from PIL import Image

import posetorch as pt
from posetorch.datasets import parts, scenes
from posetorch.features.filters import gaussian_blur
from posetorch.geometry import perspective, rotations
from posetorch.render import render
from posetorch.render.mesh import Mesh

SIZE = (256, 256)
CAMERA = pt.Camera([[500, 0, 200], [0, 510, 150], [0, 0, 1]], [-0.15, 0.03, 0, 0], (400, 300))


def cluttered(name, **options):
    return parts.sequence(name, 3, 3, background=scenes.clutter(9, SIZE), **options)


@pytest.mark.parametrize("name", "abc")
def test_clutter_occlusion_and_absence(name, localizer, device):
    model, views = localizer(name).to(device), cluttered(name)
    try:
        assert pt.evaluate(model.predict(views.images), views.poses)["fail_percent"] == 0
        hidden = scenes.occluded(views, scenes.clutter(9, SIZE, seed=1), 0.3)
        poses = model.predict(hidden.images).to("cpu")
        if name == "c":  # This gray part needs depth to be found in all, but none may be wrong.
            assert pt.evaluate(poses[poses.found], views.poses[poses.found])["fail_percent"] == 0
            poses = model.predict(hidden.images, hidden.depth)
        assert pt.evaluate(poses, views.poses)["fail_percent"] == 0
        absent = torch.cat(
            [
                cluttered("a" if name == "c" else "c").images[:4],
                torch.zeros(1, 3, *SIZE, dtype=torch.uint8),
            ]
        )
        assert not model.predict(absent).found.any()
    finally:
        model.cpu()


def test_a_blur_of_the_parts_colours_is_not_the_part(localizer):
    views = cluttered("a")[:3]
    smudged = gaussian_blur(views.images / 255, 7.0)
    assert not localizer("a").predict(smudged).found.any()
    beside = torch.cat([views.images / 255, smudged], dim=3)
    assert pt.evaluate(localizer("a").predict(beside), views.poses)["fail_percent"] == 0


def test_one_small_mark_tells_a_part_from_its_half_turn():
    trimesh = pytest.importorskip("trimesh")
    box = trimesh.creation.box((90, 50, 30)).subdivide_to_size(4)
    vertices = torch.tensor(box.vertices).float()
    marked = (vertices - torch.tensor([25, 8, -15])).norm(dim=1, keepdim=True) < 6
    mesh = Mesh(vertices, torch.tensor(box.faces), (0.8 - 0.5 * marked).expand(-1, 3))
    model = pt.Localizer().fit(pt.render_views(mesh, (-25, 25), (-25, 25), size=80, count=200))
    pitch, yaw, roll = (torch.rand(3, 24) * 2 - 1) * torch.tensor([[20], [20], [180]])
    truth, scale = pt.Poses(pitch=pitch, yaw=yaw, roll=roll), 0.45 * 80 / vertices.norm(dim=1).max()
    images = render(mesh, truth.rotation, size=100, scale=float(scale), background=0.3).images
    assert rotations.geodesic(model.predict(images).rotation, truth.rotation).max() < 9


def test_a_part_cut_by_the_border(localizer):
    view = cluttered("a")[4]
    cut = view.images[..., : int(view.poses.x) + 25]
    assert pt.evaluate(localizer("a").predict(cut), view.poses)["fail_percent"] == 0


def test_scales_rolls_and_boxes(part, device):
    model = (
        pt.Localizer(scales=(0.7, 1.3), rolls=(-90, 90)).to(device).fit(part("b").split("train"))
    )
    for scale in (0.72, 1.28):
        views = cluttered("b", scale=scale)
        poses, inside = model.predict(views).to("cpu"), views.poses.roll.abs() < 85
        assert pt.evaluate(poses[inside], views.poses[inside])["fail_percent"] == 0
        assert poses.scale[inside].tolist() == pytest.approx([scale] * int(inside.sum()), rel=0.02)
        assert not (poses.roll.abs() > 95).any()
    pair = views[inside][:2]
    frame = torch.cat([*pair.images], dim=2)
    box = [pair.poses.x[1] + 256 - 70, pair.poses.y[1] - 70, 140, 140]
    assert model.predict(frame, boxes=[box]).x.item() == pytest.approx(pair.poses.x[1] + 256, abs=1)


def test_detect_finds_each_instance_once(localizer, device):
    views = cluttered("a")[:3]
    frames = [scenes.clutter(1, SIZE)[0], torch.cat([*views.images], dim=2)]
    found = copy.deepcopy(localizer("a")).to(device).detect(frames).to("cpu")
    assert found.image_index.tolist() == [1, 1, 1] and (found.score.diff() <= 0).all()
    truth = views.poses.replace(x=views.poses.x + 256 * torch.arange(3))
    assert pt.evaluate(found[found.x.argsort()], truth)["fail_percent"] == 0


def test_the_whole_sphere_with_its_poles():
    mesh = parts.part_mesh("a")
    model = pt.Localizer().fit(pt.render_views(mesh, size=80, count=900))
    truth = pt.Poses(
        pitch=[90, -90, 88, -70, 55, 0],
        yaw=[20, 100, -150, 60, 179, -90],
        roll=[0, 50, -120, 170, 10, 80],
    )
    scale = 0.45 * 80 / float(mesh.vertices.norm(dim=1).max())
    poses = model.predict(
        render(mesh, truth.rotation, size=110, scale=scale, background=0.3).images
    )
    assert rotations.geodesic(poses.rotation, truth.rotation).max() < 3


@pytest.fixture(scope="module", params=[(0, 0, 0), (150, -90, 60)], ids=["centred", "far origin"])
def metric(request):
    """A mesh with z up, its model, and four frames with the true transforms."""
    shift = torch.tensor(request.param).float()
    mesh = parts.part_mesh("a").moved(shift, perspective.upright("z").T)
    other = [[560, 0, 320], [0, 560, 240], [0, 0, 1]]
    views = pt.render_views(mesh, (-35, 35), (-35, 35), "z", camera=other, distance=800, count=300)
    middles = torch.tensor([[0.0, 0, 700], [170, 90, 650], [-190, -100, 760], [150, -120, 820]])
    seen = pt.Poses(pitch=[10, -15, 20, 0], yaw=[-20, 5, 15, 25], roll=[0, 60, -130, 170]).rotation
    rotation = perspective.facing(middles) @ seen @ perspective.upright("z")
    translation = middles - rotation @ shift
    frames = render(
        mesh,
        rotation,
        translation,
        size=(300, 400),
        camera=CAMERA,
        background=scenes.clutter(4, (300, 400)),
    )
    model = pt.Localizer(scales=(0.8, 1.25)).fit(views)
    return mesh, model, frames, perspective.transform(rotation, translation)


def test_metric_poses_in_the_meshs_own_frame(metric, device):
    mesh, model, frames, truth = metric
    model = copy.deepcopy(model).to(device)
    points = torch.nn.functional.pad(mesh.vertices, (0, 1), value=1.0).T
    for depth, millimetres in ((None, 12), (frames.depth, 3)):
        poses = model.predict(frames.images, depth, CAMERA).to("cpu")
        assert ((poses.matrix - truth) @ points).norm(dim=1).max() < millimetres
        assert rotations.geodesic(poses.matrix[:, :3, :3], truth[:, :3, :3]).max() < 2.5
        torch.testing.assert_close(poses.z, poses.matrix[:, 2, 3])
    too_far = 2 * frames.depth[:1].where(frames.depth[:1] > 0, 900)
    assert not model.predict(frames.images[:1], too_far, CAMERA).found.any()
    with pytest.raises(pt.InputError, match="camera's size"):
        model.predict(frames.images[..., :390], camera=CAMERA)


def test_bop_round_trip(metric, tmp_path):
    trimesh = pytest.importorskip("trimesh")
    mesh, _, frames, truth = metric
    scene, models = tmp_path / "test" / "000001", tmp_path / "models"
    (scene / "rgb").mkdir(parents=True)
    models.mkdir()
    trimesh.Trimesh(mesh.vertices, mesh.faces).export(models / "obj_000005.ply")
    poses, cameras = {}, {}
    for index, (image, pose) in enumerate(zip(frames.images, truth, strict=True)):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(scene / "rgb" / f"{index:06d}.png")
        poses[index] = [
            {
                "obj_id": 5,
                "cam_R_m2c": pose[:3, :3].flatten().tolist(),
                "cam_t_m2c": pose[:3, 3].tolist(),
            }
        ]
        cameras[index] = {"cam_K": CAMERA.matrix.flatten().tolist()}
    (scene / "scene_gt.json").write_text(json.dumps(poses))
    (scene / "scene_camera.json").write_text(json.dumps(cameras))
    half_turn = torch.diag(torch.tensor([-1.0, -1, 1, 1]))
    views = pt.read_views(tmp_path / "test", object=5, up="z")
    flipped = views.poses.replace(matrix=views.poses.matrix @ half_turn)
    for listed, recall in (([], 0), ([half_turn.flatten().tolist()], 1)):
        info = {"5": {"diameter": 120, "symmetries_discrete": listed}}
        (models / "models_info.json").write_text(json.dumps(info))
        assert set(pt.bop.score(views.poses, views, models).values()) == {1, 4}
        assert pt.bop.score(flipped, views, models)["mssd_recall"] == recall
    pt.bop.write_results(tmp_path / "r.csv", views.poses, views, 0.5)
    header, _, second, *_ = (tmp_path / "r.csv").read_text().splitlines()
    assert header == "scene_id,im_id,obj_id,score,R,t,time"
    assert [float(v) for v in second.split(",")[5].split()] == pytest.approx(
        truth[1, :3, 3].tolist()
    )
