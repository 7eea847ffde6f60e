"""From a mesh and a camera to poses, with their status and covariance."""

import copy

import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation
from scipy.stats import chi2
from torch.nn import functional

import posetorch as pt
from posetorch.datasets import parts, scenes, tabletop
from posetorch.datasets.tabletop import CAMERA, Conditions
from posetorch.geometry import perspective, rotations
from posetorch.localizer.model.shape import MOST_FACES, make_shape
from posetorch.localizer.model.surface import decimated, scattered
from posetorch.localizer.model.symmetries import find_symmetries, near_spins
from posetorch.localizer.rank import confidence
from posetorch.render.shapes import box, lathe, peg

trimesh = pytest.importorskip("trimesh")


def shots(mesh, truths, **conditions):
    """Images and depth of a `mesh` at each of the `truths`."""
    taken = [
        tabletop.photograph([mesh], truth[None], Conditions(**conditions), seed)
        for seed, truth in enumerate(truths)
    ]
    return tuple(map(torch.stack, zip(*taken, strict=True)))


def errors(poses, truths):
    """(N, 6) as `covariance` has them."""
    turns = truths[:, :3, :3] @ poses.matrix[:, :3, :3].mT
    degrees = torch.tensor(Rotation.from_matrix(turns).as_rotvec(degrees=True)).float()
    return torch.cat([degrees, truths[:, :3, 3] - poses.matrix[:, :3, 3]], dim=1)


def assert_right(poses, truths, degrees=5, share=0.03):
    assert poses.status == ["found"] * len(truths)
    turns, shifts = errors(poses, truths).view(-1, 2, 3).norm(dim=2).T
    assert turns.max() < degrees and (shifts / truths[:, 2, 3]).max() < share


@pytest.fixture(scope="module")
def scene(figurine):
    """A model without colour, six true transforms, and frames of its painted part there."""
    (mesh, model), truths = figurine(1), tabletop.random_transforms(6, (430, 650), 0)
    return model, truths, *shots(mesh, truths, clutter=0.3)


def test_a_painted_part_is_found_from_its_shape_alone(scene, device):
    model, truths, images, depth = scene
    model = copy.deepcopy(model).to(device)
    assert_right(model.predict(images[:3]).to("cpu"), truths[:3])
    assert_right(model.predict(images[:3], depth[:3]).to("cpu"), truths[:3], 2, 0.005)


def test_a_black_part_before_a_mono_camera_and_a_box(scene, figurine):
    model, truths, images, _ = scene
    shape = figurine(1)[0]
    black = shots(pt.Mesh(shape.vertices, shape.faces, (0.1,) * 3), truths[:2], clutter=0.3)[0]
    middles = CAMERA.project(truths[:, :3, 3])
    boxes = torch.cat([middles - 45, torch.full_like(middles, 90)], dim=1)
    assert_right(model.predict(black.float().mean(dim=1, keepdim=True) / 255), truths[:2])
    assert_right(model.predict(images[:2], boxes=boxes[:2]), truths[:2])


def test_another_part_is_not_found(scene):
    model, truths, *_ = scene
    images, depth = shots(tabletop.figurine(7), truths[:3])
    for poses in (model.predict(images), model.predict(images, depth)):
        assert not poses.found.any() and poses.matrix.isnan().all()
        assert "found" not in poses.status


def test_rough_poses_are_refined_and_their_covariance_holds(scene):
    model, truths, images, depth = scene
    nudges = perspective.transform(
        rotations.from_vector(4 * torch.randn(6, 3)), 3 * torch.randn(6, 3)
    )
    rough = pt.Poses(matrix=truths @ nudges)
    for given, degrees, share in ((None, 4, 0.03), (depth, 1.5, 0.005)):
        poses = model.refine_poses(images, rough, given)
        assert_right(poses, truths, degrees, share)
        error = errors(poses, truths)[..., None]
        squares = (error.mT @ torch.linalg.solve(poses.covariance, error)).flatten()
        assert squares.max() < chi2.ppf(0.999, 6)
        deviations = poses.covariance.diagonal(dim1=1, dim2=2).sqrt()
        assert deviations[:, :3].max() < degrees and (deviations[:, 5] < share * poses.z).all()


def test_rough_poses_that_are_no_poses(scene):
    model, truths, images, _ = scene
    behind = truths[0] * torch.tensor([1, 1, 1, -1])
    rough = pt.Poses(matrix=torch.stack([truths[0] * torch.nan, behind, truths[0]]))
    assert model.refine_poses(images[0], rough).status == [*["no pose to refine"] * 2, "found"]
    with pytest.raises(pt.InputError, match="3 poses for 2 images"):
        model.refine_poses(images[:2], rough)


def test_a_part_beyond_the_distances_is_right_or_says_so(figurine):
    (mesh, model), truths = figurine(1), tabletop.random_transforms(4, (300, 380), 1)
    poses = model.predict(shots(mesh, truths, clutter=0.05)[0])
    assert ((poses.z / truths[:, 2, 3] - 1).abs()[poses.found] < 0.04).all()
    assert set(poses.status) & {"found", "at the limit of the sizes searched"}


def test_an_untaught_tilt_is_not_given_as_the_last_one_taught(localizer):
    truth = pt.Poses(pitch=[0, 10, 0], yaw=[45, -50, 180], roll=[0, 70, 140])
    images = pt.render.render(
        parts.part_mesh("a"), truth.rotation, size=256, background=0.45
    ).images
    poses = localizer("a").predict(images)
    assert not poses.found.any()
    assert poses.status[:2] == ["at the limit of the angles searched"] * 2


def test_depth_out_of_line_leaves_the_pose_in_the_image_and_warns(scene):
    model, truths, images, depth = scene
    with pytest.warns(UserWarning, match="aside of the colour image"):
        poses = copy.deepcopy(model).predict(images, depth.roll(12, dims=2))
    pixels = CAMERA.project(poses.matrix[:, :3, 3]) - CAMERA.project(truths[:, :3, 3])
    assert poses.found.sum() >= 5 and pixels[poses.found].norm(dim=1).max() < 3


def streaked(images):
    return functional.avg_pool2d(images / 255, (1, 7), 1, (0, 3), False, False)


@pytest.mark.parametrize("spoil", [None, streaked], ids=["sharp", "streaked"])
def test_on_a_plain_table_the_pixels_give_the_pose_under_any_blur(scene, spoil, device):
    (model, truths, *_), mesh = scene, tabletop.repainted(scene[0].mesh, 1)
    images, _ = shots(mesh, truths[:2], clutter=0, shadow=0, shine=0)
    images = spoil(images) if spoil else images
    poses = copy.deepcopy(model).to(device).predict(images).to("cpu")
    assert_right(poses, truths[:2], 0.7, 0.004)


def test_a_pin_gets_its_tilt_from_its_taper():
    pin = lathe([(-55, 0), (-55, 6), (-43, 6), (-43, 3.5), (55, 3.5), (55, 0)], 0.9, 32)
    model = pt.Localizer.from_mesh(pin, tabletop.CAMERA, distance=(380, 560), count=300)
    turns = rotations.from_angles(*torch.tensor([[0.0, 0, 0], [-20, 8, 16], [25, 100, -140]]))
    truths = perspective.transform(turns, torch.tensor([[10.0, -15, 450]] * 3))
    poses = model.predict(shots(pin, truths, clutter=0, shadow=0, shine=0)[0])
    cosines = (poses.matrix[:, :3, 0] * turns[..., 0]).sum(dim=1)
    assert poses.found.all()
    assert cosines.clamp_max(1).acos().rad2deg().max() < 4


def test_a_saved_model_keeps_its_mesh_and_camera(scene, tmp_path):
    model, _, images, _ = scene
    model.save(tmp_path / "m")
    loaded = pt.load(tmp_path / "m")
    assert loaded.mesh == model.mesh
    assert torch.equal(loaded.predict(images[0]).matrix, model.predict(images[0]).matrix)


def test_transformed_carries_the_covariance(scene):
    model, _, images, _ = scene
    poses = model.predict(images[0])
    change = perspective.transform(rotations.from_vector(torch.tensor([90.0, 0, 0])), torch.ones(3))
    moved = poses.transformed(change)
    torch.testing.assert_close(moved.matrix, change @ poses.matrix)
    swapped = poses.covariance[0].diag()[[0, 2, 1, 3, 5, 4]]
    torch.testing.assert_close(moved.covariance[0].diag(), swapped, rtol=1e-3, atol=1e-5)


def solid(made, colors=0.7):
    vertices = torch.tensor(made.vertices).float()
    return pt.Mesh(vertices, torch.tensor(made.faces), torch.ones_like(vertices) * colors)


def test_symmetries_are_the_groups_of_known_solids():
    block, prism = trimesh.creation.box((90, 60, 30)), trimesh.creation.cylinder(30, 20, sections=6)
    cone = lathe([(0, 0), (0, 30), (50, 0)], 0.7, 64)
    fine = block.subdivide_to_size(6)
    marked = solid(fine, torch.tensor((fine.vertices > 10).all(axis=1))[:, None] * 1.0)
    meshes = (solid(block), solid(prism), solid(trimesh.creation.box((40, 40, 40))), cone, marked)
    turn = rotations.from_vector(torch.tensor([20.0, 50, -30]))
    orders = [len(find_symmetries(mesh.moved((5, -80, 9), turn))) for mesh in meshes]
    assert orders == [4, 12, 24, 180, 1]


@pytest.mark.parametrize("facets", [20, 32, 50])
def test_a_hexagon_on_a_faceted_shaft_has_its_six_turns(facets):
    shaft = lathe([(-40, 0), (-40, 20), (0, 20), (0, 0)], 0.7, facets)
    head = lathe([(0, 0), (0, 30), (12, 30), (12, 0)], 0.7, 6)
    found = find_symmetries(pt.Mesh.join([shaft, head]))[:, None, :3, :3]
    near = rotations.geodesic(found, rotations.about("x", torch.arange(6) * 60)) < 1.5
    assert len(found) == 6 and near.any(dim=0).all()


def test_only_a_near_body_of_revolution_has_spins_and_they_are_about_its_axis():
    shaft = lathe([(-45, 0), (-45, 25), (10, 25), (20, 15), (45, 15), (45, 0)], 0.7)
    keyed = pt.Mesh.join([shaft, peg(6, 35, 0.7, -20, 0, 0)])
    motion = perspective.transform(rotations.from_vector(60 * torch.randn(3)), 40 * torch.randn(3))

    def spins(mesh):
        mesh = mesh.moved(motion[:3, 3], motion[:3, :3])
        surface = scattered(mesh, 2048, seed=0)[:, :6]
        return near_spins(surface, find_symmetries(mesh), torch.eye(4)[None])

    assert [spins(m) for m in (shaft, box((90, 60, 3), 0.7), box((90, 60, 40), 0.7))] == [None] * 3
    own, axis = (
        motion.inverse() @ spins(keyed) @ motion,
        torch.tensor([[-45.0, 45], [0, 0], [0, 0]]),
    )
    assert (own[:, :3, :3] @ axis + own[:, :3, 3:] - axis).abs().max() < 1.5
    degrees = own[:, 2, 1].atan2(own[:, 1, 1]).rad2deg().abs().sort().values
    assert degrees.tolist() == pytest.approx([15 * (1 + i // 2) for i in range(23)], abs=0.5)


def test_a_cans_label_tells_its_turn_and_a_blank_side_is_ambiguous():
    side = [(x, 30) for x in range(-40, 41, 4)]
    can = lathe([(-40, 0), *side, (40, 0)], 0.8, 64)
    x, y, z = can.vertices.T
    label = torch.stack([x / 100 + 0.5, (y > 0) * 0.7, (x * y > 0) * 0.7], dim=1)
    can = can.replace(colors=label.where(((z < -24) & (x.abs() < 38))[:, None], 0.8))
    model = pt.Localizer.from_mesh(can, CAMERA, distance=(400, 500), count=600)
    turns = rotations.from_angles(
        *torch.tensor([[0.0, 37, -52, 180], [15, -20, 10, 15], [0, 70, 200, 30]])
    )
    truths = perspective.transform(turns, torch.tensor([0.0, 0, 450]).expand(4, 3))
    poses = model.predict(*shots(can, truths, clutter=0.3))
    assert_right(poses[:3], truths[:3], 3, 0.005)
    assert poses.status[3] == "ambiguous: another pose fits as well"


def test_rivals_share_their_probability_and_a_duplicate_counts_once():
    odds, group = torch.tensor([[2.0, 1.9, 1.0, 0.5, -1.0]]), torch.tensor([0, 0, 1, 1, 2])
    rivals = (group[:, None] != group)[None]
    shares = torch.tensor([2.0, 1.0, -1.0, 0.0]).softmax(dim=0)  # The last is that none is right.
    torch.testing.assert_close(confidence.probability(odds, rivals, 1)[0, ::2], shares[:3])
    sharper = confidence.probability(odds, rivals, 2)[0]
    assert shares[0] < sharper[0] < odds[0, 0].sigmoid() and sharper[2] < shares[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"distance": 500}, "needs a camera"),
        ({"camera": CAMERA, "distance": (0.4, 0.9)}, "give it in mm"),
        ({"camera": CAMERA, "tilt": 3}, "tilt"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(pt.InputError, match=message):
        pt.Localizer.from_mesh(parts.part_mesh("a"), **options)


@pytest.mark.parametrize("gray", [0, 90, 255])
def test_a_pose_that_runs_out_of_a_blank_frame_scores_nothing(scene, gray):
    model = copy.deepcopy(scene[0])
    model.min_score = 0
    poses = model.predict(torch.full_like(scene[2][:1], gray))
    assert poses.score == 0 or (poses.x.abs() < 1000 and poses.y.abs() < 1000)


def test_blank_frames_and_float64(scene):
    model, truths, images, depth = scene
    blank = torch.full_like(images[:1], 90)
    assert not len(model.detect(blank)) and not model.predict(blank, 0 * depth[:1]).found.any()
    poses = copy.deepcopy(model).double().predict(images[:1], depth[:1])
    assert poses.covariance.dtype == torch.float64
    assert_right(poses.replace(matrix=poses.matrix.float()), truths[:1], 2, 0.005)


def test_a_turned_photo_is_refused_for_the_camera_that_was_taught(scene, tmp_path):
    model, _, images, _ = scene
    exif = Image.Exif()
    exif[0x0112] = 3  # Half a turn.
    Image.fromarray(images[0].permute(1, 2, 0).numpy()).save(tmp_path / "turned.jpg", exif=exif)
    with pytest.raises(pt.InputError, match="EXIF"):
        model.predict(tmp_path / "turned.jpg")


def test_a_finely_cut_mesh_has_the_edges_of_the_plain_one():
    plain = tabletop.figurine(3)
    fine = trimesh.Trimesh(plain.vertices, plain.faces, process=False).subdivide().subdivide()
    assert len(fine.faces) > MOST_FACES
    shapes = (
        make_shape(mesh, "-y", torch.zeros(3), 600)
        for mesh in (plain, pt.Mesh(fine.vertices, fine.faces, closed=plain.closed))
    )
    inner = [(shape.runs[..., 1] == 0).float().mean() for shape in shapes]
    assert abs(inner[0] - inner[1]) < 0.03


def test_slivers_that_cannot_be_collapsed_do_not_cost_the_rest_its_shape():
    both = pt.Mesh.join([tabletop.figurine(3), lathe([(-30, 0), (0, 9), (60, 0)], 0.7, 260)])
    fine = trimesh.Trimesh(both.vertices, both.faces).subdivide().subdivide()
    fewer = decimated(pt.Mesh(fine.vertices, fine.faces), 3000)
    assert len(fewer.faces) < len(fine.faces) / 3
    assert trimesh.Trimesh(fewer.vertices, fewer.faces).volume == pytest.approx(fine.volume, 0.005)


def test_a_part_with_many_creases_is_not_seen_in_flat_discs():
    steps = [(x, 30 - 3 * step) for step in range(7) for x in (6 * step - 21, 6 * step - 15)]
    cone = lathe([(-21, 8), *steps, (21, 8), (-21, 8)], 0.7, 32)
    plain = pt.Mesh(cone.vertices, cone.faces, closed=True)
    model = pt.Localizer.from_mesh(plain, CAMERA, distance=450, count=400)
    assert not model.predict(scenes.clutter(8, (240, 320))).found.any()
