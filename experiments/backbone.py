"""The backbone on LM-O, and the weights of the score with it.

python experiments/backbone.py WORK --data FOLDER [fit] [generated] [lmo] [unranged] [--write]

FOLDER has lmo/. WORK keeps the models and the hypotheses between runs; delete it after the
search has changed. `fit` uses the LM-O objects that constants are chosen on.
"""

import argparse
import json
import random
import time
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from cad import STEPS, listed, objects, summarise
from confidence import Table, fit, kept, report, rows_of
from generated import generated_mesh
from matplotlib.figure import Figure
from real import LMO_TUNING, UNRANGED, errors, is_right, read_frames, retuned, teach

import posetorch as pt
from posetorch.datasets import tabletop
from posetorch.geometry import perspective, rotations
from posetorch.localizer.backbone.tuning import Guiding

WEIGHTS = Path(pt.__file__).parent / "localizer" / "backbone" / "confidence.json"
# Each term is multiplied by this, to suit `fit`'s ridge.
TERMS = {"bias": 1.0, "unaided": 1.0, "pattern": 10.0, "coverage": 3.0}
GENERATED, FRAMES = (100, 103, 104, 106), 10
TILT, ROLL, DISTANCE = 30, 50, (380, 900)  # Of the generated parts.


def current(model):
    """A `model` from an earlier run, with the backbone's constants as they are now."""
    model.remember(replace(model.state, bank=replace(model.state.bank, tuning=Guiding())))
    return model


def taught(folder, obj, work, **options):
    return current(teach(folder, obj, work, backbone="dinov2", **options))


def generated_rows(seed, work):
    """A generated part, painted or not, beside another; a third takes its place in some frames."""
    mesh, draw, camera = generated_mesh(seed), random.Random(seed), tabletop.CAMERA
    if not (file := work / f"backbone-{seed}.safetensors").exists():
        known = mesh if seed % 2 else pt.Mesh(mesh.vertices, mesh.faces, closed=True)
        ranges = {"pitch": (-TILT, TILT), "yaw": (-TILT, TILT), "rolls": (-ROLL, ROLL)}
        model = pt.Localizer.from_mesh(
            known, camera, distance=DISTANCE, backbone="dinov2", **ranges
        )
        model.save(file)
    model, frames = current(retuned(pt.load(file))), []
    for index in range(FRAMES):
        own, present = 1000 * seed + index, index % 5 < 3
        real = mesh if seed % 2 else tabletop.repainted(mesh, own)
        others = [tabletop.repainted(generated_mesh(own + 37 * i), own + i) for i in (1, 2)]
        transforms = tabletop.random_transforms(2, (420, 800), own)
        angles = torch.tensor([draw.uniform(-most, most) for most in (TILT, TILT, ROLL)])
        facing = perspective.facing(transforms[0, :3, 3])
        transforms[0, :3, :3] = facing @ rotations.from_angles(*angles)
        conditions = tabletop.Conditions(clutter=draw.choice([0.05, 1]), blur=draw.choice([0, 1]))
        meshes = [real if present else others[0], others[1]]
        image, depth = tabletop.photograph(meshes, transforms, conditions, own)

        def right(poses, truths=transforms[: int(present)]):
            return is_right(model, poses.matrix, truths, model.symmetries, camera)

        frames.append(rows_of(model, image, depth if index % 2 else None, camera, right))
    return frames


def real_rows(folder, obj, work):
    """Every frame of a BOP set, whether or not it shows `obj`."""
    model, same, frames = taught(folder, obj, work), listed(folder, obj)[1], []
    for image, _, camera, truths in read_frames(folder):
        own = truths.get(obj, torch.empty(0, 4, 4))

        def right(poses, truths=own, camera=camera):
            return is_right(model, poses.matrix, truths, same, camera)

        frames.append(rows_of(model, image, None, camera, right))
    return frames


def gathered(name, make, keys, work):
    """The frames that `make` gives for all the `keys`, as one table."""
    parts = (kept(work / f"backbone-{name}-{key}.pt", make, key, work) for key in keys)
    return Table([frame for part in parts for frame in part], list(TERMS))


def fit_weights(folder, work, write):
    """Print the weights, and how the scores bear out where they were fitted."""
    table = gathered("lmo", partial(real_rows, folder), LMO_TUNING, work)
    scaled, scales = copy(table), torch.tensor(list(TERMS.values()))
    scaled.terms = table.terms * scales
    weights = fit(scaled) * scales
    print(fitted := {n: round(w, 3) for n, w in zip(TERMS, weights.tolist(), strict=True)})
    report("fitted", table, weights, Figure().add_subplot())
    if write:
        WEIGHTS.write_text(json.dumps(fitted, indent=2) + "\n")


def generated(work):
    """How the scores bear out on generated parts, which are absent from two frames in five."""
    weights = torch.tensor([Guiding().weights[name] for name in TERMS])
    table = gathered("generated", generated_rows, GENERATED, work)
    report("generated", table, weights, Figure().add_subplot())


def judged(folder, work, wanted, every, **options):
    """Each object's table, as `cad.judged` makes it; and each frame's seconds for all of them.

    The objects of a frame share the network's overviews, and the first pays for them.
    """
    models = {obj: taught(folder, obj, work, **options) for obj in wanted}
    rows, totals = {obj: [] for obj in wanted}, []
    for image, _, camera, truths in read_frames(folder)[::every]:
        frames, begun = next(pt.Views(image).batches()), time.process_time()
        for obj in sorted(models.keys() & truths.keys()):
            model, (diameter, same), start = models[obj], listed(folder, obj), time.process_time()
            with model.computing(torch.inference_mode):
                pose = model.estimate(frames, camera)
            seconds, given = time.process_time() - start, (pose.matrix, truths[obj], same, camera)
            surface, drawn = (error.min() for error in errors(model, *given))
            hits = torch.cat([surface < 0.05 * diameter * STEPS, drawn < 5 * STEPS])
            found, right = pose.score >= model.min_score, is_right(model, *given)
            rows[obj].append(
                [*map(float, (found, right, drawn < 20, hits.float().mean())), seconds]
            )
        totals.append(time.process_time() - begun)
    return {obj: torch.tensor(own) for obj, own in rows.items()}, torch.tensor(totals)


def lmo(name, folder, work, wanted, every, **options):
    """Whole colour frames, with the objects that constants were chosen on apart."""
    tables, seconds = judged(folder, work, wanted or objects(folder), every, **options)
    for group, tuned in (("tuned on", {True}), ("others", {False}), ("all", {True, False})):
        if own := [table for obj, table in tables.items() if (obj in LMO_TUNING) in tuned]:
            summarise(f"{name}, {group}", own)
    print(f"{name}: {seconds.median():.1f} s a frame for {len(tables)} objects")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("steps", nargs="*", default=["lmo"])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--objects", type=int, nargs="+", help="only these; `fit` ignores it")
    parser.add_argument("--every", type=int, default=1, help="take one frame in this many")
    parser.add_argument("--write", action="store_true", help="replace the package's weights")
    given = parser.parse_intermixed_args()
    given.work.mkdir(parents=True, exist_ok=True)
    common = (given.data / "lmo", given.work, given.objects, given.every)
    steps = {
        "fit": lambda: fit_weights(*common[:2], given.write),
        "generated": lambda: generated(given.work),
        "lmo": lambda: lmo("lmo", *common),
        "unranged": lambda: lmo("lmo without ranges", *common, **UNRANGED),
    }
    for step in given.steps:
        steps[step]()


if __name__ == "__main__":
    main()
