"""The tracker on generated films in clutter, and on a real one.

python experiments/tracking.py WORK [--data FOLDER] [--frames 10000] [--seeds SEED...]

WORK keeps the models between runs. With `--frames`, one film is repeated to watch the memory.
"""

import argparse
import statistics
import time
from pathlib import Path

import psutil
import torch
from generated import generated_mesh
from real import is_right, read_frames, retuned, teach

import posetorch as pt
from posetorch.datasets import scenes
from posetorch.geometry import perspective, rotations
from posetorch.render import render

CAMERA = pt.Camera([[600, 0, 319.5], [0, 600, 239.5], [0, 0, 1]], size=(640, 480))
SEEDS, FRAMES, AWAY = range(399, 406), 80, range(40, 44)


def film(mesh, seed):
    """Frames of a part that tumbles at up to 5 degrees and 10 pixels a frame, and is once away."""
    generator, steps = torch.Generator().manual_seed(seed), torch.arange(FRAMES)[:, None]
    phases = torch.rand(2, 3, generator=generator) * 2 * torch.pi
    turns = [rotations.from_vector(60 * torch.randn(3, generator=generator))]
    for turn in 2.9 * (steps[1:] * torch.tensor([0.11, 0.07, 0.15]) + phases[0]).sin():
        turns.append(rotations.from_vector(turn) @ turns[-1])
    sway = (steps * torch.tensor([0.08, 0.12, 0.1]) + phases[1]).sin()
    turns, places = (
        torch.stack(turns),
        sway * torch.tensor([100, 50, 40]) + torch.tensor([0, 0, 600]),
    )
    behind = scenes.clutter(1, (480, 640), seed)
    looks = {"camera": CAMERA, "light": (0.5, -0.6, -1), "ambient": 0.4, "background": behind}
    images = render(mesh, turns, places, size=(480, 640), **looks).images
    images[AWAY] = behind
    for image in images:
        image.copy_((image + 2 * torch.randn(image.shape, generator=generator)).clamp(0, 255))
    return images, perspective.transform(turns, places)


def generated(seed, work, frames):
    """Print how one film is tracked in colour alone."""
    mesh = generated_mesh(seed)
    if not (file := work / f"tracked-{seed}.safetensors").exists():
        pt.Localizer.from_mesh(mesh, CAMERA, distance=600).save(file)
    model, (images, truths) = retuned(pt.load(file)), film(mesh, seed)
    tracker, seconds, verdicts = pt.Tracker(model, counts=1), [], ""
    for index, (image, truth) in enumerate(zip(images, truths, strict=True)):
        start = time.perf_counter()
        poses = tracker.step(image)
        seconds.append(time.perf_counter() - start)
        matrix = poses.matrix[poses.found]
        right = len(matrix) and is_right(model, matrix, truth[None], model.symmetries, CAMERA)
        verdicts += "." if not len(matrix) else "+" if right and index not in AWAY else "x"
    share, again = verdicts.count("+") / (FRAMES - len(AWAY)), verdicts[AWAY.stop :].find("+") + 1
    print(
        f"part {seed}: right in {share:.0%} of its frames, wrong in {verdicts.count('x')}"
        f" ({verdicts.count('x', AWAY.start, AWAY.stop)} while away); found again in frame {again};"
        f" {1000 * statistics.median(seconds):.1f} ms a frame, and {max(seconds[1:]):.1f} s at most"
    )
    there = [*range(AWAY.start), *reversed(range(AWAY.start))]
    for index in range(frames):
        tracker.step(images[there[index % len(there)]])
        if (index + 1) % (frames // 5) == 0:
            print(f"{index + 1} frames: {psutil.Process().memory_info().rss / 2**20:.0f} MiB")


def real(folder, work):
    """Print in how many frames of a BOP scene its one part is held."""
    model, frames = teach(folder, 1, work), read_frames(folder)
    for ranged in (True, False):
        tracker, held = pt.Tracker(model, counts=1), 0
        for image, depth, camera, truths in frames:
            poses = tracker.step(image, depth if ranged else None, camera)
            held += bool(is_right(model, poses.matrix, truths[1], model.symmetries, camera).any())
        print(f"{folder.name}, {'with depth' if ranged else 'in colour'}: {held} of {len(frames)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--frames", type=int, default=0)
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS, help="of the parts")
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    for seed in given.seeds[: 1 if given.frames else None]:
        generated(seed, given.work, given.frames)
    if given.data:
        real(given.data / "video", given.work)
