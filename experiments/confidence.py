"""Fit the weights of the localiser's score, and draw its reliability on parts it never saw.

python experiments/confidence.py WORK [--data FOLDER] [--write]

WORK keeps the models and the hypotheses between runs; delete it after the search has changed.
With FOLDER, half of LM-O's objects, its clutter and some piles join the fit; LM-O's other half and
YCB-Video are checked.
"""

import argparse
import json
import math
import random
from dataclasses import replace
from pathlib import Path

import torch
from generated import MACHINED, OTHERS, STOCK, as_made, generated_mesh, polished
from matplotlib.figure import Figure
from real import LMO_TUNING, PILES_FITTED, is_outlined, is_right, read_frames, retuned, teach
from torch.nn import functional

import posetorch as pt
from posetorch.data.frames import to_float
from posetorch.datasets import parts, scenes, tabletop
from posetorch.datasets.varied import VariedPart
from posetorch.localizer.rank import confidence
from posetorch.metrics import pose_errors

WEIGHTS = Path(pt.__file__).parent / "localizer" / "confidence.json"
TERMS = {
    "appearance": "bias agreement closeness",
    "outline": "bias size mono shown creases outline_peak outline_contrast outline_gaps"
    " outline_clutter outline_regions outline_misses crease_peak key_gaps key_regions shading hues"
    " distance_doubt depth_known depth_agrees depth_through depth_hidden depth_steps"
    " depth_runs_on depth_misses depth_absent faint_creases shaded_creases log_shading",
}
TERMS["mesh"] = (
    f"{TERMS['outline']} closeness fit detail area painted unlike painted_fit painted_detail"
)
RIVALRY = 1.5  # From 1 to 2 the loss hardly changes, and more poses are found but more are wrong.
FITTED = [*range(100, 114), *range(500, 510), *range(700, 710), *range(1000, 1008)]
UNSEEN = [*range(200, 207), *range(600, 605), *range(805, 810), *range(1100, 1104)]
FRAMES, ABSENT, DISTANCE = 30, 5, (380, 900)
# Parts are 10 to 110 pixels in radius through these.
CAMERAS = [
    pt.Camera([[f, 0, w / 2], [0, f, 3 * w / 8], [0, 0, 1]], size=(w, 3 * w // 4))
    for f, w in ((400, 320), (400, 320), (140, 160), (230, 200), (750, 480))
]
LEAST_SPREAD = 0.2  # A measure that hardly varies here may do so elsewhere, so it weighs little.
RIDGE = 0.002  # On the weights of terms with a deviation of 1, for each frame.


def unrendered(model):
    """A `model` that ends with the mesh's verdict, which is the one that the weights give."""
    tuning = model.state.tuning
    tuning = replace(tuning, synthesis=replace(tuning.synthesis, hopeful=math.inf))
    model.remember(replace(model.state, tuning=tuning))
    return model


def rows_of(model, image, depth, camera, right, boxes=None):
    """What one search came to: for each finding its terms, its rivals and which poses are right."""
    search = model.search_of(next(pt.Views(image, depth=depth).batches()), camera)
    rows = []
    with torch.inference_mode():
        for _, verdict, _ in search.findings(boxes):
            valid, rivals = verdict.ranking[0] > -torch.inf, search.outcome.rivals(verdict)
            if not valid.any():
                continue
            terms = confidence.terms(search.outcome.judge, verdict.measures)
            row = {name: values[0, valid].float() for name, values in terms.items()}
            row["right"] = right(search.outcome.poses(verdict, camera)[valid])
            row["rivals"] = None if rivals is None else rivals[0, valid][:, valid]
            rows.append(row)
    return rows


def tabletop_frames(seed, work):
    """A generated part, painted or not, among others; absent, mirrored or stretched in some."""
    mesh, draw = generated_mesh(seed), random.Random(seed)
    labelled = seed in OTHERS and seed % 5 < 3
    plain = seed in STOCK or seed in MACHINED or (seed in OTHERS and not labelled)
    file, painted = (
        work / f"{seed}.safetensors",
        labelled or (not plain and seed // 7 % 2 == seed % 2),
    )
    if not file.exists():
        taught = mesh if painted else pt.Mesh(mesh.vertices, mesh.faces, closed=True)
        pt.Localizer.from_mesh(taught, tabletop.CAMERA, distance=DISTANCE).save(file)
    model, frames = unrendered(retuned(pt.load(file))), []
    for index in range(FRAMES):
        own = 1000 * seed + index
        real = mesh if painted else tabletop.repainted(mesh, own, draw.random() < 0.2)
        kind = draw.choices(
            ["present", "absent", "mirrored", "stretched"], [17, 3 + 4 * plain, 1, 1]
        )[0]
        if kind == "mirrored" and (len(model.symmetries) > 1 or plain):  # Not handed.
            continue
        real = {
            "absent": generated_mesh(
                draw.randrange(100, 1000) // 5 * 5 + (seed + 1 + index % 4) % 5
            ),
            "mirrored": tabletop.mirrored(real),
            "stretched": real.replace(vertices=real.vertices * torch.tensor([0.6, 1.3, 1])),
        }.get(kind, real)
        others = [tabletop.repainted(generated_mesh(own + 37 * i), own + i) for i in (1, 2, 3)]
        meshes = [
            as_made(real, own) if draw.random() < 0.6 else real,
            *others[: draw.randint(0, 3)],
        ]
        camera = CAMERAS[index % len(CAMERAS)]
        transforms = tabletop.random_transforms(len(meshes), (420, 800), own, camera)
        if len(meshes) > 1 and draw.random() < 0.35:  # The last lies before the part, and aside.
            aside = functional.normalize(
                torch.tensor([draw.gauss(0, 1), draw.gauss(0, 1), 0]), dim=0
            )
            transforms[-1, :3, 3] = 0.85 * (transforms[0, :3, 3] + draw.uniform(45, 75) * aside)
            if not painted and draw.random() < 0.5:  # In its colour, so that no edge parts them.
                meshes[-1] = tabletop.repainted(meshes[-1], own)
        if not painted and draw.random() < 0.3:
            meshes = [polished(m, t[:3, :3], own) for m, t in zip(meshes, transforms, strict=True)]
        conditions = tabletop.Conditions(
            camera=camera,
            clutter=draw.choice([0.05, 0.3, 1, 1]),
            shine=draw.uniform(0, 0.8),
            shadow=draw.uniform(0, 0.5),
            blur=draw.choice([0, 0.6, 0.6, 1, camera.focal / 200]),
            noise=(draw.uniform(0.004, 0.03), draw.uniform(0.3, 2.5)),
            holes=draw.choice([0, 0.05, 0.3]),
        )
        image, depth = tabletop.photograph(meshes, transforms, conditions, own)
        if plain and index % 3 == 0:
            image = image.float().mean(dim=0, keepdim=True).byte()
        truths = transforms[:1] if kind == "present" else transforms[:0]

        def right(poses, truths=truths, camera=camera):
            return is_right(model, poses.matrix, truths, model.symmetries, camera)

        frames.append(rows_of(model, image, depth if index % 2 else None, camera, right))
    return frames


def absent_frames(seed, folder, work):
    """Real clutter at half size, searched for a part that `tabletop_frames` has taught."""
    model, frames = unrendered(retuned(pt.load(work / f"{seed}.safetensors"))), read_frames(folder)
    half = frames[: len(frames) // 2] if seed in FITTED else frames[len(frames) // 2 :]

    def right(poses):
        return torch.zeros(len(poses), dtype=torch.bool)

    images = (to_float(image) for image, *_ in random.Random(seed).sample(half, ABSENT))
    return [rows_of(model, functional.avg_pool2d(i, 2), None, CAMERAS[0], right) for i in images]


def photo_frames(seed):
    """A part that is taught from views alone, hidden in part, absent or mirrored."""
    part, other, alike = (VariedPart.of(seed + step) for step in (0, 2, 5))
    model, frames = pt.Localizer().fit(part.train(8)), []
    there = part.test(3, cluttered=True)
    covers = scenes.clutter(len(there), (256, 256), seed + 1)
    flipped = parts.sequence(tabletop.mirrored(part.mesh), 3, 2, seed=seed, background=covers[:4])
    sets = [(part.test(2), True), (there, True), (other.test(3, cluttered=True), False)]
    sets += [(scenes.occluded(there, covers, share, seed), True) for share in (0.3, 0.55)]
    sets += [(alike.test(2, cluttered=True)[:2], False)]
    for views, present in sets + [(flipped[:2], False)] * (part.symmetry is None):
        for row in range(len(views)):

            def right(poses, truth=views.poses[row], present=present):
                errors = pose_errors(poses, truth, part.symmetry)
                return (errors["rotation"] < 15) & (errors["translation"] < 10) & present

            depth = views.depth[row] if row % 3 == 0 else None
            frames.append(rows_of(model, views.images[row], depth, None, right))
    return frames


def real_frames(folder, obj, work, every=1):
    """The frames of a BOP set that show `obj`, in colour and where there is any with depth."""
    model, frames = unrendered(teach(folder, obj, work)), []
    same = pt.symmetries(json.loads((folder / "models/models_info.json").read_text())[str(obj)])
    for image, depth, camera, truths in read_frames(folder)[::every]:
        for given in [None] + [depth] * (depth is not None) if obj in truths else []:

            def right(poses, truths=truths[obj], camera=camera):
                return is_right(model, poses.matrix, truths, same.float(), camera)

            frames.append(rows_of(model, image, given, camera, right))
    return frames


def piled_frames(obj, folder, work):
    """A box around each part in some piles of real parts without colour, searched for `obj`."""
    model, frames = unrendered(teach(folder, obj, work)), []
    for image, _, camera, truths in read_frames(folder)[:PILES_FITTED]:

        def right(poses, truths=truths[obj], camera=camera):
            return is_outlined(model, poses.matrix, truths, camera).any(dim=1)

        for other, poses in truths.items():
            points = teach(folder, other, work).mesh.vertices
            for pose in poses[: None if other == obj else 1]:
                low, high = camera.project(points @ pose[:3, :3].T + pose[:3, 3]).aminmax(dim=0)
                box = torch.cat([low, high - low])[None]
                frames.append(rows_of(model, image, None, camera, right, box))
    return frames


def kept(file, make, *arguments):
    """`make(*arguments)`, computed once."""
    if not file.exists():
        torch.save(make(*arguments), file)
    return torch.load(file)


class Table:
    """The frames' findings, padded to one shape."""

    def __init__(self, frames, names):
        rows = [row for frame in frames for row in frame]
        self.frame = torch.tensor([i for i, frame in enumerate(frames) for _ in frame])
        width = max(len(row["right"]) for row in rows)

        def padded(name):
            columns = (row.get(name, 0 * row["bias"]).float() for row in rows)
            return torch.stack([functional.pad(c, (0, width - len(c))) for c in columns])

        self.terms = torch.stack([padded(name) for name in names], dim=2).nan_to_num()
        self.valid, self.right, self.untaught = (
            padded(n) > 0 for n in ("bias", "right", "untaught")
        )
        self.rivals = torch.zeros(len(rows), width, width, dtype=torch.bool)
        for rivals, row in zip(self.rivals, rows, strict=True):
            if row["rivals"] is not None:
                rivals[: len(row["right"]), : len(row["right"])] = row["rivals"]

    def odds(self, weights):
        return (self.terms @ weights).masked_fill(~self.valid | self.untaught, -50)

    def winners(self, weights):
        """Each frame's score, and whether its best pose is right."""
        odds = self.odds(weights)
        best, column = odds.max(dim=1, keepdim=True)
        score = confidence.probability(odds, self.rivals, RIVALRY).gather(1, column)[:, 0]
        rows = best.T.masked_fill(self.frame != self.frame.unique()[:, None], -torch.inf).argmax(1)
        return score[rows], self.right.gather(1, column)[rows, 0]

    def loss(self, weights):
        """That of the right poses being chosen in each frame, plus that of its best one's score."""
        odds = self.odds(weights)
        count = int(self.frame.max()) + 1
        every, right = (
            torch.zeros(count).index_add(
                0, self.frame, (odds.clamp_max(40).exp() * mask).sum(dim=1)
            )
            for mask in (self.valid, self.right)
        )
        choosing = (every / right.clamp_min(1e-20))[right > 1e-20].log().sum()
        score, correct = self.winners(weights)
        scoring = functional.binary_cross_entropy(score, correct.float(), reduction="sum")
        return (choosing + scoring) / count


def fit(table):
    """The weights, from a logistic regression on all hypotheses and then on the `loss`."""
    values = table.terms[table.valid]
    centre, spread = values.mean(dim=0), values.std(dim=0).clamp_min(LEAST_SPREAD)
    centre[0], spread[0] = 0, 1
    standard = torch.zeros(len(centre), requires_grad=True)

    def weights():
        return standard / spread - torch.eye(len(centre))[0] * (standard / spread @ centre)

    def each(given):
        labels = table.right[table.valid].float()
        return functional.binary_cross_entropy_with_logits(values @ given, labels)

    for loss in (each, table.loss):
        solver = torch.optim.LBFGS([standard], max_iter=60, line_search_fn="strong_wolfe")

        def closure(loss=loss, solver=solver):
            solver.zero_grad()
            (value := loss(weights()) + RIDGE * standard[1:].square().sum()).backward()
            return value

        solver.step(closure)
    return weights().detach()


def levelled(weights, names, *sets):
    """The `weights` with the bias of parts without colour that suits the `sets` of frames equally.

    Generated clutter is made of discs and bars, which imitate a plain part more than real clutter
    does, and the few real frames of such parts are outvoted in the `fit`.
    """
    plain = ([rows for rows in frames if rows and "painted" not in rows[0]] for frames in sets)
    tables = [Table(frames, names) for frames in plain]
    shift = torch.tensor([(name == "bias") - (name == "painted") for name in names])
    trials = (weights + shift * tenths / 10 for tenths in range(-20, 21))
    return min(trials, key=lambda trial: sum(table.loss(trial) for table in tables))


def report(name, table, weights, chart):
    """Print how the scores bear out, and add their reliability to the `chart`."""
    score, right = table.winners(weights)
    found, bins = score >= pt.Localizer().min_score, (score * 5).long().clamp_max(4)
    groups = [(score[bins == b], right[bins == b].float()) for b in bins.unique()]
    chart.plot([s.mean() for s, _ in groups], [r.mean() for _, r in groups], "o-", label=name)
    print(
        f"{name}: {len(score)} frames, best right {right.float().mean():.1%}, found"
        f" {found.float().mean():.1%}, wrong of those {(~right[found]).float().mean():.1%};",
        *(f"{s.mean():.2f}->{r.mean():.2f} ({len(s)})" for s, r in groups),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--write", action="store_true", help="replace the package's weights")
    given = parser.parse_args()
    work = given.work
    work.mkdir(parents=True, exist_ok=True)

    def gathered(name, make, keys, *more):
        return [f for key in keys for f in kept(work / f"{name}-{key}.pt", make, key, *more)]

    def real(name, objects):
        return gathered(name, lambda obj: real_frames(given.data / name, obj, work), objects)

    sets = {
        "appearance": {
            "fitted": gathered("photo", photo_frames, FITTED[:10]),
            "unseen parts, without a mesh": gathered("photo", photo_frames, UNSEEN[:5]),
        },
        "mesh": {
            "fitted": gathered("tabletop", tabletop_frames, FITTED, work),
            "unseen parts": gathered("tabletop", tabletop_frames, UNSEEN, work),
        },
    }
    if given.data:
        sets["mesh"]["fitted"] += 2 * real("lmo", LMO_TUNING)  # Real frames are few.
        piles, lmo = ((given.data / name, work) for name in ("piles", "lmo"))
        piled = gathered("piled", piled_frames, (1, 2, 3, 7), *piles)
        absent = gathered("absent", absent_frames, FITTED, *lmo)
        sets["mesh"]["fitted"] += piled + absent
        sets["mesh"]["unseen parts"] += gathered("absent", absent_frames, UNSEEN, *lmo)
        sets["mesh"]["LM-O's other half"] = real("lmo", (5, 8, 10, 12))
        sets["mesh"]["YCB-Video"] = real("ycbv", (1, 2, 3, 5, 6, 8, 9, 13, 14, 21))
    sets["outline"] = {
        "fitted": sets["mesh"]["fitted"],
        "unseen parts, by the mesh alone": sets["mesh"]["unseen parts"],
    }
    figure, fitted = Figure(figsize=(4.5, 4.2), layout="constrained"), {}
    chart = figure.add_subplot(xlabel="score", ylabel="share of best poses that are right")
    chart.plot([0, 1], [0, 1], ":", color="gray")
    for kind, groups in sets.items():
        names = TERMS[kind].split()
        weights = fit(Table(groups.pop("fitted"), names))
        if given.data and kind == "mesh":
            generated = gathered("tabletop", tabletop_frames, FITTED, work)
            weights = levelled(weights, names, generated, piled, absent)
        fitted[kind] = {n: round(w, 3) for n, w in zip(names, weights.tolist(), strict=True)}
        fitted[kind] |= {"rivalry": RIVALRY} if kind == "mesh" else {}
        print(fitted[kind])
        for name, frames in groups.items():
            report(name, Table(frames, names), weights, chart)
    chart.legend(fontsize=8)
    figure.savefig(work / "reliability.png", dpi=100)
    if given.write:
        WEIGHTS.write_text(json.dumps(json.loads(WEIGHTS.read_text()) | fitted, indent=2) + "\n")


if __name__ == "__main__":
    main()
