"""Where a part's outline lies in the image, for drawing it."""

from torch import Tensor
from torch.nn import functional

from posetorch.geometry.camera import Camera
from posetorch.geometry.poses import Poses
from posetorch.localizer.features import sampling
from posetorch.localizer.model.part import Part
from posetorch.localizer.refine.sight import Rigid

_FINER = 4  # Points along a cell's side.
_ALONG = (-0.02, -0.01, 0.0, 0.01, 0.02)  # Radii along a mesh's edge, around each of its points.


def outlines(part: Part, poses: Poses, camera: Camera | None) -> list[Tensor]:
    """`Localizer.outline`: of the mesh if there is one and a camera, or else of the alpha."""
    like, metric = part.levels[-1].grid, poses.z is not None or poses.matrix is not None
    camera = camera if metric else None
    drawn = []
    for pose in part.placement.given(poses.to(like.device), camera).to(like):
        if not pose.isfinite().all():
            drawn.append(like.new_zeros(0, 2))
        elif camera is not None and part.shape is not None:
            rigid = Rigid(*part.placement.rigid(pose[None, None], camera))
            arms, tangents = rigid.turned(part.shape.edges[part.shape.view(*rigid)])
            along = like.new_tensor(_ALONG)[:, None, None] * part.shape.radius
            drawn.append(camera.project(arms[0] + along * tangents[0] + rigid.point).flatten(0, 1))
        else:
            drawn.append(_of_alpha(part, pose))
    return [pixels.cpu() for pixels in drawn]


def _of_alpha(part: Part, pose: Tensor) -> Tensor:
    level, (own, chart, *_) = part.levels[-1], part.hypotheses(pose[None, None])
    alpha = level.covered(level.basis(own[..., 3:5], chart))[0, 0]
    nearest, used = level.square()
    picture = functional.pad(alpha[nearest] * used, (1, 1, 1, 1))[None, None]
    inside = functional.interpolate(picture, scale_factor=_FINER, mode="bilinear") > alpha.max() / 2
    rim = inside & (functional.max_pool2d((~inside).to(alpha), 3, 1, 1) > 0)
    cells = (rim[0, 0].nonzero().flip(1).to(alpha) + 0.5) / _FINER - 1.5
    points = cells * level.cell + level.grid.amin(dim=1)
    return functional.pad(points, (0, 1), value=1.0) @ sampling.affine(own[0, 0]).T
