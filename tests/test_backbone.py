"""The backbone, with the real facebook/dinov2-small on generated parts."""

import copy
import sys
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file

import posetorch as pt
from posetorch.datasets import scenes, tabletop
from posetorch.features.filters import pixel_grid
from posetorch.geometry import perspective, rotations
from posetorch.localizer.backbone import looks
from posetorch.localizer.backbone.looks import Lattice
from posetorch.localizer.backbone.network import Network, network
from posetorch.localizer.search import winners

CAMERA = pt.Camera([[400, 0, 127.5], [0, 400, 95.5], [0, 0, 1]], size=(256, 192))
RANGES = {"distance": (450, 750), "pitch": (10, 40), "yaw": (-25, 25), "count": 80}
MESH, CPU = tabletop.figurine(3), torch.device("cpu")


def placed(pitch, yaw, roll, x, y, z):
    point = torch.tensor([x, y, z]) * 1.0
    turn = rotations.from_angles(*torch.tensor([pitch, yaw, roll]) * 1.0)
    return perspective.transform(perspective.facing(point) @ turn, point)


def photo(truths, mesh=MESH, seed=0):
    conditions = tabletop.Conditions(camera=CAMERA)
    return tabletop.photograph([mesh] * len(truths), torch.stack(truths), conditions, seed)[0]


def pixels_off(matrix, truth):
    ours, theirs = (MESH.vertices @ m[:3, :3].T + m[:3, 3] for m in (matrix.cpu(), truth))
    return float((CAMERA.project(ours) - CAMERA.project(theirs)).norm(dim=1).max())


TRUTH = placed(22, 8, 15, 40, -20, 600)


@pytest.fixture(scope="module")
def model():
    return pt.Localizer.from_mesh(MESH, CAMERA, backbone="dinov2", rolls=(-40, 40), **RANGES)


@pytest.fixture(scope="module")
def image():
    return photo([TRUTH])


@pytest.fixture(scope="module")
def poses(model, image):
    return model.predict(image)


def search_of(model, image):
    return model.search_of(next(pt.Views(image).batches()), CAMERA)


def test_a_part_is_found_in_clutter_and_another_is_not(model, poses):
    assert poses.found.all()
    assert pixels_off(poses.matrix[0], TRUTH) < 4
    assert not model.predict(photo([TRUTH], tabletop.figurine(8))).found.any()


def test_the_backbone_alone_proposes_the_pose_at_any_roll(model):
    model, truth = copy.deepcopy(model), placed(30, -12, 160, -50, 10, 520)
    model.rolls = None
    search = search_of(model, photo([truth], seed=1))
    with torch.inference_mode():
        best = winners(search.guided(1), lambda window: window.frame)
    assert pixels_off(search.outcome.poses(best, CAMERA).matrix[0], truth) < 4


def test_it_agrees_most_with_the_true_pose(model, image):
    search, part = search_of(model, image), model.state
    (true,) = part.placement.given(pt.Poses(matrix=TRUTH[None]), CAMERA)
    true[5] += search.pipeline.log_radius
    errors = [[0] * 6, [0, 0, 35, 0, 0, 0], [0, 0, 0, 0, -35, 0], [8, 8, 0, 0, 0, 0]]
    errors += [[0, 0, 0, 0, 0, -0.3]]
    with torch.inference_mode():
        scout = search.guide.scout(search, 0)
        measures = scout.measures(true + torch.tensor(errors), -torch.arange(5.0))
    assert (measures[0] > measures[1:]).all()
    assert measures.min() > 0


def test_parts_share_one_look_at_the_frame(model, image, monkeypatch):
    made, viewer = [], looks.Viewer
    monkeypatch.setattr(looks, "Viewer", lambda *given: made.append(1) or viewer(*given))
    found = pt.PartSet({"one": model, "same": copy.deepcopy(model)}).detect(image, counts=1)
    assert len(made) == len(found) == 1
    assert pixels_off(found.matrix[0], TRUTH) < 4
    assert not looks._viewers, "the features go when their frames do"


def test_every_instance_is_detected(model):
    truths = [placed(20, 10, -10, -90, 0, 600), placed(30, -10, 20, 90, 20, 650)]
    found = model.detect(photo(truths, seed=2))
    assert len(found) == 2
    assert all(min(pixels_off(m, truth) for m in found.matrix) < 4 for truth in truths)


def test_a_box_chooses_the_instance(model):
    truths = [placed(20, 10, -10, -90, 0, 600), placed(30, -10, 20, 90, 20, 650)]
    pixels = CAMERA.project(MESH.vertices @ truths[1][:3, :3].T + truths[1][:3, 3])
    low, high = pixels.aminmax(dim=0)
    boxed = model.predict(photo(truths, seed=2), boxes=torch.cat([low, high - low]))
    assert pixels_off(boxed.matrix[0], truths[1]) < 4


def test_a_file_names_the_backbone_and_holds_none_of_its_weights(model, image, poses, tmp_path):
    model.save(tmp_path / "part")
    assert all(name.startswith("state") for name in load_file(tmp_path / "part"))
    assert (tmp_path / "part").stat().st_size < 20e6  # The network has 88 MB.
    loaded = pt.load(tmp_path / "part")
    assert loaded.backbone == "dinov2"
    torch.testing.assert_close(loaded.predict(image).matrix, poses.matrix)


def test_another_device_gives_the_same_pose(model, image, poses, device):
    moved = copy.deepcopy(model).to(device, torch.float64 if device == "cpu" else torch.float32)
    found = moved.predict(image)
    assert (found.matrix.device.type, found.matrix.dtype) == (device, moved.dtype)
    assert pixels_off(found.matrix[0].float(), poses.matrix[0]) < 0.5


def test_views_without_a_mesh_depth_or_camera_teach_it_too():
    drawn = pt.render_views(MESH, (15, 35), (-10, 10), size=64, count=40)
    views = pt.Views(drawn.images, masks=drawn.masks, **drawn.poses.columns)
    model = pt.Localizer(backbone="dinov2", rolls=(40, 140)).fit(views)
    frame, truth = scenes.clutter(1, (160, 200), 6)[0], views.poses[20]
    part, mask = (planes[20].rot90(-1, (-2, -1)) for planes in (views.images, views.masks))
    frame[:, 40:104, 110:174] = part.where(mask, frame[:, 40:104, 110:174])
    found, (x, y) = model.predict(frame), (173 - truth.y, 40 + truth.x)
    assert found.found.all()
    assert torch.hypot(found.x - x, found.y - y) < 2 and (found.roll - 90).abs() < 5


def test_a_blank_gray_frame_has_no_part(model):
    found = model.predict(torch.zeros(1, 192, 256))
    assert not found.found.any() and found.score.isfinite().all()


def test_a_lattice_cuts_out_what_its_poses_point_at():
    lattice, pixels = Lattice(30.0, 20.0, 40.0, 3.0, (5, 7)), pixel_grid(torch.zeros(50, 60))
    pose = torch.tensor([2.0, -1, 10, 5, 6, 0.5])
    middle = lattice.cut(pixels[None], 3)[0, :, 4, 16]  # Of the patch 2 right and 1 up.
    torch.testing.assert_close(middle, lattice.outward(pose)[:2], atol=0.1, rtol=0)
    torch.testing.assert_close(lattice.inward(lattice.outward(pose)), pose)


TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
CONFIGS = {
    "registers": lambda: transformers.Dinov2WithRegistersConfig(patch_size=14, **TINY),
    "vit": lambda: transformers.ViTConfig(intermediate_size=16, **TINY),
    "resnet": lambda: transformers.ResNetConfig(hidden_sizes=[16] * 4, depths=[1] * 4),
}


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_folder_serves_and_other_weights_are_refused(kind, model, image, tmp_path):
    transformers.AutoModel.from_config(CONFIGS[kind]()).save_pretrained(tmp_path)
    opened = network(pt.Localizer(backbone=tmp_path).backbone, CPU)
    assert opened(torch.rand(2, 1, 3 * opened.patch, 5 * opened.patch)).shape == (2, 16, 3, 5)
    other = copy.deepcopy(model)
    other.backbone = str(tmp_path)
    with pytest.raises(pt.InputError, match="taught with other weights"):
        other.predict(image)


def test_what_is_no_backbone_is_named(model, image, tmp_path):
    with pytest.raises(pt.InputError, match="not a folder that save_pretrained wrote"):
        Network(str(tmp_path), CPU)
    text = transformers.BertConfig(vocab_size=8, intermediate_size=16, **TINY)
    transformers.AutoModel.from_config(text).save_pretrained(tmp_path)
    with pytest.raises(pt.InputError, match="BertModel, which gives no grid"):
        Network(str(tmp_path), CPU)
    with pytest.raises(pt.InputError, match="expected 'dinov2'"):
        pt.Localizer(backbone=True)
    with pytest.raises(pt.InputError, match="backbone: needs search='correlation'"):
        pt.Localizer.paper(backbone="dinov2")
    with pytest.raises(pt.InputError, match=r"backbone: .*not to one picture"):
        pt.Localizer.from_image(image, backbone="dinov2")
    untaught = copy.deepcopy(model)
    untaught.remember(replace(model.state, bank=None))
    with pytest.raises(pt.InputError, match="taught without one"):
        untaught.predict(image)


def test_it_downloads_only_what_is_not_cached_and_says_if_it_cannot(monkeypatch):
    asked = []

    def unreachable(name, local_files_only=False, **options):
        asked.append((name, local_files_only))
        raise OSError("no connection")

    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", unreachable)
    pt.Localizer(backbone="dinov2")
    assert not asked
    with pytest.raises(pt.InputError, match=r"could not be downloaded.*to a folder"):
        Network("dinov2", CPU)
    assert asked == [("facebook/dinov2-small", True), ("facebook/dinov2-small", False)]


def test_without_transformers_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(pt.InputError, match=r"posetorch\[backbone\]"):
        Network("dinov2", CPU)
