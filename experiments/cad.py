"""From a CAD file and a camera alone: the localiser on real frames, and on troublesome ones.

python experiments/cad.py WORK --data FOLDER [NAME...]

A NAME is one of ycbv, video, lmo, unranged, together, piles, troubles, blur and generated.
FOLDER has those sets in BOP's layout. WORK keeps the models between runs.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from real import (
    LMO_TUNING,
    PILES_FITTED,
    UNRANGED,
    errors,
    is_outlined,
    is_right,
    read_frames,
    retuned,
    teach,
)
from scipy.optimize import linear_sum_assignment
from scipy.spatial.transform import Rotation
from scipy.stats import chi2
from torch.nn import functional

import posetorch as pt
from posetorch.data.frames import to_bytes, to_float
from posetorch.datasets import tabletop
from posetorch.datasets.varied import VariedPart
from posetorch.features import filters
from posetorch.geometry import rotations

STEPS = torch.arange(1, 11)  # BOP's thresholds, in 5% of the diameter and in 5 pixels.
MIN_SCORE = pt.Localizer().min_score
TROUBLES = ("blue", "printed", "further", "near", "thin", "two_sided")


def objects(folder):
    """The numbers of those that the frames show."""
    return sorted({obj for *_, truths in read_frames(folder) for obj in truths})


def listed(folder, obj):
    """The object's diameter and symmetries, as its data set gives them."""
    entry = json.loads((folder / "models/models_info.json").read_text())[str(obj)]
    return entry["diameter"], pt.symmetries(entry).float()


def targets(folder, obj, work, depth, alter=None, every=1, **options):
    """For each frame with `obj`: the model, its best guess, the truths, the camera, the seconds."""
    model = teach(folder, obj, work, **options)
    model.min_score = 0
    for image, ranges, camera, truths in read_frames(folder)[::every]:
        if obj in truths:
            image, start = alter(image) if alter else image, time.process_time()
            pose = model.predict(image, ranges if depth else None, camera)
            yield model, pose, truths[obj], camera, time.process_time() - start


def recall(surface, drawn, diameter):
    """One pose's share of BOP's thresholds on MSSD and MSPD."""
    return float(torch.cat([surface < 0.05 * diameter * STEPS, drawn < 5 * STEPS]).float().mean())


def outcome(model, pose, truths, camera, seconds, diameter, same):
    """For one target: found, right, within 20 pixels, its recall, and the seconds."""
    surface, drawn = (e.min() for e in errors(model, pose.matrix, truths, same, camera))
    right = is_right(model, pose.matrix, truths, same, camera)
    own = (pose.score >= MIN_SCORE, right, drawn < 20, recall(surface, drawn, diameter))
    return [*map(float, own), seconds]


def judged(folder, obj, work, depth, **options):
    """(m, 5) the `outcome` of each of an object's targets."""
    given, rows = listed(folder, obj), targets(folder, obj, work, depth, **options)
    return torch.tensor([outcome(*row, *given) for row in rows])


def summarise(name, tables):
    """Print the figures of some objects' `judged` targets."""
    found, right, near, recalls, seconds = torch.cat(tables).T
    print(
        f"{name}: {len(found)} targets, found {found.mean():.1%}, wrong of those"
        f" {1 - right[found > 0].mean():.1%} (over 20 px: {1 - near[found > 0].mean():.1%}), recall"
        f" {recalls.mean():.3f}, {seconds.median():.2f} s; by object",
        *(f"{table[:, 3].mean():.2f}" for table in tables),
    )


def ranged(folder, work):
    """A set with depth, which is tried without it too."""
    for depth in (True, False):
        tables = [judged(folder, obj, work, depth) for obj in objects(folder)]
        summarise(f"{folder.name}, {'with depth' if depth else 'in colour'}", tables)


def lmo(folder, work):
    """Whole colour frames, with the objects that constants were chosen on apart."""
    tables = {obj: judged(folder, obj, work, False) for obj in objects(folder)}
    for name, tuned in (("tuned on", {True}), ("others", {False}), ("all", {True, False})):
        summarise(f"lmo, {name}", [t for o, t in tables.items() if (o in LMO_TUNING) in tuned])


def unranged(folder, work):
    """Every fifth frame of LM-O, given its ranges and given none."""
    folder = folder.parent / "lmo"
    for name, options in (("with", {}), ("without", UNRANGED)):
        tables = [judged(folder, obj, work, False, every=5, **options) for obj in objects(folder)]
        summarise(f"lmo {name} ranges", tables)


def together(folder, work):
    """LM-O's eight objects as one `PartSet`."""
    folder = folder.parent / "lmo"
    parts = pt.PartSet({str(obj): teach(folder, obj, work) for obj in objects(folder)})
    tables, seconds = {name: [] for name in parts.names}, torch.zeros(2)
    for model in parts.models:
        model.min_score = 0
    for row, (image, _, camera, truths) in enumerate(read_frames(folder)):
        start = time.process_time()
        poses = parts.detect(image, camera=camera, counts=1)
        spent = time.process_time() - start
        if row % 4 == 2:
            for model in parts.models:
                model.predict(image, camera=camera)
            seconds += torch.tensor([spent, time.process_time() - start - spent])
        for index, name in enumerate(parts.names):
            if int(name) in truths:
                given = (parts[name], poses[poses.part == index], truths[int(name)], camera, spent)
                tables[name].append(outcome(*given, *listed(folder, name)))
    summarise("lmo, together", [torch.tensor(table) for table in tables.values()])
    print(f"One by one takes {seconds[1] / seconds[0]:.2f} times as long")


def piles(folder, work):
    """Every instance of every part, judged by its outline."""
    parts = {str(obj): teach(folder, obj, work) for obj in objects(folder)}
    counts, start = torch.zeros(2, len(parts), 3, dtype=torch.int64), time.process_time()
    for row, (image, depth, camera, truths) in enumerate(read_frames(folder)):
        poses = pt.PartSet(parts).detect(image, depth, camera)
        for index, (name, model) in enumerate(parts.items()):
            own, true = (
                poses.matrix[poses.part == index],
                truths.get(int(name), torch.zeros(0, 4, 4)),
            )
            near = is_outlined(model, own, true, camera)
            hits = int(near[linear_sum_assignment(near, maximize=True)].sum())  # One pose for each.
            tally = torch.tensor([len(true), hits, len(own) - hits])
            counts[int(row >= PILES_FITTED), index] += tally
    for name, (true, hit, false) in zip(parts, counts.sum(dim=0).tolist(), strict=True):
        print(f"{folder.name}, object {name}: {hit} of {true} found, and {false} false")
    print(f"From frame {PILES_FITTED} on, all, found and false: {counts[1].tolist()}")
    print(f"{(time.process_time() - start) / len(read_frames(folder)):.1f} s a frame")


def verdicts(folder, work, depth, alter=None):
    """(m, 3) found, right (9 degrees, 5 pixels, 5% of the distance), and the distance's error."""
    rows = []
    for model, pose, (truth,), camera, _ in targets(folder, 1, work, depth, alter):
        ours, same = pose.matrix[0], truth @ model.symmetries
        degrees = rotations.geodesic(ours[:3, :3].expand(len(same), 3, 3), same[:, :3, :3])
        nearest = same[degrees.argmin()]
        pixels = (camera.project(ours[:3, 3]) - camera.project(nearest[:3, 3])).norm()
        further = float(ours[2, 3] / nearest[2, 3] - 1)
        right = degrees.min() < 9 and pixels < 5 and abs(further) < 0.05
        rows.append([float(pose.score >= MIN_SCORE), float(right), further])
    return torch.tensor(rows)


def troubles(folder, work, alter=None, how=""):
    """Each scene set, with depth and without."""
    for name in TROUBLES:
        words = []
        for depth in (True, False):
            found, right, further = verdicts(folder / name, work, depth, alter).T
            words.append(
                f"{(found * right).mean():.0%} right, {(found * (1 - right)).mean():.0%} wrong,"
                f" distance {further.median():+.1%}"
            )
        print(f"{name}{how}: with depth {words[0]}; in colour {words[1]}")
    if alter is None:
        piles(folder / "stacked", work)


def blur(folder, work):
    """The same under 2 pixels of defocus, and a streak of 9."""

    def defocus(image):
        return to_bytes(filters.gaussian_blur(to_float(image[None]), 2.0)[0])

    def streak(image):
        return to_bytes(functional.avg_pool2d(to_float(image), (1, 9), 1, (0, 4), False, False))

    for alter in (defocus, streak):
        troubles(folder.parent / "troubles", work, alter, f", {alter.__name__}")


def generated(_, work, seeds=range(300, 308), frames=20):
    """Parts about 80 pixels long in clutter: the errors, and how often the covariance holds."""
    tables = {True: [], False: []}
    for seed in seeds:
        mesh, camera = (
            VariedPart.of(seed).mesh if seed % 4 else tabletop.figurine(seed),
            tabletop.CAMERA,
        )
        away = float(camera.focal * torch.pdist(mesh.vertices[::5]).max() / 80)
        if not (file := work / f"generated-{seed}.safetensors").exists():
            pt.Localizer.from_mesh(mesh, camera, distance=away).save(file)
        model, truths = (
            retuned(pt.load(file)),
            tabletop.random_transforms(frames, (away / 1.1, away * 1.1), seed),
        )
        shots = [
            tabletop.photograph([mesh], truth[None], tabletop.Conditions(), 100 * seed + row)
            for row, truth in enumerate(truths)
        ]
        images, ranges = map(torch.stack, zip(*shots, strict=True))
        for depth, table in tables.items():
            poses = model.predict(images, ranges if depth else None)
            table.append(deviations(model, poses[poses.found], truths[poses.found]))
    for depth, table in tables.items():
        degrees, squares = torch.cat(table).T
        print(
            f"generated, {'with depth' if depth else 'in colour'}: found"
            f" {len(degrees) / frames / len(seeds):.0%}, median {degrees.median():.2f} degrees"
            f" (worst part {max(t[:, 0].median() for t in table):.2f}), within the 95% region"
            f" {(squares < chi2.ppf(0.95, 6)).float().mean():.0%}"
        )


def deviations(model, poses, truths):
    """(m, 2) each pose's error in degrees up to symmetry, and its squared Mahalanobis distance."""
    rows = []
    for ours, spread, truth in zip(poses.matrix, poses.covariance, truths, strict=True):
        same = truth @ model.symmetries
        turns = same[:, :3, :3] @ ours[:3, :3].T
        best = turns.diagonal(dim1=1, dim2=2).sum(dim=1).argmax()
        turn = torch.tensor(Rotation.from_matrix(turns[best]).as_rotvec(degrees=True))
        error = torch.cat([turn, same[best, :3, 3] - ours[:3, 3]])
        rows.append([turn.norm(), error @ torch.linalg.solve(spread.double(), error)])
    return torch.tensor(rows).view(-1, 2)


SETS = {"ycbv": ranged, "video": ranged, "lmo": lmo, "together": together, "piles": piles}
SETS |= {"unranged": unranged, "troubles": troubles, "blur": blur, "generated": generated}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("sets", nargs="*", default=list(SETS))
    parser.add_argument("--data", type=Path, default=Path())
    given = parser.parse_intermixed_args()
    given.work.mkdir(parents=True, exist_ok=True)
    for name in given.sets:
        SETS[name](given.data / name, given.work)
