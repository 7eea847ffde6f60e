"""Pictures of what a fitted model has learnt."""

import math
from functools import singledispatch

import torch
from torch import Tensor
from torchvision.utils import make_grid

from posetorch.app import drawing, plots
from posetorch.app.console import with_unit
from posetorch.bilinear.base import CropEstimator
from posetorch.core.errors import InputError
from posetorch.data.frames import to_float
from posetorch.data.views import Views
from posetorch.datasets import neighbors
from posetorch.depth.triangulation import weighted_depth
from posetorch.drawing import Sketch
from posetorch.estimator import Estimator
from posetorch.features.channels import Gray
from posetorch.geometry.poses import Poses
from posetorch.grasp.geometry import height
from posetorch.grasp.pipeline import GraspPipeline
from posetorch.localizer.estimator import Localizer


@singledispatch
def pictures(model: Estimator, example: Views) -> dict[str, bytes]:
    """PNG pictures by caption, for `model` and one `example` view."""
    return {}


def _sheet(images: Tensor, columns: int, zoom: int) -> bytes:
    """Images (n, C, H, W) side by side, each stretched to its own range."""
    grid = make_grid(images, columns, normalize=True, scale_each=True, pad_value=1)
    return drawing.encoded(Sketch(grid, zoom).canvas)


@pictures.register
@plots.literal
def _bilinear(model: CropEstimator, example: Views) -> dict[str, bytes]:
    head = model.state[0]
    lattice, size = head.lattice, head.thumbnails.size
    figure, charts = plots.panels(len(lattice.spans))
    factors = (lattice.A, lattice.B)[-len(charts) :]
    for chart, span, nodes, table in zip(
        charts, lattice.spans, lattice.nodes, factors, strict=True
    ):
        chart.plot(nodes[:, 0], table[:, 0, :5])
        chart.set(xlabel=with_unit(span.name), ylabel="factor element")
    W = lattice.W[0, :3, :8]
    # The least-norm thumbnails that the encoder takes to W; its first plane is shown.
    basis = W.flatten(0, 1) @ torch.linalg.pinv(head.encoder, rtol=1e-2)
    first_planes = basis[:, : size * size].reshape(-1, 1, size, size)
    return {
        "The first elements of each factor": plots.encoded(figure),
        "The first basis images, as far as the projection keeps them": _sheet(
            first_planes, W.shape[1], max(1, 96 // size)
        ),
    }


@pictures.register
@plots.literal
@torch.no_grad()
def _localizer(model: Localizer, example: Views) -> dict[str, bytes]:
    guess = model.predict(example)
    if not guess.column("found").item():
        return {}
    inner, steps = model.state.placement.inward(guess), torch.linspace(-1, 1, 21)
    search = model.search_of(next(example.batches()), None)
    figure, charts = plots.panels(2)
    planes = (
        (0, 1, "x (px)", "y (px)", model.state.radius / 4),
        (4, 3, "yaw (°)", "pitch (°)", 20),
    )
    for chart, (across, down, x_name, y_name, reach) in zip(charts, planes, strict=True):
        poses = inner[None].repeat(1, len(steps) ** 2, 1)
        poses[0, :, [down, across]] += reach * torch.cartesian_prod(steps, steps)
        values = search.log_likelihood(poses).view(len(steps), -1)
        chart.contourf(
            steps * reach, steps * reach, values.clamp_min(values.median() - 3 * values.std()), 20
        )
        chart.set(xlabel=x_name, ylabel=y_name)
    return {"The likelihood around the estimate, for a typical image": plots.encoded(figure)}


@pictures.register
def _grasp(model: GraspPipeline, example: Views) -> dict[str, bytes]:
    frames = next(example.batches())
    steps, (image,) = model.finder.steps(frames), frames.images
    located = steps.located[:, 0]
    first, last = (Poses(x=p[:, 0], y=p[:, 1]) for p in (located, steps.poses))
    if model.refine == "segment":
        gray = Gray()(to_float(frames.images))
        second = _sheet(model.finder.segments(gray, located)[0, :, :, ::2, ::2], 5, 1)
    else:
        covered = model.finder.covered(steps.poses[0], 1, 0.5)
        second = drawing.with_points(image, covered)
    lift = float(height(model.geometry, steps.poses[:, 2]))
    return {
        "Step 1: the edges, and the best template's centre": drawing.with_poses(
            steps.edges,
            first.replace(
                x=first.column("x") / model.state.reduction,
                y=first.column("y") / model.state.reduction,
            ),
            Poses(),
        ),
        "Step 2: the part, told from the belt": second,
        f"Step 3: the centre, {lift:.1f} mm above the belt": drawing.with_poses(
            image, last, Poses()
        ),
    }


def depth_maps(views: Views) -> dict[str, bytes]:
    """Pösl's Figure 2, for the middle one of `views`."""
    row = len(views) // 2 + math.isqrt(len(views)) // 2
    try:
        others = neighbors.choose_neighbors(views, 4)
    except InputError:
        return {}
    image, *beside = to_float(torch.stack([views.images[r] for r in (row, *others[row].tolist())]))[
        :, :3
    ]
    motions = neighbors.relative_motion(views, others, (image.shape[1], image.shape[2]))[row]
    z, trust = weighted_depth(
        image.expand(4, -1, -1, -1), torch.stack(beside)[:, None], motions[:, None]
    )
    maps = [Gray()(image[None])[0, 0], z.mean(dim=0), z[0], trust[0], z[2]]
    caption = (
        "Figure 2: an image; its weighted depth from four neighbours; that from one, and"
        " its reliability; that from another"
    )
    return {caption: _sheet(torch.stack(maps)[:, None], 5, 1)}
