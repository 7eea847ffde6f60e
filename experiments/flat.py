"""Parts that are taught by one picture: accuracy, speed, and the weights of their score.

python experiments/flat.py photos FOLDER    # the labelled sets in FOLDER
python experiments/flat.py precision        # generated rotations
python experiments/flat.py troubles         # blur, contrast, damage, overlap and look-alikes
python experiments/flat.py speed FOLDER     # beside cv2.matchTemplate, on one thread
python experiments/flat.py confidence [--write]
"""

import argparse
import csv
import json
import math
import random
import statistics
import time
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch.nn import functional

import posetorch as pt
from posetorch.datasets import flat
from posetorch.geometry.rotations import wrap
from posetorch.localizer import detection, flat_tuning
from posetorch.localizer.rank import confidence

TERMS = ["bias", "aligned", "near", "half", "outside", "mirrored", "area"]
FITTED, UNSEEN = range(300), range(1000, 1150)
RIDGE = 0.3  # On the weights of terms with a deviation of 1.
MOST_CUT = 0.28  # An instance with more of it out of the frame is not to be reported.
RIGHT = 1 / 6  # Of a part's size: how far a point of a pose that is right may be off.


def packed(poses):
    """(N, 3) x, y and roll."""
    return torch.stack([poses.x, poses.y, poses.roll], dim=1)


def errors(found, true):
    """(N, M) pixels and degrees between poses (N, 3) and (M, 3)."""
    offsets = found[:, None] - true
    return offsets[..., :2].norm(dim=2), wrap(offsets[..., 2]).abs()


def labelled_sets(folder):
    """Each set's name and template, and its scenes with their poses."""
    for table in sorted(folder.glob("*/instances.csv")):
        scenes = {}
        for row in csv.DictReader(table.read_text().splitlines()):
            pose = [float(row[name]) for name in ("x", "y", "roll")]
            scenes.setdefault(table.parent / row["image"], []).append(pose)
        yield table.parent.name, table.parent / "template.png", scenes


def photos(given):
    for name, template, scenes in labelled_sets(given.folder):
        model = pt.Localizer.from_image(template)
        for image, true in scenes.items():
            poses = model.detect(image)
            pixels, degrees = errors(packed(poses), torch.tensor(true))
            right = (pixels < 5) & (degrees < 3)
            usual, model.min_score = model.min_score, 0
            guesses = model.detect(image, counts=len(poses) + 1).score
            model.min_score = usual
            print(
                f"{name}/{image.name}: {right.any(dim=0).sum()} of {len(true)},"
                f" {(~right.any(dim=1)).sum()} extras; px {spread(pixels[right])},"
                f" degrees {spread(degrees[right])}; least score {poses.score.min():.2f},"
                f" next guess {guesses[-1]:.2f}"
            )


def spread(values):
    return f"{values.median():.3f} (worst {values.max():.3f})"


def precision(_):
    rng = random.Random(0)
    for size in (24, 24), (64, 64), (120, 160), (400, 400), (30, 300):
        for masked, clutter in (False, 0), (True, 0), (True, 60):
            pixels, degrees = [], []
            for kind in ("stamping", "gear") if masked else flat.KINDS:
                if kind == "gear" and not 48 < size[0] == size[1]:
                    continue
                shown, side = flat.part(kind, size, UNSEEN[0]), int(math.hypot(*size)) + 60
                model = pt.Localizer.from_image(flat.template(shown, masked), min_score=0)
                table = flat.backdrop((side, side), 0, clutter)
                for roll in 0, 90, *(rng.uniform(-180, 180) for _ in range(8)):
                    true = [side / 2 + rng.uniform(-9, 9), side / 2 + rng.uniform(-9, 9), roll]
                    image = flat.photographed(flat.laid(table, shown, *true), len(pixels) + 2)
                    off = errors(packed(model.predict(image)), torch.tensor([true]))
                    pixels.append(off[0]), degrees.append(off[1])
            how = "in clutter, masked" if clutter else "masked" if masked else ""
            print(
                f"{size[1]:3} x {size[0]:3} {how:18} {len(pixels)} poses: px"
                f" {spread(torch.cat(pixels))}, degrees {spread(torch.cat(degrees))}"
            )


@dataclass(frozen=True)
class Trouble:
    """What a scene does to its instances. `blur` is a share of the part's size."""

    wear: flat.Wear = flat.Wear()  # noqa: RUF009
    blur: float = 0.0
    contrast: float = 1.0
    noise: float = 0.005
    clutter: bool = False
    apart: float = 1.0  # Between the instances, in the part's diagonals.
    scales: tuple[float, float] | None = None
    cut: float = 0.55  # The share of one more instance that is out of the frame.


TROUBLES = {
    "plain": Trouble(),
    "clutter": Trouble(clutter=True),
    "blur of 2% of its size": Trouble(blur=0.02),
    "a quarter of the contrast": Trouble(contrast=0.25, noise=0.01),
    "inverted contrast": Trouble(contrast=-1),
    "noise of 5%": Trouble(noise=0.05),
    "bent and stained": Trouble(flat.Wear(bent=0.01, stained=0.2)),
    "a quarter hidden": Trouble(flat.Wear(hidden=0.25)),
    "overlapping": Trouble(apart=0.55),
    "a fifth out of the frame": Trouble(cut=0.2),
    "scales 0.7 to 1.4": Trouble(scales=(0.7, 1.4)),
}


def any_trouble(rng):
    """Some of each, as the score is fitted to."""

    def some(most, chance=0.4):
        return rng.uniform(0, most) * (rng.random() < chance)

    wear = flat.Wear(some(0.35), some(0.015, 0.6), some(0.35, 0.6))
    contrast = math.exp(-some(1.7)) * (1 if rng.random() < 0.9 else -1)
    scales = (0.8, 1.25) if rng.random() < 0.1 else None
    noise, apart = 0.003 + some(0.03) * abs(contrast), 1 - some(0.45)
    cut = rng.uniform(0.45, 0.65) if rng.random() < 0.7 else rng.uniform(0.1, MOST_CUT)
    return Trouble(wear, some(0.025), contrast, noise, rng.random() < 0.5, apart, scales, cut)


def generated(seed, trouble):
    """A model, a scene, its true poses, and the part's radius.

    Beside three instances it has the part mirrored, two others of its kind, and one at the
    frame's border.
    """
    rng, kind = random.Random(seed), flat.KINDS[seed % len(flat.KINDS)]
    side, aspect = math.exp(rng.uniform(3.0, 5.0)), rng.choice([1, 1, 1.3, 1.3, 1.7, 2, 5])
    side, aspect = (max(side, 48), 1) if kind in ("gear", "mark") else (side, aspect)
    size, color = (round(side / aspect**0.5), round(side * aspect**0.5)), rng.random() < 0.15
    shown, diagonal = flat.part(kind, size, seed, color), math.hypot(*size)
    masked = kind in ("stamping", "gear") and (trouble.clutter or rng.random() < 0.3)
    template, options = flat.template(shown, masked), {"inverted": trouble.contrast < 0}
    model = pt.Localizer.from_image(template, scales=trouble.scales, **options)
    unlike = "stamping" if kind in ("gear", "mark") else kind  # These have too few variants.
    others = [flat.part(unlike, size, seed + 5000 * n, color) for n in (1, 2, 3)]
    others[0] = others[0] if kind == "gear" else shown.flip(2)  # A gear's mirror image is itself.
    pitch = diagonal * (trouble.scales or (1, 1))[1]
    frame = (round(2.2 * pitch), round(3.9 * pitch))
    last = [frame[1] + (trouble.cut - 0.5) * size[1], frame[0] / 2, rng.choice([0, 180])]
    scene = flat.laid(flat.backdrop(frame, seed, 80 * trouble.clutter), shown, *last)
    true = [last] * (trouble.cut <= MOST_CUT)
    for index in range(6):
        row, column = divmod(index, 3)
        place = (0.55 + column * (trouble.apart if row else 1), 0.55 + 1.05 * row)
        pose = [*(pitch * at + rng.random() for at in place), rng.uniform(-180, 180)]
        # A gear whose keyway is hidden has no one pose.
        wear = replace(trouble.wear, hidden=0) if kind == "gear" else trouble.wear
        worn = wear.of(shown if row else others[column], 10 * seed + index)
        scene = flat.laid(scene, worn, *pose, rng.uniform(*trouble.scales or (1, 1)))
        true += [pose] * row
    image = flat.photographed(scene, seed + 2, trouble.blur * side, trouble.contrast, trouble.noise)
    return model, image, torch.tensor(true), diagonal / 2


def are_right(found, true, radius):
    """(N, M) whether each of the poses `found` is each `true` one."""
    pixels, degrees = errors(found, true)
    return pixels + radius * degrees.deg2rad() < 2 * RIGHT * radius


def troubles(given):
    for name, trouble in TROUBLES.items():
        counts, off = Counter(), []
        for seed in UNSEEN[: given.parts]:
            model, image, true, radius = generated(seed, trouble)
            found = packed(model.detect(image))
            right = are_right(found, true, radius)
            counts.update(all=len(true), found=int(right.any(dim=0).sum()), rows=len(found))
            off.append(errors(found, true)[0][right])
        print(
            f"{name:26} {counts['found']} of {counts['all']},"
            f" {counts['rows'] - counts['found']} extras; px {spread(torch.cat(off))}"
        )


def candidates(seed):
    """The terms of each pose that `detect` weighs in one scene, and whether it is right."""
    model, image, true, radius = generated(seed, any_trouble(random.Random(-seed)))
    model.min_score, frames = 0, next(pt.Views(image).batches())
    with torch.inference_mode():
        (frame,) = detection.blank_instances([model], frames, [None], None)
        detection.search_all([model], frames, [None], [frame])
        judge, rows = model.search_of(frames, None).outcome.judge, []
        for kept in frame.kept:
            terms = confidence.terms(judge, kept.verdict.measures)
            right = are_right(packed(kept.poses[kept.row]), true, radius).any()
            rows.append(
                {n: float(v[0, kept.row]) for n, v in terms.items()} | {"right": bool(right)}
            )
    return rows


def table(rows, names=TERMS):
    terms = torch.tensor([[row[name] for name in names] for row in rows])
    return terms, torch.tensor([float(row["right"]) for row in rows])


def logistic(terms, right):
    """The weights of a logistic regression, by Newton's method. The first term is 1."""
    terms, weights = terms.double(), torch.zeros(terms.shape[1]).double()
    prior = RIDGE * terms.var(dim=0)
    for _ in range(30):
        score = (terms @ weights).sigmoid()
        curvature = terms.T * (score * (1 - score)) @ terms + prior.diag()
        weights -= torch.linalg.solve(curvature, terms.T @ (score - right) + prior * weights)
    return weights.float()


def fit_confidence(given):
    fitted, unseen = (table([r for seed in s for r in candidates(seed)]) for s in (FITTED, UNSEEN))
    weights = logistic(*fitted)
    named = {name: round(w, 3) for name, w in zip(TERMS, weights.tolist(), strict=True)}
    score, right = (unseen[0] @ weights).sigmoid(), unseen[1]
    bins, loss = (5 * score).long().clamp_max(4), functional.binary_cross_entropy(score, right)
    print(named, f"\nunseen parts: log loss {loss:.3f}; score -> share that is right (poses)")
    for own in (bins == index for index in bins.unique()):
        print(f"  {score[own].mean():.2f} -> {right[own].mean():.2f} ({own.sum()})")
    if given.write:
        Path(str(flat_tuning.WEIGHTS)).write_text(json.dumps(named, indent=2) + "\n")


def milliseconds(call, runs):
    """The median processor time of a `call`, after one to warm up."""
    times = []
    for _ in range(1 + runs):
        started = time.process_time()
        call()
        times.append(1000 * (time.process_time() - started))
    return statistics.median(times[1:])


def timed(name, template, image):
    import cv2

    runs = 3 if image.size > 4e6 else 9
    model, narrow = (pt.Localizer.from_image(template, rolls=r) for r in (None, (-10, 10)))
    peer = milliseconds(lambda: cv2.matchTemplate(image, template, cv2.TM_CCOEFF_NORMED), runs)
    calls = {"predict": model.predict, "detect": model.detect, "rolls +-10": narrow.detect}
    times = {n: milliseconds(lambda call=call: call(image), runs) for n, call in calls.items()}
    print(
        f"{name:14} {image.shape[1]} x {image.shape[0]}, {len(model.detect(image))} found:",
        f"matchTemplate {peer:.1f} ms;",
        "; ".join(f"{n} {ms:.1f} ms ({ms / peer:.1f} x)" for n, ms in times.items()),
    )


def speed(given):
    import cv2

    cv2.setNumThreads(1), torch.set_num_threads(1)
    for name, path, scenes in labelled_sets(given.folder):
        template, image = (cv2.imread(str(file), 0) for file in (path, next(iter(scenes))))
        timed(name, template, image)
        tiled = torch.from_numpy(image).tile(7, 7)[:3000, :4000].contiguous()
        timed(f"{name}, tiled", template, tiled.numpy())
    for side in 64, 200, 600:
        shown, scene = flat.part("board", (side, side)), flat.backdrop((3000, 4000), 0, 2000)
        for index in range(4):
            scene = flat.laid(scene, shown, 500 + 950 * index, 600 + 550 * index, 5 - 80 * index)
        timed(
            f"board of {side}", flat.template(shown)[0].numpy(), flat.photographed(scene)[0].numpy()
        )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = {"photos": photos, "precision": precision, "troubles": troubles, "speed": speed}
    commands["confidence"] = fit_confidence
    parser.add_argument("command", choices=commands)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--parts", type=int, default=30, help="for each of the troubles")
    parser.add_argument("--write", action="store_true", help="replace the package's weights")
    given = parser.parse_args()
    if given.folder is None and given.command in ("photos", "speed"):
        parser.error(f"{given.command} needs a folder")
    commands[given.command](given)


if __name__ == "__main__":
    main()
