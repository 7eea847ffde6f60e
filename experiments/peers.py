"""What people would use instead: kernel ridge, LINEMOD, SGBM and Ou's printed loop."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product

import cv2
import numpy as np
import torch
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import euclidean_distances
from timing import measure

import posetorch as pt
from posetorch.app import opencv_linemod
from posetorch.datasets import parts
from posetorch.geometry.rotations import from_angles
from posetorch.render import render


class ThumbnailRidge:
    """Kernel ridge from blurred thumbnails to each angle's cosine and sine.

    This is scikit-learn's, so that its time is a peer's. `model=kernel_ridge` is slower.
    """

    @staticmethod
    def _thumbnails(images, blur):
        small = (
            cv2.resize(i, (32, 32), interpolation=cv2.INTER_AREA)
            for i in images.movedim(1, -1).numpy()
        )
        return np.stack(
            [cv2.GaussianBlur(s.astype(np.float32), (0, 0), blur).ravel() for s in small]
        )

    def fit(self, views):
        """Choose the blur, the kernel's width and the penalty by leave-one-out."""
        self.names = [name for name in ("pitch", "yaw") if name in views.poses.columns]
        angles = np.radians(np.stack([views.poses.column(n).numpy() for n in self.names], axis=1))
        targets, trials = np.concatenate([np.cos(angles), np.sin(angles)], axis=1), []
        for blur in (1, 2, 3):
            squared = euclidean_distances(
                self._thumbnails(views.images, blur).astype(float), squared=True
            )
            for width, alpha in product((0.03, 0.1, 0.3, 1, 3), (1e-6, 1e-4, 1e-2)):
                gamma = width / np.median(squared)
                inverse = np.linalg.inv(np.exp(-gamma * squared) + alpha * np.eye(len(squared)))
                cos, sin = np.split(
                    targets - inverse @ targets / inverse.diagonal()[:, None], 2, axis=1
                )
                error = np.abs(np.angle((cos + 1j * sin) * np.exp(-1j * angles))).mean()
                trials.append((error, blur, gamma, alpha))
        _, self.blur, gamma, alpha = min(trials)
        self.model = KernelRidge(kernel="rbf", gamma=gamma, alpha=alpha)
        self.model.fit(self._thumbnails(views.images, self.blur).astype(float), targets)
        return self

    def predict(self, images):
        cos, sin = np.split(self.model.predict(self._thumbnails(images, self.blur)), 2, axis=1)
        return pt.Poses(**dict(zip(self.names, np.degrees(np.arctan2(sin, cos)).T, strict=True)))


def _linemod(taught, angles, sets, time_fit):
    def fit():
        detector = opencv_linemod.new_detector(with_depth=True)
        kept = opencv_linemod.add_templates(detector, zip(*taught, taught[1] > 0, strict=True))
        return detector, [(*angles[row], 127.5 - left, 127.5 - top) for row, left, top in kept]

    def match(image, depth):
        template, left, top, similarity = opencv_linemod.best_match(detector, image, depth)
        return np.add(templates[template], (0, 0, 0, left, top)) if similarity else [np.nan] * 5

    def predict(frames):
        rows = np.array([*map(match, *frames)])
        return dict(zip(("pitch", "yaw", "roll", "x", "y"), rows.T, strict=True))

    seconds, (detector, templates), peak = measure(fit, runs=int(time_fit))
    return (seconds, None, peak), [measure(partial(predict, frames), runs=3) for frames in sets]


def linemod(mesh, sets, time_fit=True):
    """For each of the `sets` of views of a `mesh`, LINEMOD's `measure`d fit and match.

    It has 1,296 templates and a process of its own. An OpenCV without it gives nothing.
    """
    if not hasattr(cv2, "linemod"):
        return []
    tilts = torch.linspace(-25, 25, 6)
    angles = torch.cartesian_prod(tilts, tilts, torch.arange(-180.0, 180, 10))
    seen = render(mesh, from_angles(*angles.T), background=parts.BACKGROUND, ambient=0.45)
    taught, *frames = ((x.images.numpy(), x.depth.numpy()) for x in (seen, *sets))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as alone:
        fit, matches = alone.submit(_linemod, taught, angles.numpy(), frames, time_fit).result()
    return [(fit, (seconds, pt.Poses(**rows), peak)) for seconds, rows, peak in matches]


def sgbm(left, right):
    """The disparity of (3, H, W) bytes, padded on the left so that every column gets one."""
    pair = (
        np.pad(x.movedim(0, -1).numpy(), ((0, 0), (64, 0), (0, 0)), "edge") for x in (left, right)
    )
    return torch.tensor(
        cv2.StereoSGBM_create(0, 64, 5, P1=600, P2=2400).compute(*pair)[:, 64:] / 16
    )


def printed_algorithm_2(W, B, z, steps=100):
    """Two pseudo-inverses in each step for each image, to the batched one's tolerance."""
    for observed in z:
        b = B.mean(dim=0)
        for _ in range(steps):
            a = torch.linalg.pinv((b @ W).T) @ observed
            old, b = b, torch.linalg.pinv(torch.einsum("i,ijk->kj", a, W)) @ observed
            if (b - old).norm() <= torch.finfo(z.dtype).eps ** 0.75 * old.norm():
                break
