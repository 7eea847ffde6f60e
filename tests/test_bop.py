"""The BOP benchmark's layouts, scores and results file, and the command that runs it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image
from test_commands import composed, metrics, rows

import posetorch as pt
from posetorch.app.data import read_labelled
from posetorch.bop.scoring import matches
from posetorch.datasets import parts
from posetorch.datasets.bop import with_cameras
from posetorch.datasets.bop_layout import Split
from posetorch.geometry.perspective import transform, upright

SIZE = (120, 160)
MESHES = {1: parts.part_mesh("c"), 4: parts.part_mesh("b")}
# For each image: its principal point's x, and each instance's id, place and visible share.
IMAGES = {
    2: (76.0, [(1, (400, 0), 0.05), (1, (-75, -45), 1.0), (1, (70, 40), 0.9)]),
    7: (84.0, [(4, (-70, 30), 1.0), (1, (70, -35), 1.0)]),
}
TARGETS = [(2, 1, 2), (7, 1, 1), (7, 4, 1)]


def write_json(path, value):
    path.write_text(json.dumps(value))


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A data set with T-LESS's folders and cameras, and ITODD's TIFF depth."""
    root = tmp_path_factory.mktemp("bop") / "my_set"
    scene = root / "test_primesense" / "000003"
    for folder in (scene / "rgb", scene / "depth", root / "models_cad"):
        folder.mkdir(parents=True)
    for obj_id, mesh in MESHES.items():
        colors = (255 * mesh.colors).byte().numpy()
        file = root / "models_cad" / f"obj_{obj_id:06d}.ply"
        trimesh.Trimesh(mesh.vertices, mesh.faces, vertex_colors=colors, process=False).export(file)
    write_json(root / "models_cad/models_info.json", {key: {"diameter": 120} for key in MESHES})
    cameras, truth, info = {}, {}, {}
    for im_id, (cx, instances) in IMAGES.items():
        K = [[280, 0, cx], [0, 280, 60], [0, 0, 1]]
        turns = pt.Poses(pitch=[8, -9, 5], yaw=[-6, 10, 12], roll=[10, -12, 4]).rotation
        turns = turns[: len(instances)]
        shifts = torch.tensor([[*place, 600.0] for _, place, _ in instances])
        ids = [obj_id for obj_id, _, _ in instances]
        placed = list(zip(ids, turns, shifts, strict=True))
        whole = pt.Mesh.join([MESHES[i].moved(t, R) for i, R, t in placed])
        seen = pt.render.render(whole, torch.eye(3), (0, 0, 0), size=SIZE, camera=K, background=0.1)
        Image.fromarray(seen.images[0].movedim(0, -1).numpy()).save(scene / f"rgb/{im_id:06d}.png")
        depth = (10 * seen.depth[0]).numpy().astype(np.uint16)
        Image.fromarray(depth).save(scene / f"depth/{im_id:06d}.tif")
        cameras[im_id] = {"cam_K": sum(K, []), "depth_scale": 0.1}  # noqa: RUF017
        truth[im_id] = [
            {"obj_id": i, "cam_R_m2c": R.flatten().tolist(), "cam_t_m2c": t.tolist()}
            for i, R, t in placed
        ]
        info[im_id] = [{"visib_fract": share, "bbox_obj": [-1] * 4} for _, _, share in instances]
    for name, value in (("camera", cameras), ("gt", truth), ("gt_info", info)):
        write_json(scene / f"scene_{name}.json", value)
    write_targets(root, TARGETS)
    return root


def write_targets(root, targets):
    listed = [{"scene_id": 3, "im_id": i, "obj_id": o, "inst_count": n} for i, o, n in targets]
    write_json(root / "test_targets_bop19.json", listed)


@pytest.fixture
def root(written, tmp_path):
    return Path(shutil.copytree(written, tmp_path / written.name))


def views_of(root, obj_id=1):
    return pt.read_views(root / "test_primesense", object=obj_id)


def score(poses, root):
    return pt.bop.score(poses, views_of(root), root / "models_cad")


def test_ground_truth_scores_perfectly(root):
    lines = []
    for obj_id in MESHES:
        views = views_of(root, obj_id)
        pt.bop.write_results(root / "one.csv", views.poses, views)
        header, *own = (root / "one.csv").read_text().splitlines()
        lines += own
    (root / "all.csv").write_text("\n".join([header, *lines]))
    names = [
        f"{name}_recall" for name in ("mssd", "mspd", "vsd", "add", "average", "bop19_average")
    ]
    assert pt.bop.score_results(root / "all.csv", root) == dict.fromkeys(names, 1) | {"targets": 4}
    assert score(views_of(root).poses, root) == dict.fromkeys(names, 1) | {"targets": 3}


def test_detections_are_matched_by_image_and_only_the_best_count(root):
    truth = views_of(root).poses.matrix  # Rows 0 to 2 are image 2, and row 3 is image 7.

    def recall(instances, images, scores):
        poses = pt.Poses(matrix=truth[instances], image_index=images, score=scores)
        return score(poses, root)["bop19_average_recall"]

    assert recall([3, 2, 1], [3, 0, 0], [0.9, 0.8, 0.7]) == 1
    assert recall([1, 1, 2, 2, 3], [1, 2, 1, 2, 3], [0.9, 0.9, 0.8, 0.8, 0.7]) == 1
    assert recall([3, 2, 1], [0, 3, 3], [0.9, 0.8, 0.7]) == 0
    assert recall([0, 1, 2], [0, 0, 0], [0.9, 0.8, 0.7]) == pytest.approx(1 / 3)
    assert recall([], [], []) == 0
    poses = pt.Poses(matrix=truth[[3, 1]], image_index=[3, 2], score=0.5)
    pt.bop.write_results(root / "r.csv", poses, views_of(root), 0.25)
    assert [(row["im_id"], row["time"]) for row in rows(root / "r.csv")] == [
        ("7", "0.25"),
        ("2", "0.25"),
    ]


def test_matching_agrees_with_a_plain_loop():
    errors, thresholds = torch.rand(5, 4, 3), torch.linspace(0.1, 0.9, 6)
    got = matches(errors, thresholds)
    for kind in range(3):
        for column, threshold in enumerate(thresholds):
            free = set(range(4))
            for row, line in enumerate(errors[..., kind]):
                near = [truth for truth in free if line[truth] < threshold]
                assert got[row, kind, column] == bool(near)
                free -= {min(near, key=line.__getitem__, default=None)}


def test_errors_are_the_least_over_a_continuous_symmetry():
    points, same = 50 * torch.randn(500, 3).double(), pt.symmetries("z:inf")
    turns = pt.Poses(pitch=[10, 14], yaw=[20, 17], roll=[0, 100]).rotation.double()
    estimate, truth = transform(turns, turns.new_tensor([[0, 0, 700], [5, 0, 710]]))
    K = turns.new_tensor([[500, 0, 0], [0, 500, 0], [0, 0, 1]])
    each = [pt.bop.errors(estimate, truth @ turn, points, same[:1], K) for turn in same]
    got = pt.bop.errors(estimate, truth, points, same, K)
    for name in ("mssd", "mspd"):
        assert got[name] == pytest.approx(min(errors[name] for errors in each))


def test_vsd_counts_only_what_the_sensor_could_see():
    #               right, 8 off, missed, extra, hidden, hidden extra, not measured
    truth = torch.tensor([[500.0, 500, 500, 0, 500, 0, 500]])
    estimate = torch.tensor([[500.0, 508, 0, 500, 530, 500, 500]])
    measured = torch.tensor([[500.0, 490, 500, 900, 400, 400, 0]])
    shares = pt.bop.vsd(estimate, truth, measured, 15, torch.tensor([5, 10]))
    assert shares.tolist() == pytest.approx([3 / 5, 2 / 5])


def test_a_shift_along_the_ray_fails_the_thresholds_below_it(root):
    matrix = views_of(root).poses.matrix
    matrix[:, :3, 3] *= 1 + 27 / matrix[:, :3, 3].norm(dim=1, keepdim=True)  # 0.225 diameters.
    figures = score(pt.Poses(matrix=matrix), root)
    assert figures["mssd_recall"] == pytest.approx(0.6) and figures["add_recall"] == 0
    assert 0.3 < figures["vsd_recall"] <= 0.6


def test_the_targets_file_and_models_eval_are_followed(root):
    write_targets(root, [(2, 1, 1)])
    views = views_of(root)
    assert views.labels["target"] == [False, True, False, False]
    off = pt.Poses(matrix=views.poses.matrix + transform(torch.zeros(3, 3), torch.ones(3) * 5))
    assert score(off, root)["mssd_recall"] == pytest.approx(0.9)
    shutil.copytree(root / "models_cad", root / "models_eval")
    write_json(root / "models_eval/models_info.json", {1: {"diameter": 200}})
    assert score(off, root)["mssd_recall"] == 1
    write_targets(root, [(2, 1, 1), (9, 1, 1)])
    with pytest.warns(UserWarning, match="1 of its images are not in"):
        views_of(root)
    (root / "test_targets_bop19.json").unlink()
    assert views_of(root).labels["target"] == [False, True, True, True]


def test_each_image_has_its_camera_and_depth_in_millimetres(root):
    views = views_of(root)
    assert [(len(v), float(v.camera.matrix[0, 2])) for v in with_cameras(views)] == [
        (3, 76),
        (1, 84),
    ]
    assert views.camera is None and 550 < views.depth.max() < 650
    assert Split.find(root).results_name == "posetorch_myset-test.csv"
    with pytest.raises(pt.InputError, match="has test_primesense"):
        Split.find(root, "val")


def test_a_split_without_ground_truth(root):
    for file in root.glob("*/*/scene_gt*.json"):
        file.unlink()
    views = views_of(root, 4)
    assert views.labels["im_id"] == [7] and not views.poses.columns
    poses = pt.Poses(matrix=torch.eye(4)[None])
    pt.bop.write_results(root / "r.csv", poses, views)
    assert rows(root / "r.csv")[0]["obj_id"] == "4"
    with pytest.raises(pt.InputError, match="no ground truth"):
        pt.bop.score(poses, views, root / "models_cad")


def test_up_reaches_a_split_of_one_object(root):
    truth = root / "test_primesense/000003/scene_gt.json"
    truth.write_text(truth.read_text().replace('"obj_id": 4', '"obj_id": 1'))
    cfg = composed(f"data.path={truth.parents[1]}", "data.mesh=part.ply", "data.up=z")
    lying = views_of(root).poses.rotation
    torch.testing.assert_close(read_labelled(cfg).poses.rotation, lying @ upright("z").T)


def test_the_command_teaches_searches_and_scores(cli, root):
    narrow = ["data.up=-y", "data.pitch=[-25,25]", "data.yaw=[-25,25]", "data.count=60"]
    narrow += ["data.distance=[540,660]", "model.rolls=[-30,30]"]
    assert cli("bop", "data.path=my_set", *narrow, "bop.jobs=2", "out=run")[0] == 0
    figures, table = metrics("run"), rows("run/posetorch_myset-test.csv")
    assert figures["targets"] == 4 and figures["bop19_average_recall"] > 0.9
    assert [(int(r["im_id"]), int(r["obj_id"])) for r in table] == [(2, 1), (2, 1), (7, 1), (7, 4)]
    assert len({(row["im_id"], row["time"]) for row in table}) == 2
    assert [row["targets"] for row in rows("run/objects.csv")] == ["3", "1", "4"]

    for file in root.glob("*/*/scene_gt*.json"):
        file.unlink()
    again = ["bop", "data.path=my_set", "weights=run/models", "data.object=4", "depth=none"]
    status, printed, _ = cli(*again, "out=blind")
    (row,) = rows("blind/posetorch_myset-test.csv")
    assert status == 0 and "no ground truth" in printed
    assert [float(v) for v in row["t"].split()] == pytest.approx([-70, 30, 600], abs=15)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("data.object=9", "9 is no target"),
        ("model=bilinear", "needs model=localizer"),
        ("data.distance=[1,2]", "distance"),
        ("data.units=m", "bop takes only"),
    ],
)
def test_the_command_refuses_bad_input_and_leaves_nothing(option, message, cli, root):
    status, _, errors = cli("bop", "data.path=my_set", option, "out=run")
    assert status == 2 and message in errors and not list(Path().glob("run/*"))
