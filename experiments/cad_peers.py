"""OpenCV's methods on the frames of `cad.py`: point-pair features with ICP, and LINE-2D.

python experiments/cad_peers.py --data FOLDER [ppf line2d]
"""

import argparse
import time
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import torch
from cad import listed, objects, recall
from real import GIVEN, errors, read_frames

import posetorch as pt
from posetorch.app import opencv_linemod
from posetorch.features import filters
from posetorch.geometry import perspective, rotations
from posetorch.localizer.model.surface import scattered, simplified
from posetorch.render import render
from posetorch.render.views import spread_views

FURTHEST = 1500  # mm: the room beyond the table only costs the point pairs time.


def cloud(depth, camera):
    """(n, 6) every fourth point of a frame, with normals from its neighbours."""
    points = camera.rays(filters.pixel_grid(depth).movedim(0, -1)) * depth[..., None]
    points = points[::4, ::4]
    across, down = points[1:-1, 2:] - points[1:-1, :-2], points[2:, 1:-1] - points[:-2, 1:-1]
    normals = torch.nn.functional.normalize(torch.linalg.cross(down, across), dim=2)
    rows = torch.cat([points[1:-1, 1:-1], normals], dim=2)
    smooth = across.norm(dim=2).maximum(down.norm(dim=2)) < 50
    return rows[smooth & (rows[..., 2] > 0) & (rows[..., 2] < FURTHEST)].numpy()


def ppf(mesh):
    """What finds a `mesh` in depth: the best five poses by votes, after ICP the closest."""
    points = np.ascontiguousarray(scattered(mesh, 1500, seed=0)[:, :6].numpy())
    detector = cv2.ppf_match_3d_PPF3DDetector(0.07, 0.05)
    detector.trainModel(points)

    def find(_, depth, camera):
        scene = cloud(depth, camera)
        poses = detector.match(scene, 1 / 10, 0.03)[:5]
        poses = cv2.ppf_match_3d_ICP(50, 0.005, 2.5, 4).registerModelToScene(points, scene, poses)
        return torch.tensor(min(poses[1], key=lambda pose: pose.residual).pose).float()

    return find


def line2d(mesh, camera):
    """What finds a `mesh` in colour, by templates over LM-O's ranges.

    They are 15 degrees apart in tilt, 12.5 in roll and 16% in distance.
    """
    given, mesh = GIVEN["lmo"], simplified(mesh, 3000)
    tilts = torch.stack(spread_views(given["pitch"], (-180, 180), 92), dim=1)
    rolls = torch.linspace(*given["rolls"], 9).repeat(len(tilts))
    turns = rotations.from_angles(*tilts.repeat_interleave(9, dim=0).T, rolls)
    turns = turns @ perspective.upright(given["up"])
    detector, templates = opencv_linemod.new_detector(with_depth=False), []
    for away in np.geomspace(*given["distance"], 8).tolist():
        lens, side = perspective.cropped(camera, float(mesh.vertices.norm(dim=1).max()), away)
        seen = render(mesh, turns, (0, 0, away), size=side, camera=lens, ambient=0.5, samples=1)
        views = zip(seen.images.numpy(), [None] * len(turns), seen.masks.numpy(), strict=True)
        for row, *corner in opencv_linemod.add_templates(detector, views):
            templates.append((turns[row], away, lens.matrix[:2, 2] - torch.tensor(corner)))

    def find(image, _, camera):
        index, *corner, _ = opencv_linemod.best_match(detector, image.numpy(), None)
        turn, away, origin = templates[index]
        ray = camera.rays((origin + torch.tensor(corner)).float())
        return perspective.transform(perspective.facing(ray) @ turn, away * ray / ray.norm())

    return find


def run(name, folder, chosen):
    """Print a peer's recall on a set, and its seconds."""
    rows = []
    for obj in chosen or objects(folder):
        mesh, frames = pt.read_mesh(folder / f"models/obj_{obj:06d}.ply"), read_frames(folder)
        (diameter, same), start = listed(folder, obj), time.process_time()
        find = ppf(mesh) if name == "ppf" else line2d(mesh, frames[0][2])
        taught, own = time.process_time() - start, []
        for image, depth, camera, truths in (frame for frame in frames if obj in frame[3]):
            start = time.process_time()
            pose, seconds = find(image, depth, camera), time.process_time() - start
            gaps = errors(SimpleNamespace(mesh=mesh), pose[None], truths[obj], same, camera)
            own.append([recall(*(gap.min() for gap in gaps), diameter), seconds])
        print(
            f"{name}, object {obj}: recall {np.mean(own, axis=0)[0]:.2f}, taught in {taught:.0f} s"
        )
        rows += own
    recalls, seconds = np.array(rows).T
    print(f"{name}: {len(rows)} targets, recall {recalls.mean():.3f}, {np.median(seconds):.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", nargs="*", default=["ppf", "line2d"])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--objects", type=int, nargs="*")
    given = parser.parse_intermixed_args()
    cv2.setNumThreads(torch.get_num_threads())
    for peer in given.peers:
        run(peer, given.data / {"ppf": "ycbv", "line2d": "lmo"}[peer], given.objects)
