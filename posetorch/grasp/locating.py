"""Step 1: edges, the Hough transform, and matching templates by distance."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from posetorch.core.errors import InputError


def edge_map(gray: Tensor, contrast: float = 0.04) -> Tensor:
    """Canny's thin edges (N, H, W), 0 or 1, of float images (N, 1, H, W).

    `contrast` is the least step that counts, as a share of each image's brightest.
    Where edges are everywhere, as on a textured belt, only those well above them count.
    """
    from kornia.filters import canny

    scaled = gray / gray.amax(dim=(1, 2, 3), keepdim=True).clamp_min(1e-6)
    strength, _ = canny(scaled, kernel_size=3, sigma=(0.6, 0.6), hysteresis=False)
    ridges = strength.flatten(1).where(strength.flatten(1) > 1e-2 * contrast, torch.nan)
    grain = ridges[:, ::5].nanmedian(dim=1).values * (ridges.isfinite().float().mean(dim=1) > 0.1)
    least = (2.8 * grain.nan_to_num()).clamp_min(3 * contrast)
    return (strength[:, 0] > least[:, None, None]).to(gray)


def _ballots(edges: Tensor, angles: int) -> tuple[Tensor, int]:
    """(points, angles) the flat bins that each edge pixel votes in, and the offsets' count."""
    height, width = edges.shape[1:]
    reach = math.ceil(math.hypot(height, width) / 2) + 1
    index = torch.arange(angles, device=edges.device)
    turn = index * (math.pi / angles)
    image, y, x = edges.nonzero().split(1, dim=1)
    across = (y - height // 2) * turn.cos() - (x - width // 2) * turn.sin()
    return across.round().long() + reach + (index + image * angles) * (2 * reach), 2 * reach


def _count(bins: Tensor, edges: Tensor, offsets: int) -> Tensor:
    return torch.bincount(bins.flatten(), minlength=len(edges) * bins.shape[1] * offsets)


def hough(edges: Tensor, angles: int = 180) -> Tensor:
    """The Hough transform of `edges` (N, H, W): votes (N, angles, offsets).

    Row a holds the lines that run a * 180 / angles degrees clockwise from the x axis,
    one pixel apart.
    """
    bins, offsets = _ballots(edges, angles)
    return _count(bins, edges, offsets).view(len(edges), angles, offsets).float()


def without_long_lines(edges: Tensor, longest: float) -> Tensor:
    """`edges` less those on or beside a line of over `longest` pixels, such as a rail."""
    bins, offsets = _ballots(edges, 120)
    long = _count(bins, edges, offsets) > longest
    beside = long | long.roll(1) | long.roll(-1)
    return edges.masked_scatter(edges > 0, (~beside[bins].any(dim=1)).to(edges))


def line_angles(edges: Tensor, count: int) -> Tensor:
    """(N, count) degrees from 0 to 180: the directions that edges run in most, best first."""
    votes = hough(edges, 90)
    # Short, crowded edges vote everywhere; a line stands out from the offsets beside it.
    sharp = (votes - functional.avg_pool1d(votes, 9, 1, 4)).relu().pow(3).sum(dim=2)
    peak = sharp >= functional.max_pool1d(functional.pad(sharp, (2, 2), "circular"), 5, 1)
    return (sharp * peak).topk(count, dim=1).indices.to(edges) * 2


def distance_map(edges: Tensor) -> Tensor:
    """The distance (N, H, W) to the nearest edge; a frame's diagonal if it has none."""
    from kornia.contrib import distance_transform

    distances = distance_transform(edges[:, None])[:, 0]
    blank = ~edges.flatten(1).any(dim=1)
    return distances.masked_fill(blank[:, None, None], math.hypot(*edges.shape[1:]))


def _near_distances(edges: Tensor, limit: float) -> Tensor:
    """`distance_map`, but at most `limit`, in time proportional to that."""
    squares = (edges <= 0).to(edges) * limit**2
    for axis in (1, 2):
        source, length = squares.clone(), edges.shape[axis]
        for step in range(1, min(math.ceil(limit), length)):
            for start in (0, step):
                there = source.narrow(axis, step - start, length - step) + step**2
                squares.narrow(axis, start, length - step).clamp_max_(there)
    return squares.sqrt_()


def _slide(images: Tensor, templates: Tensor, outside: float) -> Tensor:
    """(N, T, H, W): the sum of image times template, with its centre on each pixel."""
    if images.ndim != 3 or templates.ndim not in (3, 4):
        raise InputError(
            f"expected edges (N, H, W) and templates (T, h, w) or (N, T, h, w), got"
            f" {tuple(images.shape)} and {tuple(templates.shape)}"
        )
    (height, width), (rows, columns) = images.shape[1:], templates.shape[-2:]
    size = (-(-(height + rows // 2) // 16) * 16, -(-(width + columns // 2) // 16) * 16)
    size = (max(size[0], rows), max(size[1], columns))
    wide = functional.pad(images, (0, size[1] - width, 0, size[0] - height), value=outside)
    wide = wide.roll((rows // 2, columns // 2), dims=(1, 2))
    kernels = templates.to(images).expand(len(images), -1, -1, -1)
    step, sums = 1 if images.is_cpu else len(images), []  # One frame's spectra fit in a cache.
    for frames, own in zip(wide.split(step), kernels.split(step), strict=True):
        spectra = torch.fft.rfft2(own, size).conj_physical_().mul_(torch.fft.rfft2(frames)[:, None])
        sums.append(torch.fft.irfft2(spectra, size)[..., :height, :width])
    return torch.cat(sums)


def chamfer(edges: Tensor, templates: Tensor, limit: float = 8.0) -> Tensor:
    """The mean distance from each template's edges to the image's, at every place.

    Args:
        edges: (N, H, W), 0 or 1.
        templates: (T, h, w) or (N, T, h, w), 0 or 1.
        limit: No edge counts as further than this, so that a gap costs little.

    Returns:
        (N, T, H, W), with the template's pixel (h // 2, w // 2) on each pixel.
    """
    sums = _slide(_near_distances(edges, limit), templates, limit)
    points = templates.sum(dim=(-2, -1), keepdim=True)
    return torch.addcdiv(limit * (points == 0), sums, points.clamp_min(1))


def hausdorff(edges: Tensor, templates: Tensor, steps: int = 10) -> Tensor:
    """Eq. 1, by bisection: the shapes are as for `chamfer`.

    The result is the least Hausdorff distance between a template and a sub-image where
    that least is reached, and infinite elsewhere.
    """
    to_image = distance_map(edges)
    to_template = distance_map(templates.flatten(0, -3).to(edges)).view(templates.shape)

    def within(radius: Tensor) -> Tensor:
        radius = radius[:, None, None]
        strays = _slide((to_image > radius).to(edges), templates, 1.0)
        return strays + _slide(edges, to_template > radius[:, None], 0.0) < 0.5

    low = edges.new_zeros(len(edges))
    high = low + math.hypot(*templates.shape[-2:])
    for _ in range(steps):
        middle = (low + high) / 2
        reached = within(middle).flatten(1).any(dim=1)
        low, high = low.where(reached, middle), middle.where(reached, high)
    return high[:, None, None, None].where(within(high), torch.inf)


def segment(images: Tensor, masks: Tensor) -> Tensor:
    """Eq. 14: float `images` (..., C, h, w), white outside the templates' `masks` (..., h, w)."""
    return images.where(masks[..., None, :, :], 1.0)
