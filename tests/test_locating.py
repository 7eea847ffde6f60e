"""Drawing, video, unlabelled folders, and the commands `detect` and `track`."""

import json
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image
from test_commands import rows

import posetorch as pt
from posetorch.app.report import worst_first
from posetorch.datasets import films, parts, scenes
from posetorch.datasets.recordings import read_recording
from posetorch.geometry.perspective import transform
from posetorch.io import video

CAMERA = pt.Camera([[280, 0, 79.5], [0, 280, 59.5], [0, 0, 1]], size=(160, 120))
RED, GREEN = torch.tensor([255, 59, 48]), torch.tensor([46, 204, 64])


def save(image, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(image.movedim(0, -1).numpy() if image.ndim == 3 else image.numpy()).save(path)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """A folder with the parts b and c, taught for a small camera."""
    folder = tmp_path_factory.mktemp("weights")
    narrow = {"pitch": (-20, 20), "yaw": (-20, 20), "rolls": (-40, 40), "count": 60}
    for name in "bc":
        model = pt.Localizer.from_mesh(parts.part_mesh(name), CAMERA, distance=(540, 660), **narrow)
        model.save(folder / f"{name}.safetensors")
    return folder


@pytest.fixture(scope="module")
def scene():
    """An image of b on the left and c on the right, and their poses."""
    turns = pt.Poses(pitch=[8, -6], yaw=[-5, 9], roll=[20, -15]).rotation
    truth = transform(turns, torch.tensor([[-80.0, -30, 600], [80, 35, 590]]))
    return films.still([parts.part_mesh(name) for name in "bc"], truth, CAMERA)[0], truth


def test_draw_puts_each_pose_on_its_own_image():
    images = torch.zeros(3, 1, 100, 200, dtype=torch.uint8)
    poses = pt.Poses(x=[50, 150], y=40, roll=[0, 90], image_index=[2, 2])
    drawn = pt.draw(images, poses)
    assert drawn.shape == (3, 3, 100, 200) and not drawn[:2].any() and not images.any()
    for x, y, color in ((70, 40, RED), (50, 60, GREEN), (150, 60, RED), (130, 40, GREEN)):
        assert (drawn[2, :, y, x] == color).all()
    with pytest.raises(pt.InputError, match="one for each of 3 images"):
        pt.draw(images, poses.replace(image_index=None))
    assert pt.draw(images[0], pt.Poses(yaw=30.0, score=0.1).judged(0.5)).any()


def test_draw_follows_the_parts_outline(weights, scene):
    model, pose = pt.load(weights / "b.safetensors"), scene[1][0]
    mask = pt.render.render(model.mesh, pose[:3, :3], pose[:3, 3], size=(120, 160), camera=CAMERA)
    poses = model.refine_poses(scene[0], pt.Poses(matrix=pose[None])).replace(score=None)
    red, green, blue = pt.draw(torch.zeros_like(scene[0]), poses, model, CAMERA)[0]
    outline, part = ((red > 250) & (green > 200) & (blue < 50)).nonzero(), mask.masks[0].nonzero()
    for got, want in zip(outline.aminmax(dim=0), part.aminmax(dim=0), strict=True):
        assert (got - want).abs().max() <= 2


@pytest.mark.parametrize("suffix", [".mp4", ".avi", ".webm"])
def test_a_video_round_trip_with_odd_sides(suffix, tmp_path):
    with video.writing(file := tmp_path / f"a: b{suffix}", Fraction(10)) as append:
        for level in (40, 120, 200):
            append(np.full((33, 47, 3), (level, 90, 20), np.uint8))
    (views,) = read_recording(file).chunks
    assert np.diff(views.labels["time"]) == pytest.approx([0.1, 0.1])
    assert views.images.shape == (3, 3, 34, 48)
    want = torch.tensor([[level, 90, 20] for level in (40, 120, 200)])
    assert (views.images[:, :, 16, 20] - want).abs().max() <= 4


def test_a_broken_video_is_refused(tmp_path):
    (tmp_path / "film.mp4").write_text("not a film")
    with pytest.raises(pt.InputError, match="not a readable video"):
        read_recording(tmp_path / "film.mp4")


def test_depth_files_are_paired_by_their_numbers(tmp_path):
    for number in (10, 2):
        save(torch.zeros(3, 4, 4, dtype=torch.uint8), tmp_path / f"rgb/color_{number}.png")
        depth = torch.full((4, 4), 1000 * number).to(torch.uint16)
        save(depth, tmp_path / f"depth/depth_{number:03d}.png")
    (views,) = read_recording(tmp_path, depth_scale=0.1).chunks
    assert views.names == ["color_2.png", "color_10.png"]
    assert views.depth[:, 0, 0].tolist() == pytest.approx([200, 1000])
    (tmp_path / "depth/depth_010.png").unlink()
    with pytest.raises(pt.InputError, match=r"such as color_10\.png"):
        read_recording(tmp_path)


def test_detect_several_parts_for_a_robot(cli, weights, scene):
    image, truth = scene
    save(image, "photos/both.jpg")
    save(films.still([parts.part_mesh("b")], truth[:1], CAMERA)[0], "photos/both.png")
    to_robot = transform(pt.Poses(roll=90).rotation[0], torch.tensor([100.0, 0, 50]))
    Path("robot.json").write_text(json.dumps(to_robot.tolist()))
    words = ["detect", f"weights={weights}", "input=photos", "camera_to_robot=robot.json"]
    assert cli(*words, "overlays=drawn")[0] == 0
    found = sorted(rows("detections.csv"), key=lambda row: (row["image"], row["part"]))
    assert [row["image"][-3:] + row["part"] for row in found] == ["jpgb", "jpgc", "pngb"]
    for row, pose in zip(found, truth[[0, 1, 0]], strict=True):
        for prefix, want in (("t", pose), ("robot_t", to_robot @ pose)):
            got = [float(row[prefix + axis]) for axis in "xyz"]
            assert got == pytest.approx(want[:3, 3].tolist(), abs=15)
    drawn = pt.Views(sorted(Path("drawn").iterdir())).images
    assert (drawn[..., 100:] == RED[:, None, None]).all(dim=1).any(dim=(1, 2)).tolist() == [1, 0]
    assert "already exists" in cli(*words, "overlays=drawn")[2]
    assert cli(*words, "counts={b:0,c:1}")[0] == 0
    assert [row["part"] for row in rows("detections.csv")] == ["c"]


def test_search_options_change_a_saved_model(cli, weights, scene):
    save(scene[0], "photo.png")
    listed = f"weights={weights}/b.safetensors,{weights}/c.safetensors"
    narrower = ["model.rolls=[-40,0]", "overlays=a.png"]
    assert cli("predict", listed, "input=photo.png", *narrower)[0] == 0
    b, c = rows("predictions.csv")
    assert (b["found"], c["part"], c["status"]) == ("False", "c", "found")
    assert b["status"] != "found"
    assert Image.open("a.png").size == (160, 120)
    assert "applies when fitting" in cli("predict", listed, "input=photo.png", "seed=1")[2]


def test_track_a_video(cli, weights):
    views = films.film(parts.part_mesh("b"), CAMERA, 600)[:5]
    with video.writing("film.mp4") as append:
        for image in (scenes.clutter(1, (120, 160))[0], *views.images):
            append(image.movedim(0, -1).numpy())
    words = [f"weights={weights}/b.safetensors", "input=film.mp4", "overlays=drawn.mp4"]
    assert cli("track", *words)[0] == 0
    table = rows("track.csv")
    assert {row["frame"] for row in table} == set("012345") and table[0]["found"] == "False"
    held = table[-3:]
    assert len({row["track_id"] for row in held}) == 1
    assert [float(row["x"]) for row in held] == pytest.approx(views.poses.x[-3:].tolist(), abs=2)
    with av.open("drawn.mp4") as drawn:
        assert drawn.streams.video[0].frames == 6


def test_fit_from_one_picture(cli):
    image = scenes.clutter(1, (120, 160), seed=3)[0]
    save(image, "taught.png")
    save(image.roll((7, 12), (1, 2)), "moved.png")
    taught = ["data.image=taught.png", "data.box=[50,30,60,50]", "data.origin=[60,40]"]
    assert cli("fit", *taught, "model.rolls=[-10,10]")[0] == 0
    assert cli("detect", "weights=model.safetensors", "input=moved.png", "counts=1")[0] == 0
    (row,) = rows("detections.csv")
    assert [float(row[n]) for n in ("x", "y", "roll")] == pytest.approx([72, 47, 0], abs=0.5)


def test_worst_cases_begin_with_wrong_poses_that_were_found():
    error = torch.tensor([1, torch.nan, 20, 3, 0.5, 90])
    found, failed = ~error.isnan(), torch.tensor([0, 1, 1, 0, 1, 1]).bool()
    assert worst_first(error, found, failed) == [5, 2, 4, 1, 3, 0]
