"""What `Views` keep beside their pixels, and what they refuse."""

import pytest
import torch

import posetorch as pt
from posetorch.core import records
from posetorch.render.shapes import box

BLANK = torch.zeros(2, 1, 6, 8)
MATRIX = [[600, 0, 4], [0, 600, 3], [0, 0, 1]]


def test_depth_in_metres_is_refused(bilinear):
    depth = torch.full((2, 120, 120), 0.7)
    depth[:, :70] = 0  # Not measured.
    with pytest.raises(pt.InputError, match="metres"):
        bilinear.predict(torch.rand(2, 1, 120, 120), depth=depth)
    assert (
        next(pt.Views(depth[:, None], depth=depth, depth_scale=1000).batches()).depth.max() == 700
    )


@pytest.mark.filterwarnings("error")
def test_radians_are_questioned_in_arrays():
    pt.Views(BLANK, yaw=[1.5, 3.0])
    pt.Views(BLANK, yaw=[1.5708, 31.416])
    with pytest.warns(UserWarning, match="radians"):
        pt.Views(BLANK, yaw=[1.5708, 3.1416])


def test_keys_in_a_state_keep_their_type(tmp_path):
    model = pt.Estimator()
    model.remember({1: torch.ones(2), "1": 5, 0.5: torch.zeros(1), (2, 3): {"a.b": torch.ones(1)}})
    model.save(tmp_path / "model")
    state = pt.load(tmp_path / "model", classes=[pt.Estimator]).state
    assert list(state) == [1, "1", 0.5, (2, 3)]
    assert state[1].tolist() == [1, 1] and state["1"] == 5 and state[2, 3]["a.b"] == 1


def test_rendered_views_keep_their_mesh_in_its_own_frame():
    part = box((6, 4, 2), (0.8, 0.1, 0.1))
    views = pt.render_views(part, up="z", units="cm", size=16, count=4)
    joined = pt.Views.cat([views[:1], views[2:]]).with_depth(None)
    assert joined.rendered and joined.mesh == pt.read_mesh(part, "cm")
    assert joined.mesh.vertices.amax(dim=0).tolist() == [30, 20, 10]


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("camera", lambda k1: pt.Camera(MATRIX, (k1, 0, 0, 0))),
        ("mesh", lambda gray: box((6, 4, 2), gray)),
    ],
)
def test_views_of_different_cameras_or_meshes_are_not_joined(name, make):
    first, same, other = (pt.Views(BLANK, **{name: make(value)}) for value in (0.1, 0.1, 0.2))
    assert getattr(pt.Views.cat([first, same]), name) == make(0.1)
    with pytest.raises(pt.InputError, match=f"differ in their {name}"):
        pt.Views.cat([first, other])


@pytest.mark.parametrize(
    ("cells", "rendered"),
    [("yes", True), (["TRUE", 1], True), ("no", False), (["yes", "0"], False), (None, False)],
)
def test_the_column_rendered_counts_only_if_it_says_yes(cells, rendered):
    assert pt.Views(BLANK, rendered=cells).rendered is rendered


@pytest.mark.parametrize("color", [None, 0.7])
def test_a_mesh_remembers_whether_it_is_painted(color):
    part = box((6, 4, 2), color).moved(1.0)
    tensors = {}
    saved = records.unpack(records.pack(part, tensors, set(), "mesh"), tensors, [])
    assert pt.read_mesh(saved).painted == (color is not None)
    assert (saved.colors == 0.7).all()
