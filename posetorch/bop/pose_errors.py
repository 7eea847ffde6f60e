"""The errors of one pose: MSSD, MSPD, ADD(-S) and VSD (Hodan et al., BOP Challenge 2020)."""

from collections.abc import Callable

import torch
from torch import Tensor

from posetorch.geometry.camera import Camera
from posetorch.render.mesh import Mesh
from posetorch.render.renderer import render

_SAMPLE = 64  # Vertices enough to rule out most of a body of revolution's symmetries.
_POINTS_AT_ONCE = 2**20


def _moved(transforms: Tensor, points: Tensor) -> Tensor:
    return points @ transforms[..., :3, :3].mT + transforms[..., None, :3, 3]


def _least_maximum(
    estimate: Tensor, truths: Tensor, vertices: Tensor, seen: Callable[[Tensor], Tensor]
) -> float:
    """The largest distance of a vertex as `seen`, least over the `truths` (S, 4, 4)."""

    def largest(these: Tensor, points: Tensor) -> Tensor:
        offsets = seen(_moved(estimate, points)) - seen(_moved(these, points))
        return offsets.norm(dim=2).amax(dim=1)

    floors = largest(truths, vertices[:: 1 + len(vertices) // _SAMPLE])
    best = largest(truths[floors.argmin()][None], vertices)
    runs = truths[floors < best].split(1 + _POINTS_AT_ONCE // len(vertices))
    return float(torch.cat([best, *(largest(run, vertices) for run in runs)]).min())


def errors(
    estimate: Tensor, truth: Tensor, vertices: Tensor, same: Tensor, camera: Tensor
) -> dict[str, float]:
    """MSSD (mm), MSPD (pixels) and ADD (mm) of one pose; ADD-S if there are symmetries.

    Args:
        estimate, truth: (4, 4) from the mesh to the camera.
        vertices: (V, 3).
        same: (S, 4, 4) the mesh's symmetries, with the identity.
        camera: (3, 3).
    """

    def pixels(points: Tensor) -> Tensor:
        return (points @ camera.T)[..., :2] / points[..., 2:]

    ours, true = _moved(estimate, vertices), _moved(truth, vertices)
    if len(same) == 1:
        add = float((ours - true).norm(dim=1).mean())
    else:
        from scipy.spatial import KDTree

        add = float(KDTree(ours.numpy()).query(true.numpy())[0].mean())
    return {
        "mssd": _least_maximum(estimate, truth @ same, vertices, lambda points: points),
        "mspd": _least_maximum(estimate, truth @ same, vertices, pixels),
        "add": add,
    }


def ray_lengths(camera: Camera, size: tuple[int, int]) -> Tensor:
    """(H, W) what turns each pixel's depth along z into its distance from the camera."""
    rows, columns = (torch.arange(side, dtype=torch.float32) for side in size)
    return camera.rays(torch.stack(torch.meshgrid(columns, rows, indexing="xy"), 2)).norm(dim=2)


def rendered_depth(mesh: Mesh, pose: Tensor, camera: Camera, size: tuple[int, int]) -> Tensor:
    """(H, W) mm along z, and 0 off the mesh. A mesh that reaches behind the camera is unseen."""
    pose = pose.float()
    if (_moved(pose, mesh.vertices)[:, 2] <= 0).any():
        return torch.zeros(size)
    seen = render(mesh, pose[:3, :3], pose[:3, 3], size=size, camera=camera, samples=1)
    return seen.depth[0]


def vsd(estimate: Tensor, truth: Tensor, measured: Tensor, delta: float, taus: Tensor) -> Tensor:
    """(T,) the share of the visible surface that is missed, or misplaced by each of `taus`.

    Args:
        estimate, truth: (H, W) distances to the mesh at each pose, in mm; 0 off it.
        measured: (H, W) the sensor's distances. Where it is 0 the mesh counts as visible.
        delta: How far behind the measured surface the mesh may lie and be visible, in mm.
        taus: (T,) mm.
    """
    either = (estimate > 0) | (truth > 0)
    estimate, truth, measured = estimate[either], truth[either], measured[either]
    unhidden = (measured + delta).where(measured > 0, torch.inf)
    theirs = (truth > 0) & (truth <= unhidden)
    ours = (estimate > 0) & ((estimate <= unhidden) | theirs)
    right = (estimate - truth)[ours & theirs].abs() < taus[:, None]
    return 1 - right.sum(dim=1) / (ours | theirs).sum().clamp_min(1)
