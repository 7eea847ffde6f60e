"""The paper's grid search, against the likelihood itself."""

import pytest
import torch

import posetorch as pt
from posetorch.datasets import parts
from posetorch.localizer.hypotheses import Hypotheses
from posetorch.localizer.propose import grid
from posetorch.localizer.scene import Scene


@pytest.mark.parametrize("options", [{}, {"varying": True, "scales": (0.8, 1.2)}])
def test_no_other_place_or_nearby_tilt_is_likelier(options, monkeypatch):
    views = parts.part(name="a", size=96, train_side=5, test_side=2)
    model = pt.Localizer.paper(cell=4, channels=["color", "edges"], **options)
    frames = next(views.split("test")[:2].batches())
    search = model.fit(views.split("train")).search_of(frames, None)
    likelihood = search.pipeline.likelihoods[0]
    scene = Scene(search.pipeline.pyramid(frames.images, None, None, search.scales))
    best = grid.best_node(likelihood, scene, None)

    cells, tilts = torch.arange(-20.0, 21), torch.tensor([-12.0, 0, 12])
    steps = torch.cartesian_prod(cells, cells, tilts, tilts)
    turn = torch.polar(4 * best.pose[..., 5].exp(), best.pose[..., 2].deg2rad())
    poses = best.pose.repeat(1, len(steps), 1)
    poses[..., :2] += torch.view_as_real(turn * torch.complex(steps[:, 0], steps[:, 1]))
    poses[..., 3:5] = (poses[..., 3:5] + steps[:, 2:]).clamp(-24, 24)
    others = Hypotheses.of(poses, best.chart.expand(-1, len(steps)))
    most, values = (likelihood.log_likelihood(likelihood.lay(scene, h)) for h in (best, others))
    searched = ((poses[..., :2] - 47.5).abs() < 40).all(dim=2)
    assert (values <= most + 0.1)[searched].all()

    monkeypatch.setattr(grid, "_VALUES", {True: 2**15})  # So that the tilts come in several runs.
    torch.testing.assert_close(grid.best_node(likelihood, scene, None).pose, best.pose)


def test_a_lamp_on_the_table_shades_a_face_alike_at_every_pose():
    def spread(lamp):
        views = parts.sequence("c", 0, 3, size=128, lamp=lamp)
        origins = (range(9), 1, views.poses.y.round().long(), views.poses.x.round().long())
        return views.images[origins].float().std()

    # The noise is two gray levels either way.
    assert spread("table") < 2 < 5 < spread("camera")
