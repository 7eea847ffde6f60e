"""Depth from displacement under orthographic projection (Pösl, section 3)."""

import torch
from torch import Tensor

from posetorch.core import constants
from posetorch.core.errors import InputError
from posetorch.depth.phase import displacement, sample
from posetorch.features.filters import pixel_grid
from posetorch.geometry.poses import as_tensor

LEAST_PARALLAX = 2e-3  # Pixels of motion per pixel of depth: a turn of about 0.1 degree.


def weighted_depth(image: Tensor, neighbors: Tensor, transforms: Tensor) -> tuple[Tensor, Tensor]:
    """The mean over the neighbours of reliability times depth, and of reliability.

    The paper solves p + d = H x for z. We first warp each neighbour by the part of H
    that does not depend on z, which leaves motion along one known direction.

    Args:
        image: (..., C, H, W) float.
        neighbors: (..., n, C, H, W).
        transforms: (..., n, 4, 4) that take (x, y, z, 1) from `image`'s frame to each
            neighbour's, in pixels about the image centre.

    Returns:
        Two maps (..., H, W). The depth is in pixels, and 0 where nothing is reliable.
    """
    transforms = as_tensor("transforms", transforms).to(image.device)
    fits = image.ndim >= 3 and neighbors.ndim == image.ndim + 1 and neighbors.numel()
    if not (
        fits
        and neighbors.select(-4, 0).shape == image.shape
        and transforms.shape == (*neighbors.shape[:-3], 4, 4)
        and image.is_floating_point()
    ):
        shapes = ", ".join(str(tuple(p.shape)) for p in (image, neighbors, transforms))
        raise InputError(
            "expected a float image (C, H, W), neighbors (n, C, H, W) and transforms"
            f" (n, 4, 4), got {shapes}"
        )
    flat = transforms.to(image).reshape(-1, 4, 4)
    plane, parallax, shift = flat[:, :2, :2], flat[:, :2, 2], flat[:, :2, 3]
    if not (flat.isfinite().all() and (plane.det().abs() > 0.1).all()):
        raise InputError("transforms: expected finite, small motions between views")
    if (parallax.norm(dim=1) < LEAST_PARALLAX).any():
        raise InputError(
            "transforms: one has no parallax. Under orthographic projection only a turn"
            " out of the image plane shows depth; a shift or a roll does not"
        )
    centre = constants.like(flat, *((side - 1) / 2 for side in image.shape[:-3:-1]))
    pixels = plane @ (pixel_grid(image).flatten(1) - centre[:, None])
    pixels = (pixels + (shift + centre)[..., None]).unflatten(2, image.shape[-2:])
    aligned = sample(neighbors.to(image).flatten(0, -4), pixels)
    ours = image.unsqueeze(-4).expand_as(neighbors).flatten(0, -4)
    along = torch.linalg.solve(plane, parallax)
    d, reliability = displacement(ours, aligned, along, precise=True)
    z = (d * (along / along.square().sum(dim=1, keepdim=True))[..., None, None]).sum(dim=1)
    shape = (*neighbors.shape[:-3], *image.shape[-2:])
    return (reliability * z).view(shape).mean(dim=-3), reliability.view(shape).mean(dim=-3)
