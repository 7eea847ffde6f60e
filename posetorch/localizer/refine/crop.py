"""`Crop`: the pixels around one part, and pictures of its mesh that line up with them."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core import constants
from posetorch.features import filters
from posetorch.geometry.camera import Camera
from posetorch.localizer.refine.sight import Rigid
from posetorch.localizer.tuning import Synthesis
from posetorch.render.mesh import Mesh
from posetorch.render.raster import pixel_means, rasterize

_CLEAR = 32  # The power of one less alpha that leaves the pixels which the part does not touch.
_DISTANT = 0.002  # The weight of the whole crop's backdrop, beside that of the pixels nearby.
_NEAR = 0.05  # The blurred alpha from which a pixel is compared.


class Crop(NamedTuple):
    """A piece of a frame.

    Attributes:
        values: (C, h, w).
        corner: (2,) the frame's first pixel in it.
        step: The frame's pixels along the side of one of its own.
        mesh: About its pivot, and upright.
        paint: (V, 1) the mesh's colours as `mixed` has the frame's, if they vary.
    """

    values: Tensor
    corner: Tensor
    step: int
    camera: Camera
    mesh: Mesh
    paint: Tensor | None = None

    def pixels(self, points: Tensor) -> Tensor:
        """(..., 2) where `points` (..., 3) are drawn, from the first pixel's outer corner."""
        return (self.camera.project(points) - self.corner + 0.5) / self.step

    def terms(self, rotation: Tensor) -> Tensor:
        """(..., V, J) each vertex under each term of a light: harmonics to the second order."""
        normals = self.mesh.normals.to(rotation) @ rotation.mT
        if not self.mesh.closed:
            normals = normals * -normals[..., 2:].sign()
        x, y, z = normals.unbind(dim=-1)
        terms = torch.stack([torch.ones_like(x), x, y, z, x * y, x * z, y * z, x * x, y * y], -1)
        return terms if self.paint is None else torch.cat([terms * self.paint, terms[..., :1]], -1)

    def drawn(self, pose: Rigid, values: Tensor | None, samples: int) -> Tensor:
        """(m, 1 + J, h, w) at m poses: the part's alpha, and its vertices' `values` (m, V, J)."""
        mesh, (rows, columns) = self.mesh, self.values.shape[1:]
        points = mesh.vertices.to(pose.point) @ pose.rotation.mT + pose.point[:, None]
        places = [self.pixels(points) * samples - 0.5, 1 / points[..., 2:]]
        screen = torch.cat(places if values is None else [*places, values], dim=2).float()
        fine = (rows * samples, columns * samples)
        row, column, hits = rasterize(screen, mesh.faces.to(screen.device), fine, mesh.closed)
        planes = (torch.ones_like(hits[:, 0]), *hits.T[1:])
        return pixel_means(row, column, planes, (len(points), rows, columns), samples).to(points)

    def backdrop(self, alpha: Tensor, reach: float) -> tuple[Tensor, Tensor]:
        """(C, h, w) carried on under each `alpha` (k, 1, h, w); and (h, w), 1 near any of them."""
        either = alpha.amax(dim=0).clamp(0, 1)
        clear = (1 - either) ** _CLEAR
        planes = torch.cat([self.values * clear, clear, either])
        nearby = filters.gaussian_blur(planes[None], reach)[0]
        sums = nearby[:-1].add(planes[:-1].mean(dim=(1, 2), keepdim=True), alpha=_DISTANT)
        return sums[:-1] / (sums[-1] + 1e-9), (nearby[-1] > _NEAR).to(sums)

    def mixed(self, pose: Rigid, tuning: Synthesis) -> "Crop":
        """In the one mix of colours that tells the part at `pose` best from the clutter nearby."""
        alpha = filters.gaussian_blur(self.drawn(pose, None, 1), 1.0)
        backdrop, near = self.backdrop(alpha, tuning.reach)
        zones = (alpha[0].flatten(), (near * (1 - alpha.amax(dim=0)) ** _CLEAR).flatten())
        away = (self.values - backdrop).flatten(1)
        part, clutter = ((away * zone) @ away.T / (zone.sum() + 1) for zone in zones)
        noise = constants.constant(part, torch.eye, len(part)) * tuning.noise**2
        ratio = torch.linalg.solve_ex(clutter + noise, part).result
        powers = (ratio / ratio.trace()).matrix_power(8)  # Each column is the leading eigenvector.
        mix = functional.normalize(powers[:, powers.norm(dim=0).argmax(keepdim=True)], dim=0)
        values = (self.values * mix[..., None]).sum(dim=0, keepdim=True)
        paint = self.mesh.colors.to(mix) @ mix.expand(3, 1) if self.mesh.painted else None
        smooth = filters.gaussian_blur(values[None], tuning.smoothing)[0]
        return self._replace(values=smooth, paint=paint)


def _damping(rows: int, columns: int) -> Tensor:
    y, x = torch.meshgrid(torch.fft.fftfreq(rows), torch.fft.rfftfreq(columns), indexing="ij")
    return torch.stack([x * x, 2 * x * y, y * y]) * (-2 * math.pi**2)


def blurred(planes: Tensor, blur: Tensor) -> Tensor:
    """`planes` (k, J, h, w) under Gaussians whose `blur` (k, 3) is their xx, xy and yy moments."""
    size = planes.shape[2:]
    gains = torch.tensordot(blur, constants.constant(planes, _damping, *size), dims=1).exp()
    return torch.fft.irfft2(torch.fft.rfft2(planes) * gains[:, None], size)
