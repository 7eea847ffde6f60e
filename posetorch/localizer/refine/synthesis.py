"""Render and compare: the mesh is drawn, lit and blurred to match every pixel around it.

An outline tells the tilt of a pin or a plate badly, and blur moves it. The pixels tell far more,
where one smooth light and a smooth backdrop explain them.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import constants
from posetorch.core.linalg import solve_positive
from posetorch.core.trees import rows_of
from posetorch.features import filters
from posetorch.geometry import perspective
from posetorch.localizer.refine.crop import Crop, blurred
from posetorch.localizer.refine.sight import Rigid
from posetorch.localizer.tuning import Synthesis
from posetorch.search import overlay

# A step is two tilts and a roll in degrees, x and y in the crop's pixels, and a log distance.
_TILTS, _LONGEST = 2, (20.0, 20.0, 20.0, 8.0, 8.0, 0.2)
_STEP = len(_LONGEST)
_OFF_OUTLINE = 0.02  # Of alpha times one less alpha, blurred.
_RIDGE = 0.01  # Pixels' worth, on each term of the light.
_MOST_SLANT = 0.95  # The correlation between a blur's x and y.


class Fit(NamedTuple):
    """k poses of one part.

    Attributes:
        pose: With (k, 3, 3) and (k, 3).
        blur: (k, 3) as `blurred` takes it.
        tilts: (k, 2, 6) steps that tilt the part and otherwise change its picture least.
        unexplained: (k,) the share of the part's contrast with the backdrop that is left over.
        outlying: (k,) the log of how much more is left along the outline than elsewhere, which
            tells a look-alike from the part under a light that is modelled badly.
    """

    pose: Rigid
    blur: Tensor
    tilts: Tensor
    unexplained: Tensor
    outlying: Tensor

    @classmethod
    def at(cls, pose: Rigid, tuning: Synthesis) -> "Fit":
        """Before any step."""
        one = torch.ones_like(pose.point[:, :1])
        blur = one * constants.like(one, 1, 0, 1) * (tuning.smoothing**2 + tuning.sharp)
        tilts = one[..., None] * constants.constant(one, torch.eye, _TILTS, _STEP)
        return cls(pose, blur, tilts, one[:, 0], one[:, 0])


class _Pictures(NamedTuple):
    """k lit and blurred pictures beside a crop, each (k, 1, h, w) unless it says otherwise.

    Attributes:
        terms: (k, J, h w) the part under each term of the `light` (k, J).
        drawn: The part before its `backdrop`.
        near: 1 for the pixels that are compared.
    """

    terms: Tensor
    light: Tensor
    drawn: Tensor
    backdrop: Tensor
    near: Tensor
    residuals: Tensor


def descended(crop: Crop, fit: Fit, tuning: Synthesis, best: float = math.inf) -> Fit | None:
    """Those of the `fit` that explain the crop after their steps, best first; or None.

    A pose is dropped once it will hardly rival the others, or one that leaves `best` unexplained.
    """
    earlier = torch.tensor(math.inf)
    for step in range(tuning.steps):
        samples = tuning.samples if step and best < tuning.explained else tuning.rough_samples
        fit, pictures = _compared(crop, fit, samples[0], tuning)
        now = fit.unexplained.cpu()
        best = min(best, float(now.min()))
        enough = min(tuning.explained, tuning.rivals * (best + tuning.least))
        kept = now < enough + min(tuning.hope[0], tuning.hope[1] * best) * tuning.fading**step
        kept &= now * (now / earlier).clamp_max(1) ** tuning.ahead < tuning.explained
        if step == tuning.steps - 1 or not (kept & (now < tuning.settled * earlier)).any():
            break
        rows, earlier = kept.nonzero()[:, 0].tolist(), now[kept]
        fit = _stepped(crop, rows_of(fit, rows), rows_of(pictures, rows), samples[1], tuning)
    rows = [row for row in now.argsort().tolist() if now[row] < tuning.explained]
    return rows_of(fit, rows) if rows else None


def _compared(crop: Crop, fit: Fit, samples: int, tuning: Synthesis) -> tuple[Fit, _Pictures]:
    """The `fit` with what its pictures leave under the best light; and those pictures."""
    planes = crop.drawn(fit.pose, crop.terms(fit.pose.rotation), samples)
    alpha, terms = blurred(planes, fit.blur).tensor_split([1], dim=1)
    backdrop, near = crop.backdrop(alpha, tuning.reach)
    behind, terms = (1 - alpha) * backdrop, terms.flatten(2)
    wanted = terms @ (crop.values - behind).flatten(2).mT
    ridge = _RIDGE * constants.constant(terms, torch.eye, terms.shape[1])
    light = solve_positive(terms @ terms.mT + ridge, wanted[..., 0])
    drawn = behind + (light[:, None] @ terms).view_as(behind)
    residuals = (drawn - crop.values) * near
    left = residuals.square() / ((crop.values - backdrop) * near).square().sum()
    outline = filters.gaussian_blur((alpha * (1 - alpha)).relu(), 1.0)
    zones = torch.cat([outline, near * (outline < _OFF_OUTLINE)], dim=1)
    means = (zones * left).sum(dim=(2, 3)) / (zones.sum(dim=(2, 3)) + 1)
    means = means + tuning.harmless / near.sum()
    fit = fit._replace(
        unexplained=left.sum(dim=(1, 2, 3)).nan_to_num(1),
        outlying=(means[:, 0] / means[:, 1]).log(),
    )
    backdrop, near = backdrop.expand_as(drawn), near.expand_as(drawn)
    return fit, _Pictures(terms, light, drawn, backdrop, near, residuals)


def _moved(crop: Crop, pose: Rigid, steps: Tensor) -> Rigid:
    """After `steps` (..., 6), which turn about the axes of the ray to the part."""
    longest = constants.like(steps, *_LONGEST)
    steps = steps.nan_to_num().clamp(-longest, longest)
    turn = (perspective.facing(pose.point) @ steps[..., :3, None])[..., 0]
    aside = steps[..., 3:5] * pose.point[..., 2:] * (crop.step / crop.camera.focal)
    rotation, point = pose.moved(torch.cat([turn, functional.pad(aside, (0, 1))], dim=-1))
    return Rigid(rotation, point * steps[..., 5:].exp())


def _tilt_slopes(
    crop: Crop, fit: Fit, pictures: _Pictures, samples: int, tuning: Synthesis
) -> Tensor:
    """(k, 2, h, w) along `Fit.tilts`, from pictures either way, since a tilt shows new faces."""
    steps = torch.cat([fit.tilts, -fit.tilts], dim=1) * tuning.nudge
    rotation, point = _moved(crop, Rigid(*(field[:, None] for field in fit.pose)), steps)
    shades = crop.terms(rotation) @ pictures.light[:, None, :, None]
    poses = Rigid(rotation.flatten(0, 1), point.flatten(0, 1))
    planes = crop.drawn(poses, shades.flatten(0, 1), samples)
    alpha, shade = planes.unflatten(0, shades.shape[:2]).unbind(dim=2)
    ahead, back = (shade - alpha * pictures.backdrop).chunk(2, dim=1)
    return blurred((ahead - back) / (2 * tuning.nudge), fit.blur)


def _slopes(drawn: Tensor, centres: Tensor) -> Tensor:
    """(k, 7, h, w) of pictures (k, 1, h, w): along a step's last four numbers, and the blur's."""
    dx, dy = (change / 2 for change in filters.differences(drawn))
    (dxx, dxy), (_, dyy) = filters.differences(dx), filters.differences(dy)
    x, y = (filters.pixel_grid(drawn) + 0.5 - centres[:, :, None, None]).split(1, dim=1)
    rolled, further = (y * dx - x * dy).deg2rad(), x * dx + y * dy
    return torch.cat([rolled, -dx, -dy, further, dxx / 4, dxy / 2, dyy / 4], dim=1)


def _stepped(crop: Crop, fit: Fit, pictures: _Pictures, samples: int, tuning: Synthesis) -> Fit:
    """After one Gauss-Newton step on the poses, the blur and the light together."""
    residuals, near = pictures.residuals, pictures.near
    flat = _slopes(pictures.drawn, crop.pixels(fit.pose.point)) * near
    tilted = _tilt_slopes(crop, fit, pictures, samples, tuning)
    planes = torch.cat([residuals, tilted, flat], dim=1)
    variance = residuals.square().sum(dim=(2, 3)) / near.sum(dim=(2, 3)) + 1e-12
    rows = torch.cat([planes.flatten(2), pictures.terms], dim=1) * variance.rsqrt()[..., None]
    system = overlay.linearize(rows[:, :, None], tuning.tail).system
    gradient, curvature = system[..., 0], system[..., 1:]
    loose = [1e-6] * (gradient.shape[1] - _TILTS)
    prior = constants.like(system, *[tuning.tilting**-2] * _TILTS, *loose)
    curvature = curvature + (prior + tuning.damping * curvature.diagonal(0, 1, 2)).diag_embed()
    change = -solve_positive(curvature, gradient)
    tilt, rest, blur, _ = change.tensor_split([_TILTS, _STEP, _STEP + 3], dim=1)
    steps = (tilt[:, None] @ fit.tilts)[:, 0] + functional.pad(rest, (_TILTS, 0))
    # What the rest can undo of a tilt goes into it, so that its next slopes are of what remains.
    others = curvature[:, None, _TILTS:, _TILTS:].expand(-1, _TILTS, -1, -1)
    undone = solve_positive(others, curvature[:, :_TILTS, _TILTS:])[..., : _STEP - _TILTS]
    xx, xy, yy = (fit.blur + blur).unbind(dim=1)
    xx, yy = xx.clamp(*tuning.blurs), yy.clamp(*tuning.blurs)
    most = _MOST_SLANT * (xx * yy).sqrt()
    return fit._replace(
        pose=_moved(crop, fit.pose, steps),
        blur=torch.stack([xx, xy.clamp(-most, most), yy], dim=1),
        tilts=fit.tilts - functional.pad(undone, (_TILTS, 0)),
    )
